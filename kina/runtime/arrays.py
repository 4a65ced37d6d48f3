"""Seeing what a caller has as a NumPy array."""

import importlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from kina.errors import ArgumentError, KinaError
from kina.runtime.capsules import CUDA, TYPE_CODES, open_capsule
from kina.signature import ARGUMENT_FLAGS, ELEMENTS, TensorType
from kina.sizes import CACHE_LINE_BYTES

Array: TypeAlias = NDArray[Any]

KINA_NAMES = {element.numpy_name: name for name, element in ELEMENTS.items()}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "BF16":
        return np.dtype(ELEMENTS[name].numpy_name)
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise KinaError("BF16 arrays need the package ml_dtypes: pip install ml_dtypes") from None


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Starts on a cache line, as NumPy's own arrays need not, so that no vector crosses one."""
    count = math.prod(shape) * dtype.itemsize
    memory = np.empty(count + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:count].view(dtype).reshape(shape)


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        array = cast(Array, value)
        dtype = array.dtype.name
        spelled = f" ({KINA_NAMES[dtype]})" if dtype in KINA_NAMES else ""
        return f"an array of {dtype}{spelled} with shape {list(array.shape)}"
    if isinstance(value, TensorType):
        return repr(value)
    if isinstance(value, np.generic):
        return f"a NumPy {type(value).__name__} scalar"  # pyright: ignore[reportUnknownArgumentType]
    if isinstance(value, bool | int | float):
        return f"the Python {type(value).__name__} {value if abs(value) < 1e300 else '...'}"
    if all(hasattr(value, name) for name in ("dtype", "shape", "device")):
        tensor = cast(Any, value)
        return f"a tensor of {tensor.dtype} with shape {list(tensor.shape)} on {tensor.device}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def is_dense(array: Array) -> bool:
    return array.flags.num & ARGUMENT_FLAGS == ARGUMENT_FLAGS and array.dtype.isnative


def is_on_gpu(value: object) -> bool:
    where = getattr(value, "__dlpack_device__", None)
    try:
        return where is not None and where()[0] == CUDA
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False  # Reading it will say what is wrong.


def require_plain_memory(value: Any) -> None:
    """PyTorch can negate a tensor by a flag, which its DLPack export drops."""
    if hasattr(value, "is_neg") and value.is_neg():
        raise BufferError("its sign is flipped lazily; pass its `.resolve_neg()`")


def as_array(value: object, name: str, *, may_copy: bool = True) -> Array | None:
    """The memory of `value` as a plain array, or None if it is no kind of array."""
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(cast(object, value), "mask"):
            raise ArgumentError(f"`{name}` is a masked array; pass its `.filled(value)`")
        return np.asarray(cast(Array, value))
    if not hasattr(value, "__dlpack__"):
        return None
    if is_on_gpu(value):
        raise ArgumentError(f"`{name}` is on the GPU; move it with `kina.to_host`")
    copy = None if may_copy else False
    try:
        require_plain_memory(value)
        if str(getattr(value, "dtype", "")).endswith("bfloat16"):
            return np.from_dlpack(cast(Any, _BFloat16Bits(value)), copy=copy).view(
                numpy_dtype("BF16")
            )
        return np.from_dlpack(cast(Any, value), copy=copy)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        use = "read" if may_copy else "written to"
        raise ArgumentError(f"`{name}` cannot be {use} through DLPack: {error}") from None


class _BFloat16Bits:
    """Presents a DLPack tensor of bfloat16, which NumPy refuses, as one of 16-bit integers."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: object) -> object:
        capsule = self._tensor.__dlpack__(**options)
        open_capsule(capsule)[0].code = TYPE_CODES["U"]
        return capsule
