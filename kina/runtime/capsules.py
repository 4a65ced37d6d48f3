"""What a DLPack capsule holds."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

VERSION = (1, 0)
CUDA = 2
TYPE_CODES = {"I": 0, "U": 1, "F": 2, "BF": 4, "Bool": 6}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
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


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def open_capsule(capsule: object) -> tuple[DLTensor, Versioned | None]:
    """What a capsule holds. Only a versioned one has flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_capsule_pointer(capsule, name)), None
    managed = Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is of DLPack version {managed.major}")
    return managed.tensor, managed
