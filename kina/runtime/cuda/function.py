"""An exported function of a library that has `@device` code."""

import ctypes
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arrays import Array, as_argument, describe, is_dense, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, memory_of, type_key, upload
from kina.runtime.cuda.dlpack import Borrowed
from kina.runtime.cuda.driver import Allocation, Driver, driver
from kina.runtime.cuda.leaves import LeafReader
from kina.runtime.failures import failure_text
from kina.runtime.function import Function, in_order, require_disjoint, writable_view
from kina.runtime.native import NativeLibrary
from kina.runtime.trees import flatten, unflatten
from kina.signature import DEVICE_SYMBOLS, Status, TensorType

_CALL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
_FAILURE = ctypes.CFUNCTYPE(ctypes.c_char_p)
_KEY, _ADDRESS = attrgetter("_key"), attrgetter("_address")
_NUMBER_BYTES = 8

_Memory = Array | Allocation | Borrowed
"""What a leaf lies in, which must live until the call returns."""


class _Number:
    """Stands among the leaves for a Python number, which travels with the call."""

    address = _address = 0

    def __init__(self, key: object):
        self._key = key


class DeviceFunction(Function):
    def __init__(self, native: NativeLibrary, index: int) -> None:
        call, failure, call_with_numbers = DEVICE_SYMBOLS
        # Older libraries lack the last. The first ignores its third argument.
        self._takes_numbers = hasattr(native.library, call_with_numbers)
        symbol = call_with_numbers if self._takes_numbers else call
        super().__init__(native.exports[index], _CALL((symbol, native.library)))
        self._failure = _FAILURE((failure, native.library))
        self._native, self._index = native, index  # the first keeps the code loaded
        self._outs = [
            ("out" + path.removeprefix("result"), t) for path, t in self._export.result_leaves
        ]
        self._tensors = [tensor for _, tensor in self._parameters + self._outs]
        self._pack = struct.Struct(f"{len(self._tensors)}Q").pack
        self._driver: Driver | None = None
        self._keys: list[object] = [object()] * len(self._tensors)
        parameters = tuple(self._export.parameters.values())
        self._arguments = LeafReader(parameters)
        self._arguments_and_out = LeafReader((*parameters, self._result))
        self._number_places = [
            (place, name, tensor)
            for place, (name, tensor) in enumerate(self._parameters)
            if tensor.placement == "device" and not tensor.shape
        ]

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        try:
            if named or len(arguments) != self._count:
                arguments = in_order(list(self._export.parameters), arguments, named)
            leaves = self._leaves(arguments, out)
            if out is None:
                leaves += [_new_result(tensor) for _, tensor in self._outs]
            numbers = self._take_numbers(leaves)
            if self._are_own_arrays(leaves):
                self._enter(self._pack(*map(_ADDRESS, leaves)), numbers)
            else:
                self._convert_and_enter(leaves, numbers)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        except RunError as error:
            raise RunError(f"{self.__name__}: {error}", error.code) from None
        except MemoryError:
            self._fail(Status.OUT_OF_MEMORY)
        if out is not None:
            return out
        return unflatten(self._result, iter(leaves[len(self._parameters) :]))

    def _leaves(self, arguments: tuple[Any, ...], out: Any) -> list[Any]:
        try:
            if out is None:
                return self._arguments.read(arguments)
            return self._arguments_and_out.read((*arguments, out))
        except LookupError:
            leaves: list[Any] = []
            for value, (name, tree) in zip(arguments, self._export.parameters.items(), strict=True):
                flatten(value, tree, name, leaves)
            if out is not None:
                flatten(out, self._result, "out", leaves)
            return leaves

    def _take_numbers(self, leaves: list[Any]) -> bytes | None:
        """The bytes of the Python numbers among `leaves`, each at its parameter's place."""
        numbers = b""
        for place, name, tensor in self._number_places:
            value = leaves[place]
            if not isinstance(value, int | float) or hasattr(value, "dtype"):
                continue
            array = as_argument(value, tensor, name)
            if not self._takes_numbers:
                leaves[place] = upload(array, name)
                continue
            numbers = numbers.ljust(_NUMBER_BYTES * place) + array.tobytes().ljust(_NUMBER_BYTES)
            leaves[place] = _Number(self._keys[place])
        return numbers or None

    def _are_own_arrays(self, leaves: Sequence[Any]) -> bool:
        """Whether all are `DeviceArray`s of the right types, as in the usual call."""
        try:
            keys = list(map(_KEY, leaves))
        except AttributeError:
            return False
        if not leaves or (self._driver and not self._driver.was_reset):
            return keys == self._keys
        self._driver = driver()
        self._keys = [type_key(tensor, self._driver) for tensor in self._tensors]
        return False

    def _enter(self, addresses: bytes, numbers: bytes | None) -> None:
        status = self._call(self._index, addresses, numbers)
        if status == Status.OVERLAPPING_RESULTS:
            raise ArgumentError("two leaves of `out` overlap in memory")
        if status:
            cause = self._native.explain(status) or self._failure().decode(errors="replace")
            raise RunError(failure_text(status, cause), status)

    def _convert_and_enter(self, leaves: list[Any], numbers: bytes | None) -> None:
        given = zip(leaves, self._parameters, strict=False)
        memories = [_input(value, name, tensor) for value, (name, tensor) in given]
        on_host: dict[str, Array] = {}
        strided: list[tuple[Array, Array]] = []
        for value, (name, tensor) in zip(leaves[len(memories) :], self._outs, strict=True):
            if tensor.placement == "device":
                memories.append(_on_device(value, name, tensor, to_write=True))
                continue
            view = on_host[name] = writable_view(value, tensor, name)
            memories.append(dense := view if is_dense(view) else _new_result(tensor))
            if dense is not view:
                strided.append((view, dense))
        if strided:
            require_disjoint(on_host)
        addresses = [m.ctypes.data if isinstance(m, np.ndarray) else m.address for m in memories]
        self._enter(self._pack(*addresses), numbers)
        for view, dense in strided:
            view[...] = dense


def _new_result(tensor: TensorType) -> Any:
    if tensor.placement == "device":
        return DeviceArray(tensor)
    return np.empty(tensor.shape, numpy_dtype(tensor.dtype))


def _input(value: object, name: str, tensor: TensorType) -> _Memory | _Number:
    if tensor.placement == "host":
        return as_argument(value, tensor, name)
    return value if isinstance(value, _Number) else _on_device(value, name, tensor)


def _on_device(
    value: object, name: str, tensor: TensorType, to_write: bool = False
) -> Allocation | Borrowed:
    found = memory_of(value, name, to_write)
    if found is None:
        got = describe(value)
        is_array = hasattr(value, "__dlpack__") or isinstance(value, np.generic)
        fix = ", which is on the host; move it with `kina.to_device`" if is_array else ""
        raise ArgumentError(f"`{name}` needs {tensor}, but got {got}{fix}")
    if found[0] is not tensor and found[0] != tensor:
        raise ArgumentError(f"`{name}` needs {tensor}, but got {found[0]}")
    return found[1]
