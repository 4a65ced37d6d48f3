"""From whatever a caller has to the dense NumPy arrays that compiled code takes."""

import ctypes
import importlib
import math
from functools import cache
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from kina.errors import ArgumentError, KinaError
from kina.signature import ELEMENTS, TensorType

Array: TypeAlias = NDArray[Any]

DLPACK_CUDA = 2
KINA_NAMES = {element.numpy_name: name for name, element in ELEMENTS.items()}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "BF16":
        return np.dtype(ELEMENTS[name].numpy_name)
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise KinaError("BF16 arrays need the package ml_dtypes: pip install ml_dtypes") from None


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        array = cast(Array, value)
        dtype = array.dtype.name
        spelled = f" ({KINA_NAMES[dtype]})" if dtype in KINA_NAMES else ""
        return f"an array of {dtype}{spelled} with shape {list(array.shape)}"
    if isinstance(value, np.generic):
        return f"a NumPy {type(value).__name__} scalar"  # pyright: ignore[reportUnknownArgumentType]
    if isinstance(value, bool | int | float):
        return f"the Python {type(value).__name__} {value if abs(value) < 1e300 else '...'}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def as_argument(value: object, tensor: TensorType, name: str) -> Array:
    """A dense array with the values of `value`, copied only if its layout is otherwise."""
    # NumPy's float64 is a kind of Python float, but it has a dtype, which must not be converted.
    if isinstance(value, int | float) and not tensor.shape and not hasattr(value, "dtype"):
        return from_number(value, tensor, name)
    array = view_of(value, tensor, name)
    dtype = numpy_dtype(tensor.dtype)
    return (array if is_dense(array) else array.astype(dtype, order="C")).view(dtype)


def is_dense(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def view_of(value: object, tensor: TensorType, name: str, *, may_copy: bool = True) -> Array:
    """The memory of `value` as a plain array of the right dtype and shape, in any layout."""
    array = as_array(value, name, may_copy=may_copy)
    dtype = numpy_dtype(tensor.dtype)
    if array is None:
        is_list = value.__class__ is list
        fix = f"; make an array with `np.array(..., '{dtype}')`" if is_list else ""
        raise _mismatch(name, tensor, describe(value) + fix)
    if array.dtype.name != dtype.name:
        if isinstance(value, np.generic):
            raise _mismatch(name, tensor, f"{describe(array[()])}; pass its `.item()`")
        raise _mismatch(name, tensor, f"{describe(array)}; convert it with `.astype('{dtype}')`")
    if array.shape != tensor.shape:
        raise _mismatch(name, tensor, describe(array))
    return array


def is_on_gpu(value: object) -> bool:
    where = getattr(value, "__dlpack_device__", None)
    try:
        return where is not None and where()[0] == DLPACK_CUDA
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


def from_number(number: float, tensor: TensorType, name: str) -> Array:
    """`number` as an array of rank 0, unless it is of the wrong kind or out of range."""
    dtype = numpy_dtype(tensor.dtype)
    is_exact = dtype.kind in "iub"
    if isinstance(number, bool) != (dtype.kind == "b") or (is_exact and isinstance(number, float)):
        raise _mismatch(name, tensor, describe(number))
    try:
        if is_exact:
            return np.array(number, dtype)
        if math.isfinite(number) and abs(number) >= _OVERFLOWS[tensor.dtype]:
            raise OverflowError
        return np.array(float(number), dtype)
    except OverflowError:
        raise _mismatch(name, tensor, f"{describe(number)}, which is out of range") from None


# The least magnitude that rounds to infinity.
_OVERFLOWS = {
    "F16": 2.0**16 - 2.0**4,
    "BF16": 2.0**128 - 2.0**119,
    "F32": 2.0**128 - 2.0**103,
    "F64": math.inf,
}


def _mismatch(name: str, tensor: TensorType, got: str) -> ArgumentError:
    return ArgumentError(f"`{name}` needs {tensor}, but got {got}")


class _BFloat16Bits:
    """Presents a DLPack tensor of bfloat16, which NumPy refuses, as one of 16-bit integers."""

    _UNSIGNED = 1
    # Where the dtype's code is in each kind of capsule.
    _CODE_OFFSETS = ((b"dltensor", 20), (b"dltensor_versioned", 52))

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: object) -> object:
        capsule = self._tensor.__dlpack__(**options)
        get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        kind = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
        address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, kind)
        ctypes.c_uint8.from_address(address + dict(self._CODE_OFFSETS)[kind]).value = self._UNSIGNED
        return capsule
