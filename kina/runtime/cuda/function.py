"""An exported function of a library that has `@device` code."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arrays import Array, as_argument, describe, from_number, is_dense, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, memory_of, upload
from kina.runtime.cuda.dlpack import Borrowed
from kina.runtime.cuda.driver import Allocation, driver
from kina.runtime.cuda.leaves import READ_TREE, TreeReader
from kina.runtime.failures import failure_text
from kina.runtime.function import Function, in_order, require_disjoint, writable_view
from kina.runtime.native import NativeLibrary
from kina.runtime.trees import flatten, unflatten
from kina.signature import DEVICE_SYMBOLS, Status, TensorType

_CALL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)
_FAILURE = ctypes.CFUNCTYPE(ctypes.c_char_p)
_NUMBER_BYTES = 8

_Memory = Array | Allocation | Borrowed
"""What a leaf lies in, which must live until the call returns."""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not hasattr(value, "dtype")


class DeviceFunction(Function):
    def __init__(self, native: NativeLibrary, index: int) -> None:
        call, failure, call_with_numbers, read_tree = DEVICE_SYMBOLS
        # Older libraries have only the first two. The first ignores its third argument.
        self._takes_numbers = hasattr(native.library, read_tree)
        symbol = call_with_numbers if self._takes_numbers else call
        super().__init__(native.exports[index], _CALL((symbol, native.library)))
        self._failure = _FAILURE((failure, native.library))
        self._native, self._index = native, index  # the first keeps the code loaded
        self._outs = [
            ("out" + path.removeprefix("result"), t) for path, t in self._export.result_leaves
        ]
        tensors = [tensor for _, tensor in self._parameters + self._outs]
        self._addresses = ctypes.c_uint64 * len(tensors)
        self._number_places = [n for n in self._scalars if tensors[n].placement == "device"]
        is_quick = self._takes_numbers and {tensor.placement for tensor in tensors} == {"device"}
        self._read_tree = READ_TREE((read_tree, native.library)) if is_quick else None
        self._reader: TreeReader | None = None

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        try:
            if named or len(arguments) != self._count:
                arguments = in_order(list(self._export.parameters), arguments, named)
            if out is None:
                out = unflatten(self._result, (_new_result(tensor) for _, tensor in self._outs))
            if not self._enter_with_own_arrays(arguments, out):
                self._convert_and_enter(arguments, out)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        except RunError as error:
            raise RunError(f"{self.__name__}: {error}", error.code) from None
        except MemoryError:
            self._fail(Status.OUT_OF_MEMORY)
        return out

    def _enter_with_own_arrays(self, arguments: tuple[Any, ...], out: Any) -> bool:
        """The usual call, with `DeviceArray`s and numbers in plain tuples and dicts."""
        if self._read_tree is None:
            return False
        if (reader := self._reader) is None or reader.owner.was_reset:
            parameters = tuple(self._export.parameters.values())
            reader = self._reader = TreeReader(parameters, self._result, driver())
        addresses, others = self._addresses(), list[Any]()
        if not self._read_tree(reader.fields, (arguments, out), addresses, others):
            return False
        if others and not all(map(_is_number, others)):
            return False
        places = [place for place in self._number_places if not addresses[place]] if others else ()
        self._enter(addresses, self._packed(zip(places, others, strict=True)) if others else None)
        return True

    def _packed(self, numbers: Iterable[tuple[int, float]]) -> bytes:
        """The bytes of each number, at its parameter's place."""
        packed = b""
        for place, number in numbers:
            name, tensor = self._parameters[place]
            own = from_number(number, tensor, name).tobytes()
            packed = packed.ljust(_NUMBER_BYTES * place) + own.ljust(_NUMBER_BYTES)
        return packed

    def _enter(self, addresses: object, numbers: bytes | None) -> None:
        status = self._call(self._index, addresses, numbers)
        if status == Status.OVERLAPPING_RESULTS:
            raise ArgumentError("two leaves of `out` overlap in memory")
        if status:
            cause = self._native.explain(status) or self._failure().decode(errors="replace")
            raise RunError(failure_text(status, cause), status)

    def _convert_and_enter(self, arguments: tuple[Any, ...], out: Any) -> None:
        values: list[Any] = []
        for value, (name, tree) in zip(arguments, self._export.parameters.items(), strict=True):
            flatten(value, tree, name, values)
        places = self._number_places if self._takes_numbers else ()
        numbers = {place: values[place] for place in places if _is_number(values[place])}
        memories = [
            None if place in numbers else _input(values[place], name, tensor)
            for place, (name, tensor) in enumerate(self._parameters)
        ]
        flatten(out, self._result, "out", results := list[Any]())
        on_host: dict[str, Array] = {}
        strided: list[tuple[Array, Array]] = []
        for value, (name, tensor) in zip(results, self._outs, strict=True):
            if tensor.placement == "device":
                memories.append(_on_device(value, name, tensor, to_write=True))
                continue
            view = on_host[name] = writable_view(value, tensor, name)
            memories.append(dense := view if is_dense(view) else _new_result(tensor))
            if dense is not view:
                strided.append((view, dense))
        if strided:
            require_disjoint(on_host)
        addresses = self._addresses(*map(_address_of, memories))
        self._enter(addresses, self._packed(numbers.items()) or None)
        for view, dense in strided:
            view[...] = dense


def _address_of(memory: _Memory | None) -> int:
    if memory is None:
        return 0
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.address


def _new_result(tensor: TensorType) -> Any:
    if tensor.placement == "device":
        return DeviceArray(tensor)
    return np.empty(tensor.shape, numpy_dtype(tensor.dtype))


def _input(value: object, name: str, tensor: TensorType) -> _Memory:
    if tensor.placement == "host":
        return as_argument(value, tensor, name)
    if not tensor.shape and _is_number(value):
        value = upload(as_argument(value, tensor, name), name)
    return _on_device(value, name, tensor)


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
