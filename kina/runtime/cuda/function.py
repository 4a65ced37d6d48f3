"""An exported function of a library that has `@device` code."""

import ctypes
from collections.abc import Iterable
from ctypes import c_char_p, c_int32, c_int64, c_void_p, py_object
from typing import Any

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arguments import (
    as_argument,
    as_results,
    bind,
    from_number,
    is_number,
    require_type,
    view_of,
)
from kina.runtime.arrays import Array, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, memory_of, type_key, upload
from kina.runtime.cuda.dlpack import Borrowed
from kina.runtime.cuda.driver import Allocation, Driver, driver
from kina.runtime.failures import failure
from kina.runtime.function import Function
from kina.runtime.native import NativeLibrary
from kina.runtime.trees import map_leaves
from kina.signature import DEVICE_SYMBOLS, ELEMENTS, TensorType

_CALL = ctypes.CFUNCTYPE(c_int32, c_int64, c_void_p, c_char_p)
_FAILURE = ctypes.CFUNCTYPE(c_char_p)
_FIND_ARRAYS = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, py_object, c_void_p, py_object)
_NUMBER_BYTES = 8

_Memory = Array | Allocation | Borrowed
"""What a leaf lies in, which must live until the call returns."""


class DeviceFunction(Function):
    def __init__(self, native: NativeLibrary, index: int) -> None:
        call, explain, call_with_numbers, find_arrays = DEVICE_SYMBOLS
        # Older libraries lack the later symbols. The first ignores its third argument.
        takes_numbers = hasattr(native.library, call_with_numbers)
        symbol = call_with_numbers if takes_numbers else call
        super().__init__(native.exports[index], _CALL((symbol, native.library)))
        self._failure = _FAILURE((explain, native.library))
        self._native, self._index = native, index  # the first keeps the code loaded
        tensors = self._inputs.leaves + self._outputs.leaves
        self._addresses = ctypes.c_uint64 * len(tensors)
        on_device = {index for index, tensor in enumerate(tensors) if tensor.placement == "device"}
        self._number_positions = [n for n in self._scalars if n in on_device and takes_numbers]
        has_fast_path = hasattr(native.library, find_arrays) and len(on_device) == len(tensors)
        self._find_arrays = _FIND_ARRAYS((find_arrays, native.library)) if has_fast_path else None
        self._pattern: tuple[Any, ...] = ()
        self._owner: Driver | None = None

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        try:
            if named or len(arguments) != self._count:
                arguments = bind(self._names, arguments, named)
            if out is None:
                out = self._outputs.unflatten(map(_new_result, self._outputs.leaves))
            if not self._enter_with_own_arrays(arguments, out):
                self._convert_and_enter(arguments, out)
        except (ArgumentError, RunError, MemoryError) as error:
            raise self._named(error) from None
        return out

    def _enter_with_own_arrays(self, arguments: tuple[Any, ...], out: Any) -> bool:
        """The usual call, with `DeviceArray`s and numbers in plain tuples and dicts."""
        if self._find_arrays is None:
            return False
        if self._owner is None or self._owner.was_reset:
            owner, types = driver(), (tuple(self.parameters.values()), self._result)
            keys = map_leaves(lambda tensor, _: type_key(tensor, owner), types)
            self._pattern, self._owner = (DeviceArray, "_handle", keys), owner
        addresses, others = self._addresses(), list[Any]()
        if not self._find_arrays(self._pattern, (arguments, out), addresses, others):
            return False
        if not others:
            self._enter(addresses, None)
            return True
        positions = [index for index in self._number_positions if not addresses[index]]
        if len(positions) != len(others) or not all(map(is_number, others)):
            return False
        self._enter(addresses, self._packed(zip(positions, others, strict=True)))
        return True

    def _packed(self, numbers: Iterable[tuple[int, float]]) -> bytes:
        """The bytes of each number, at its parameter's position."""
        packed = b""
        for position, number in numbers:
            array = from_number(number, self._inputs.leaves[position], self._inputs.paths[position])
            packed = packed.ljust(_NUMBER_BYTES * position) + array.tobytes().ljust(_NUMBER_BYTES)
        return packed

    def _enter(self, addresses: object, numbers: bytes | None) -> None:
        if status := self._call(self._index, addresses, numbers):
            cause = self._native.explain(status) or self._failure().decode(errors="replace")
            raise failure(status, cause)

    def _convert_and_enter(self, arguments: tuple[Any, ...], out: Any) -> None:
        values = self._inputs.flatten_children(arguments)
        numbers = {n: values[n] for n in self._number_positions if is_number(values[n])}
        inputs = zip(values, self._inputs.leaves, self._inputs.paths, strict=True)
        memories = [None if n in numbers else _input(*leaf) for n, leaf in enumerate(inputs)]
        types = self._outputs
        outs = list(zip(types.flatten(out), types.leaves, types.paths, strict=True))
        with as_results(leaf for leaf in outs if leaf[1].placement == "host") as on_host:
            memories += [
                on_host[name] if name in on_host else _on_device(value, needed, name, to_write=True)
                for value, needed, name in outs
            ]
            addresses = self._addresses(*map(_address_of, memories))
            self._enter(addresses, self._packed(numbers.items()) or None)


def _address_of(memory: _Memory | None) -> int:
    if memory is None:
        return 0
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.address


def _new_result(tensor: TensorType) -> Any:
    if tensor.placement == "device":
        return DeviceArray(tensor)
    return np.empty(tensor.fixed_shape, numpy_dtype(tensor.dtype))


def _input(value: Any, needed: TensorType, name: str) -> _Memory:
    if needed.placement == "host":
        return as_argument(value, needed, name)
    if not needed.shape and is_number(value):
        value = upload(from_number(value, needed, name), name)
    return _on_device(value, needed, name, to_write=False)


def _on_device(value: object, needed: TensorType, name: str, to_write: bool) -> _Memory:
    if (found := memory_of(value, name, to_write)) is None:
        return view_of(value, needed, name)  # which refuses it, since it is not on the device
    tensor, memory = found
    require_type(tensor, ("device", ELEMENTS[tensor.dtype].numpy_name, tensor.shape), needed, name)
    return memory
