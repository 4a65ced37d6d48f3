"""An exported function of a library that has `@device` code."""

import ctypes
from typing import Any

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arrays import Array, as_argument, describe, is_dense, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, memory_of, upload
from kina.runtime.cuda.dlpack import Borrowed
from kina.runtime.cuda.driver import Allocation
from kina.runtime.failures import failure_text
from kina.runtime.function import Function, in_order, require_disjoint, writable_view
from kina.runtime.native import NativeLibrary
from kina.runtime.trees import flatten, unflatten
from kina.signature import DEVICE_SYMBOLS, Status, TensorType

_CALL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p)
_FAILURE = ctypes.CFUNCTYPE(ctypes.c_char_p)

_Memory = Array | Allocation | Borrowed
"""What a leaf lies in, which must live until the call returns."""


class DeviceFunction(Function):
    def __init__(self, native: NativeLibrary, index: int) -> None:
        call, failure = DEVICE_SYMBOLS
        super().__init__(native.exports[index], _CALL((call, native.library)))
        self._failure = _FAILURE((failure, native.library))
        self._native, self._index = native, index  # the first keeps the code loaded
        self._outs = [
            ("out" + path.removeprefix("result"), t) for path, t in self._export.result_leaves
        ]
        self._addresses = ctypes.c_void_p * (len(self._parameters) + len(self._outs))

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        try:
            if named or len(arguments) != self._count:
                arguments = in_order(list(self._export.parameters), arguments, named)
            values: list[Any] = []
            for value, (name, tree) in zip(arguments, self._export.parameters.items(), strict=True):
                flatten(value, tree, name, values)
            inputs = [
                _input(v, name, t) for v, (name, t) in zip(values, self._parameters, strict=True)
            ]
            results: list[Any] = []
            if out is None:
                results += [_new_result(tensor) for _, tensor in self._outs]
            else:
                flatten(out, self._result, "out", results)
            self._run(inputs, results)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        except RunError as error:
            raise RunError(f"{self.__name__}: {error}", error.code) from None
        except MemoryError:
            self._fail(Status.OUT_OF_MEMORY)
        return unflatten(self._result, iter(results)) if out is None else out

    def _run(self, inputs: list[_Memory], results: list[Any]) -> None:
        outputs: list[_Memory] = []
        on_host: dict[str, Array] = {}
        strided: list[tuple[Array, Array]] = []
        for value, (name, tensor) in zip(results, self._outs, strict=True):
            if tensor.placement == "device":
                outputs.append(memory := _on_device(value, name, tensor))
                if isinstance(memory, Borrowed) and not memory.is_writable:
                    raise ArgumentError(f"`{name}` cannot be written to")
                continue
            view = on_host[name] = writable_view(value, tensor, name)
            outputs.append(dense := view if is_dense(view) else _new_result(tensor))
            if dense is not view:
                strided.append((view, dense))
        if strided:
            require_disjoint(on_host)
        addresses = [
            m.ctypes.data if isinstance(m, np.ndarray) else m.address for m in inputs + outputs
        ]
        status = self._call(self._index, self._addresses(*addresses))
        if status == Status.OVERLAPPING_RESULTS:
            raise ArgumentError("two leaves of `out` overlap in memory")
        if status:
            raise RunError(failure_text(status, self._failure().decode(errors="replace")), status)
        for view, dense in strided:
            view[...] = dense


def _new_result(tensor: TensorType) -> Any:
    if tensor.placement == "device":
        return DeviceArray(tensor)
    return np.empty(tensor.shape, numpy_dtype(tensor.dtype))


def _input(value: object, name: str, tensor: TensorType) -> _Memory:
    if tensor.placement == "host":
        return as_argument(value, tensor, name)
    if isinstance(value, int | float) and not tensor.shape and not hasattr(value, "dtype"):
        value = upload(as_argument(value, tensor, name), name)
    return _on_device(value, name, tensor)


def _on_device(value: object, name: str, tensor: TensorType) -> Allocation | Borrowed:
    found = memory_of(value, name)
    if found is None:
        got = describe(value)
        is_array = hasattr(value, "__dlpack__") or isinstance(value, np.generic)
        fix = ", which is on the host; move it with `kina.to_device`" if is_array else ""
        raise ArgumentError(f"`{name}` needs {tensor}, but got {got}{fix}")
    if found[0] is not tensor and found[0] != tensor:
        raise ArgumentError(f"`{name}` needs {tensor}, but got {found[0]}")
    return found[1]
