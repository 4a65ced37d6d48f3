"""DLPack capsules of CUDA memory, which NumPy can neither read nor make."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from kina.runtime.arrays import DLPACK_CUDA, require_plain_memory
from kina.signature import ELEMENTS, TensorType

LEGACY_STREAM = 1
VERSION = (1, 0)

_READ_ONLY = 1
_CODES = {"I": 0, "U": 1, "F": 2, "BF": 4, "Bool": 6}
_DTYPES = {name: (_CODES[name.rstrip("123468")], 8 * e.itemsize, 1) for name, e in ELEMENTS.items()}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """What a capsule holds, and whether it may be written."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), True
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is of DLPack version {managed.major}")
    return managed.tensor, not managed.flags & _READ_ONLY


class Borrowed:
    """Another library's tensor. The capsule is left unconsumed, so it frees that when it goes."""

    def __init__(self, value: Any) -> None:
        require_plain_memory(value)
        # The producer makes this stream wait for its own, on which the values may be unfinished.
        try:
            self._capsule = value.__dlpack__(stream=LEGACY_STREAM, max_version=VERSION)
        except TypeError:
            self._capsule = value.__dlpack__(stream=LEGACY_STREAM)
        tensor, self.is_writable = _open(self._capsule)
        if (dtype := _NAMES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
            raise BufferError(f"Kina has no dtype like {getattr(value, 'dtype', 'its')}")
        self.type = TensorType(dtype, tuple(tensor.shape[: tensor.rank]), "device")
        self.address: int = tensor.data + tensor.byte_offset
        if tensor.device_id:
            raise BufferError(
                f"it is on GPU {tensor.device_id}, and Kina uses GPU 0; see CUDA_VISIBLE_DEVICES"
            )
        if (
            tensor.strides
            and self.type.nbytes
            and not _is_dense(self.type.shape, tensor.strides[: tensor.rank])
        ):
            raise BufferError("it is not dense and row-major; pass its `.contiguous()`")


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != dense:
            return False
        dense *= size
    return True


def new_capsule(
    address: int, type: TensorType, owner: object, max_version: tuple[int, int] | None
) -> object:
    """NumPy makes the capsule, for an array that it never reads, and this corrects its fields.

    So the deleter is NumPy's, which any thread may call, and which lets go of `owner`.
    """
    interface = {
        "version": 3,
        "shape": type.shape,
        "typestr": f"u{ELEMENTS[type.dtype].itemsize}",
        "data": (address or id(owner), False),  # NumPy refuses a null pointer, even if empty
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = array.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.data, tensor.byte_offset = address, 0
    tensor.device_type, tensor.device_id = DLPACK_CUDA, 0
    tensor.code, tensor.bits, tensor.lanes = _DTYPES[type.dtype]
    return capsule
