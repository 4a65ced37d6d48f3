class Fault(Exception):
    """A kernel did what a GPU forbids, or leaves undefined."""


class Unsupported(Exception):
    """The emulator does not know what some PTX means, and will not guess."""
