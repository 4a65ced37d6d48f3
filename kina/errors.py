"""The exceptions that Kina raises."""


class KinaError(Exception):
    """The base of every error that Kina reports to its user."""


class CompileError(KinaError):
    """A program is wrong or cannot be built. Its text is the whole message."""


class DeviceSizesError(CompileError):
    """A function has `@device` code, which needs fixed sizes, and also a run-time size."""


class InternalError(CompileError):
    """The compiler is at fault, and not the program. Its text names a reproducer."""


class LoadError(KinaError):
    """A file is missing, damaged, of another kind, or of a newer format than this Kina reads."""


class ArgumentError(KinaError, TypeError, ValueError):
    """An argument is not what its parameter needs."""


class RunError(KinaError):
    """A compiled function returned a code other than 0."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The code of the C interface."""
