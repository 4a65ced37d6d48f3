"""Reading safetensors files one tensor at a time."""

import importlib
import math
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kina.errors import KinaError, LoadError
from kina.model_files import SAFETENSORS, kind_of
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
    read: Callable[[], Array]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def open_tensors(path: Path) -> Generator[tuple[dict[str, StoredTensor], dict[str, str]]]:
    """The tensors of a file by name, which can be read within the block, and its metadata."""
    with _reading(path):
        # The pages of a mapped file would count beside their copies.
        file = import_safetensors().safe_open(path, framework="np", backend="pread")

    def stored(name: str) -> StoredTensor:
        entry = file.get_slice(name)
        dtype = _dtype(entry.get_dtype(), f"`{name}` in {path}")
        read = _reading(path)(partial(file.get_tensor, name))
        return StoredTensor(read, dtype, tuple(entry.get_shape()))

    with file:
        yield {name: stored(name) for name in sorted(file.keys())}, file.metadata() or {}


@contextmanager
def _reading(path: Path) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error}") from None
    except import_safetensors().SafetensorError as error:
        refuse_other_format(path)
        raise LoadError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def refuse_other_format(path: Path) -> None:
    if (kind := kind_of(path)) and kind is not SAFETENSORS:
        raise LoadError(f"{path} is {kind.description}: {kind.for_weights}") from None


def _dtype(stored: str, subject: str) -> np.dtype[Any]:
    if stored not in DTYPES:
        raise LoadError(f"{subject} has the dtype {stored}, which Kina cannot read")
    with suppress(ImportError):
        importlib.import_module("ml_dtypes")  # teaches NumPy the names of its dtypes
    try:
        dtype = np.dtype(DTYPES[stored])
    except TypeError:
        message = f"{subject} has the dtype {stored}, which needs the package ml_dtypes"
        raise LoadError(f"{message}: pip install --upgrade ml_dtypes") from None
    if stored.startswith("F8"):  # safetensors looks for these among NumPy's attributes
        setattr(np, dtype.name, dtype.type)
    return dtype


def import_safetensors() -> Any:
    try:
        importlib.import_module("safetensors.numpy").TensorSpec  # noqa: B018, new in 0.8
    except (ImportError, AttributeError):
        raise KinaError("this needs a package: pip install 'safetensors>=0.8'") from None
    return importlib.import_module("safetensors")
