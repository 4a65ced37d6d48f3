"""DLPack capsules of CUDA memory, which NumPy can neither read nor make."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from kina.runtime.arrays import Array, require_plain_memory
from kina.runtime.capsules import CUDA, TYPE_CODES, VERSION, Versioned, open_capsule
from kina.runtime.cuda.driver import GPU_VARIABLE, Allocation, driver
from kina.signature import ELEMENTS, TensorType

LEGACY_STREAM = 1

_READ_ONLY, _IS_COPIED = 1, 2
_DTYPES = {
    name: (TYPE_CODES[name.rstrip("123468")], 8 * e.itemsize, 1) for name, e in ELEMENTS.items()
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _require_writable(managed: Versioned | None) -> None:
    if managed is None:
        raise BufferError("its library is of a DLPack before 1.0, which cannot allow writing")
    if managed.flags & _READ_ONLY:
        raise BufferError("it is read-only")
    if managed.flags & _IS_COPIED:
        raise BufferError("its library gave a copy")


class Borrowed:
    """Another library's tensor. The capsule is left unconsumed, so it frees that when it goes."""

    def __init__(self, value: Any, to_write: bool) -> None:
        require_plain_memory(value)
        options = {"max_version": VERSION, "copy": False if to_write else None}
        # The producer makes this stream wait for its own, on which the values may be unfinished.
        try:
            self._capsule = value.__dlpack__(stream=LEGACY_STREAM, **options)
        except TypeError:
            self._capsule = value.__dlpack__(stream=LEGACY_STREAM)
        tensor, managed = open_capsule(self._capsule)
        if to_write:
            _require_writable(managed)
        if (dtype := _NAMES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
            raise BufferError(f"Kina has no dtype like {getattr(value, 'dtype', 'its')}")
        self.type = TensorType(dtype, tuple(tensor.shape[: tensor.rank]), "device")
        self.address: int = tensor.data + tensor.byte_offset
        if tensor.device_id != (ordinal := driver().ordinal):
            raise BufferError(
                f"it is on GPU {tensor.device_id}, and this process uses GPU {ordinal}; "
                f"see {GPU_VARIABLE}"
            )
        if (
            tensor.strides
            and self.type.nbytes
            and not _is_dense(self.type.fixed_shape, tensor.strides[: tensor.rank])
        ):
            raise BufferError("it is not dense and row-major; pass its `.contiguous()`")


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != dense:
            return False
        dense *= size
    return True


def _capsule(
    bits: Array, type: TensorType, max_version: tuple[int, int] | None, is_copy: bool
) -> object:
    """NumPy makes the capsule, for unsigned integers of the same size, and this corrects it.

    So the deleter is NumPy's, which any thread may call, and which lets go of the array.
    """
    capsule = bits.__dlpack__(max_version=max_version)
    tensor, managed = open_capsule(capsule)
    tensor.code, tensor.bits, tensor.lanes = _DTYPES[type.dtype]
    if managed and is_copy:
        managed.flags |= _IS_COPIED
    return capsule


def host_capsule(copy: Array, type: TensorType, max_version: tuple[int, int] | None) -> object:
    return _capsule(copy.view(f"u{copy.itemsize}"), type, max_version, is_copy=True)


def new_capsule(
    memory: Allocation, type: TensorType, max_version: tuple[int, int] | None, is_copy: bool
) -> object:
    interface = {
        "version": 3,
        "shape": type.shape,
        "typestr": f"u{ELEMENTS[type.dtype].itemsize}",
        "data": (memory.address or id(memory), False),  # NumPy refuses null, even if empty
    }
    never_read = np.asarray(SimpleNamespace(__array_interface__=interface, owner=memory))
    capsule = _capsule(never_read, type, max_version, is_copy)
    tensor, _ = open_capsule(capsule)
    tensor.data, tensor.byte_offset = memory.address, 0
    tensor.device_type, tensor.device_id = CUDA, memory.driver.ordinal
    return capsule
