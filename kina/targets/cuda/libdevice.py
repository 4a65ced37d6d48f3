"""Finds NVIDIA's libdevice, which only F64 math functions need."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_WITHIN_TOOLKIT = "nvvm/libdevice/libdevice.10.bc"


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield Path(chosen, _WITHIN_TOOLKIT)
        return
    if assembler := shutil.which("ptxas"):
        yield Path(assembler).resolve().parent.parent / _WITHIN_TOOLKIT
    yield Path("/usr/local/cuda", _WITHIN_TOOLKIT)
    yield Path("/usr/lib/cuda", _WITHIN_TOOLKIT)


def find_libdevice() -> Path | None:
    return next((path.absolute() for path in _candidates() if path.is_file()), None)


def missing_libdevice(functions: list[str]) -> str:
    return (
        f"error: on `@device`, {', '.join(functions)} of F64 needs NVIDIA's libdevice, and there "
        f"is none at {' or '.join(map(str, _candidates()))}\n"
        "help: install the CUDA toolkit and set CUDA_HOME to it, or compute in F32 or on `@host`"
    )
