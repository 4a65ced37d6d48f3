"""Tensors in the GPU's memory, and the way there and back."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy as np

from kina.errors import ArgumentError
from kina.runtime.arguments import is_number
from kina.runtime.arrays import KINA_NAMES, Array, as_array, describe, is_on_gpu, numpy_dtype
from kina.runtime.capsules import CUDA
from kina.runtime.cuda.dlpack import Borrowed, host_capsule, new_capsule
from kina.runtime.cuda.driver import Allocation, Driver, driver
from kina.runtime.trees import map_leaves
from kina.signature import TensorType
from kina.symbolic import fixed

_NO_STREAM = -1
_ON_THE_CPU = (1, 0)


@cache
def type_key(type: TensorType, owner: Driver) -> object:
    """One object for each, so that a call checks its leaves by identity alone."""
    return object()


class DeviceArray:
    """A dense tensor on the GPU. `kina.to_host` copies it back, and DLPack shares it."""

    __slots__ = ("__weakref__", "_handle", "_memory", "_type")

    def __init__(self, type: TensorType) -> None:
        """Its elements are unspecified, so it serves as an `out=`."""
        self._type = (
            type if type.placement == "device" else TensorType(type.dtype, type.shape, "device")
        )
        self._memory = Allocation(fixed(type.nbytes))
        # `kina_device_find_arrays` reads this.
        self._handle = type_key(self._type, self._memory.driver), self._memory.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.fixed_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._type.dtype)

    def __repr__(self) -> str:
        return f"<kina.DeviceArray {self._type}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentError("this tensor is on the GPU; `kina.to_host` copies it to a NumPy array")

    def __reduce__(self) -> tuple[Callable[[Array], Any], tuple[Array]]:
        """A copy has memory of its own, and a pickle holds the values."""
        return to_device, (to_host(self),)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._memory.driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device == _ON_THE_CPU and copy is not False:
            return host_capsule(to_host(self), self._type, max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor is on the GPU; `kina.to_host` copies it from there")
        _require_alive(self._memory, "this tensor")
        source = DeviceArray(self._type) if copy else self
        if copy and self._type.nbytes:
            driver().call(
                "cuMemcpyDtoD_v2", source._memory.address, self._memory.address, self._type.nbytes
            )
        if stream != _NO_STREAM:  # a copy may be under way, and no stream need wait once it is done
            driver().call("cuStreamSynchronize", None)
        source._memory.is_shared = True
        return new_capsule(source._memory, self._type, max_version, is_copy=bool(copy))


def _require_alive(memory: Allocation, what: str) -> None:
    if memory.driver.was_reset:
        raise ArgumentError(f"{what} lost its memory when the GPU was reset")


def memory_of(
    value: object, name: str, to_write: bool = False
) -> tuple[TensorType, Allocation | Borrowed] | None:
    """The type and memory of a tensor on the GPU, or None for anything else."""
    if type(value) is DeviceArray:
        type_and_memory = value._type, value._memory  # pyright: ignore[reportPrivateUsage]
        _require_alive(type_and_memory[1], f"`{name}`")
        return type_and_memory
    if not is_on_gpu(value):
        return None
    try:
        borrowed = Borrowed(value, to_write)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        use = "written to" if to_write else "read"
        raise ArgumentError(f"`{name}` cannot be {use} through DLPack: {error}") from None
    return borrowed.type, borrowed


def copy_on_device(value: object, name: str) -> DeviceArray | None:
    """A copy of a tensor on the GPU, or None for anything else."""
    if (found := memory_of(value, name)) is None:
        return None
    (type, memory), copy = found, DeviceArray(found[0])
    if type.nbytes:
        address = copy._memory.address  # pyright: ignore[reportPrivateUsage]
        driver().call("cuMemcpyDtoD_v2", address, memory.address, type.nbytes)
        driver().call("cuStreamSynchronize", None)
    return copy


def upload(array: Array, name: str) -> DeviceArray:
    if array.dtype.name not in KINA_NAMES:
        raise ArgumentError(f"`{name}` is {describe(array)}, and Kina has no such dtype")
    dtype = KINA_NAMES[array.dtype.name]
    dense = np.asarray(array, numpy_dtype(dtype), order="C")
    result = DeviceArray(TensorType(dtype, array.shape, "device"))
    if dense.size:
        address = result._memory.address  # pyright: ignore[reportPrivateUsage]
        driver().call("cuMemcpyHtoD_v2", address, dense.ctypes.data, dense.nbytes)
    return result


def _map_tensors(change: Callable[[Any, str], Any], tree: object) -> Any:
    def unless_a_number(leaf: object, name: str) -> object:
        return leaf if is_number(leaf) else change(leaf, name)

    return map_leaves(unless_a_number, tree, "tree")


def _on_host(value: object, name: str) -> Array:
    if (array := as_array(value, name)) is None:
        raise ArgumentError(f"`{name}` is {describe(value)}, and not a tensor, tuple or dict")
    return array


def to_device(tree: Any) -> Any:
    """The tree with a copy on the GPU of each tensor that is not there. Numbers stay numbers."""
    return _map_tensors(
        lambda leaf, name: leaf if is_on_gpu(leaf) else upload(_on_host(leaf, name), name), tree
    )


def to_host(tree: Any) -> Any:
    """The tree with a NumPy array for each tensor. Those on the GPU are copied."""

    def download(leaf: object, name: str) -> Array:
        if (found := memory_of(leaf, name)) is None:
            return _on_host(leaf, name)
        type, memory = found
        array = np.empty(type.fixed_shape, numpy_dtype(type.dtype))
        if array.size:
            driver().call("cuMemcpyDtoH_v2", array.ctypes.data, memory.address, array.nbytes)
        return array

    return _map_tensors(download, tree)
