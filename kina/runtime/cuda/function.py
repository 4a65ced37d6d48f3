"""An exported function of a library that has `@device` code."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arrays import Array, as_argument, describe, is_dense, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, memory_of, type_key, upload
from kina.runtime.cuda.dlpack import Borrowed
from kina.runtime.cuda.driver import Allocation, Driver, driver
from kina.runtime.failures import failure_text
from kina.runtime.function import Function, in_order, require_disjoint, writable_view
from kina.runtime.native import NativeLibrary
from kina.runtime.trees import flatten, unflatten
from kina.signature import DEVICE_SYMBOLS, Status, TensorType, Type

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


def _leaf_reader(tree: Type) -> Callable[[Any, list[Any]], None]:
    """As `flatten`, several times as fast, but a wrong structure is just some exception."""
    if isinstance(tree, TensorType):
        return lambda value, found: found.append(value)
    children: list[tuple[Any, Type]] = list(
        tree.items() if isinstance(tree, dict) else enumerate(tree)
    )
    kind, count = type(tree), len(tree)
    steps = [(k, None if isinstance(c, TensorType) else _leaf_reader(c)) for k, c in children]
    is_flat = count > 1 and not any(reader for _, reader in steps)
    all_leaves = itemgetter(*(key for key, _ in steps)) if is_flat else None

    def read(value: Any, found: list[Any]) -> None:
        if type(value) is not kind or len(value) != count:
            raise LookupError
        if all_leaves:
            found += all_leaves(value)
            return
        for key, reader in steps:
            if reader:
                reader(value[key], found)
            else:
                found.append(value[key])

    return read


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
        self._read_arguments = _leaf_reader(tuple(self._export.parameters.values()))
        self._read_out = _leaf_reader(self._result)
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
        leaves: list[Any] = []
        try:
            self._read_arguments(arguments, leaves)
            if out is not None:
                self._read_out(out, leaves)
        except LookupError:
            leaves.clear()
            for value, (name, tree) in zip(arguments, self._export.parameters.items(), strict=True):
                flatten(value, tree, name, leaves)
            if out is not None:
                flatten(out, self._result, "out", leaves)
        return leaves

    def _take_numbers(self, leaves: list[Any]) -> bytes | None:
        """The bytes of the Python numbers among `leaves`, each at its parameter's place."""
        numbers: bytearray | None = None
        for place, name, tensor in self._number_places:
            value = leaves[place]
            if not isinstance(value, int | float) or hasattr(value, "dtype"):
                continue
            array = as_argument(value, tensor, name)
            if not self._takes_numbers:
                leaves[place] = upload(array, name)
                continue
            numbers = numbers or bytearray(_NUMBER_BYTES * len(self._parameters))
            start = _NUMBER_BYTES * place
            numbers[start : start + array.itemsize] = array.tobytes()
            leaves[place] = _Number(self._keys[place])
        return None if numbers is None else bytes(numbers)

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
