"""The exception for a code that compiled code returned, on the host or on the GPU."""

from kina.errors import ArgumentError, KinaError, RunError
from kina.signature import STATUS_TEXT, Status

_TEXT = STATUS_TEXT | {Status.STRAY_ACCESS: "stray access"}
_FIXES = {
    Status.NO_DEVICE: "`@device` code needs an NVIDIA GPU and its driver",
    Status.UNSUPPORTED_CPU: "build it here, or with a lower --cpu",
}


def failure(code: int, cause: str = "") -> KinaError:
    status = Status(code)
    if status is Status.OVERLAPPING_RESULTS:
        return ArgumentError("two leaves of `out` overlap in memory")
    if status is Status.BAD_SIZE:
        return ArgumentError(cause)
    fix = f"; {_FIXES[status]}" if status in _FIXES else ""
    return RunError(f"{_TEXT[status]}{': ' if cause else ''}{cause}{fix}", int(code))
