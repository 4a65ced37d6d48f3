"""The GPU's memory, through the CUDA driver, which is opened on first use.

Like a built library, this works on the legacy default stream of the first GPU's primary context.
"""

import ctypes
import threading
from collections import defaultdict
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from kina.errors import RunError
from kina.runtime.failures import failure_text
from kina.signature import Status

PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_uint, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_ulonglong), c_size_t),
    "cuMemFree_v2": (c_ulonglong,),
    "cuMemcpyHtoD_v2": (c_ulonglong, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_ulonglong, c_size_t),
    "cuMemcpyDtoD_v2": (c_ulonglong, c_ulonglong, c_size_t),
}
"""The driver's functions, under the names that it exports."""

_CUDA_ERROR_OUT_OF_MEMORY = 2
_MOST_IDLE_BYTES = 256 << 20
"""Freed memory that is kept for later results, since the driver is slow to give and take it."""


def _failure(status: Status, cause: str) -> RunError:
    return RunError(failure_text(status, cause), int(status))


class Driver:
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL("libcuda.so.1")
            self._functions = {
                name: ctypes.CFUNCTYPE(c_uint, *types)((name, library))
                for name, types in PARAMETERS.items()
            }
        except OSError as error:
            raise _failure(
                Status.NO_DEVICE, f"the NVIDIA driver is not installed ({error})"
            ) from None
        except AttributeError as error:
            raise _failure(Status.NO_DEVICE, f"the NVIDIA driver is too old ({error})") from None
        device, self._context = c_int(), c_void_p()
        self._check("cuInit", 0, status=Status.NO_DEVICE)
        self._check("cuDeviceGet", byref(device), 0, status=Status.NO_DEVICE)
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.RLock()  # the collector may free memory while it is held

    def _check(self, name: str, *arguments: object, status: Status = Status.DEVICE_FAILED) -> None:
        if result := self._functions[name](*arguments):
            text = c_char_p()
            self._functions["cuGetErrorName"](result, byref(text))
            status = Status.OUT_OF_MEMORY if result == _CUDA_ERROR_OUT_OF_MEMORY else status
            raise _failure(status, f"{name} gave {(text.value or b'an unknown error').decode()}")

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function of the driver, and leaves the thread with the context that it had."""
        self._check("cuCtxPushCurrent_v2", self._context)
        try:
            self._check(name, *arguments)
        finally:
            self._check("cuCtxPopCurrent_v2", byref(c_void_p()))

    def allocate(self, size: int) -> int:
        with self._lock:
            if idle := self._idle.get(size):
                self._idle_bytes -= size
                return idle.pop()
        address = c_ulonglong()
        try:
            self.call("cuMemAlloc_v2", byref(address), size)
        except RunError as error:
            if error.code != Status.OUT_OF_MEMORY:
                raise
            self._free_idle()
            self.call("cuMemAlloc_v2", byref(address), size)
        return address.value

    def release(self, address: int, size: int, was_shared: bool) -> None:
        if was_shared:  # another library's stream may still have work on it
            self.call("cuCtxSynchronize")
        with self._lock:
            if self._idle_bytes + size <= _MOST_IDLE_BYTES:
                self._idle_bytes += size
                return self._idle[size].append(address)
        self.call("cuMemFree_v2", address)

    def _free_idle(self) -> None:
        with self._lock:
            idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
        for address in (address for addresses in idle.values() for address in addresses):
            self.call("cuMemFree_v2", address)


@cache
def driver() -> Driver:
    return Driver()


class Allocation:
    """Memory of the GPU, for as long as this object lives."""

    address = 0
    is_shared = False

    def __init__(self, size: int) -> None:
        self._driver, self._size = driver(), size
        if size:
            self.address = self._driver.allocate(size)

    def __del__(self) -> None:
        if self.address:
            with suppress(RunError):  # the driver has gone, and the memory with it
                self._driver.release(self.address, self._size, self.is_shared)
