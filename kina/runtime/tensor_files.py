"""Reading safetensors files one tensor at a time."""

import importlib
import json
import math
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kina.errors import KinaError, LoadError
from kina.runtime.arrays import Array

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
"""NumPy's name for each dtype of the format that can be read."""


class StoredTensor(NamedTuple):
    file: BinaryIO
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        # safetensors would map the file, and its pages would count beside their copies.
        self.file.seek(self.offset)
        data = np.fromfile(self.file, np.uint8, self.nbytes)
        if data.size != self.nbytes:
            raise LoadError(f"{self.file.name} was cut short while it was being read")
        return data.view(self.dtype).reshape(self.shape)


@contextmanager
def open_tensors(path: Path) -> Generator[tuple[dict[str, StoredTensor], dict[str, str]]]:
    """The tensors of a file by name, which can be read within the block, and its metadata."""
    safetensors = import_safetensors()
    try:
        file = path.open("rb")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror or error}") from None
    with file:
        try:
            with safetensors.safe_open(path, framework="np"):  # checks the header and the size
                header, start = read_header(file)
        except (safetensors.SafetensorError, OSError) as error:
            raise LoadError(f"{path} is damaged, or is not a safetensors file: {error}") from None
        metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        tensors = {
            name: StoredTensor(
                file,
                start + entry["data_offsets"][0],
                _dtype(entry["dtype"], f"`{name}` in {path}"),
                tuple(entry["shape"]),
            )
            for name, entry in sorted(header.items())
        }
        yield tensors, metadata


def read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The header of a file that is known to be sound, and where its data starts."""
    size = int.from_bytes(file.read(8), "little")
    return json.loads(file.read(size)), 8 + size


def _dtype(stored: str, subject: str) -> np.dtype[Any]:
    if stored not in DTYPES:
        raise LoadError(f"{subject} has the dtype {stored}, which Kina cannot read")
    with suppress(ImportError):
        importlib.import_module("ml_dtypes")  # teaches NumPy the names of its dtypes
    try:
        return np.dtype(DTYPES[stored])
    except TypeError:
        message = f"{subject} has the dtype {stored}, which needs the package ml_dtypes"
        raise LoadError(f"{message}: pip install --upgrade ml_dtypes") from None


def import_safetensors() -> Any:
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError:
        raise KinaError("this needs the package safetensors: pip install safetensors") from None
    return importlib.import_module("safetensors")
