"""What the examples share. Each command puts `examples/` on the path, and imports this first."""

import sys


def _report(kind: type[BaseException], *details: object) -> None:
    """Ctrl-C during the slow imports that follow needs no traceback."""
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, *details)


sys.excepthook = _report
