"""The exception for a code that compiled code returned, on the host or on the GPU."""

from kina.errors import ArgumentError, KinaError, RunError
from kina.signature import STATUS_TEXT, Status

_TEXT = STATUS_TEXT | {Status.STRAY_ACCESS: "stray access"}
_FIXES = {
    Status.INDEX_OUT_OF_RANGE: "`kinac --run --interpret` names the line and the index",
    Status.NO_DEVICE: "`@device` code needs an NVIDIA GPU and its driver",
    Status.UNSUPPORTED_CPU: "build it here, or with a lower --cpu",
}


def failure(code: int, cause: str = "") -> KinaError:
    status = Status(code)
    if status is Status.OVERLAPPING_RESULTS:
        return ArgumentError("two leaves of `out` overlap in memory")
    # Only an old library does not name the index itself.
    needs_fix = status in _FIXES and not (cause and status is Status.INDEX_OUT_OF_RANGE)
    fix = f"; {_FIXES[status]}" if needs_fix else ""
    return RunError(f"{_TEXT[status]}{': ' if cause else ''}{cause}{fix}", int(code))
