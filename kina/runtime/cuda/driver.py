"""The GPU's memory, through the CUDA driver, which is opened on first use.

Like a built library, this works on the legacy default stream of one GPU's primary context.
"""

import ctypes
import os
import re
import threading
from collections import defaultdict
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from kina.errors import RunError
from kina.runtime.failures import failure
from kina.signature import Status

GPU_VARIABLE = "KINA_GPU"

_C_TYPES = {
    "int": c_int,
    "unsigned": c_uint,
    "unsigned long long": c_ulonglong,
    "device_address": c_ulonglong,
    "size_t": c_size_t,
}
_MOST_IDLE_BYTES = 256 << 20
"""Freed memory that is kept for later results, since the driver is slow to give and take it."""


class _Interface:
    """The functions and constants that `device_driver.h` lists."""

    def __init__(self) -> None:
        header = Path(__file__).with_name("device_driver.h").read_text().replace("\\\n", "")
        self.constants = {name: int(n) for name, n in re.findall(r"C\((CU\w+), (\d+)\)", header)}
        lost = ("INVALID_VALUE", "INVALID_CONTEXT", "CONTEXT_IS_DESTROYED")
        self.answers_for_lost_memory = {self.constants[f"CUDA_ERROR_{name}"] for name in lost}
        self.functions: dict[str, Any] = {}
        try:
            library = ctypes.CDLL("libcuda.so.1")
            for name, parameters in re.findall(r"F\((cu\w+),(.*?)\)", header):
                spelled = [each.strip() for each in parameters.split(",") if each != " void"]
                types = [c_void_p if "*" in each else _C_TYPES[each] for each in spelled]
                self.functions[name] = ctypes.CFUNCTYPE(c_uint, *types)((name, library))
        except OSError as error:
            cause = f"the NVIDIA driver is not installed ({error})"
            raise failure(Status.NO_DEVICE, cause) from None
        except AttributeError as error:
            raise failure(Status.NO_DEVICE, f"the NVIDIA driver is too old ({error})") from None
        self.call("cuInit", 0, status=Status.NO_DEVICE)

    def call(self, name: str, *arguments: object, status: Status = Status.DEVICE_FAILED) -> None:
        self.check(name, self.functions[name](*arguments), status)

    def check(self, name: str, result: int, status: Status = Status.DEVICE_FAILED) -> None:
        if result:
            text = c_char_p()
            self.functions["cuGetErrorName"](result, byref(text))
            if result == self.constants["CUDA_ERROR_OUT_OF_MEMORY"]:
                status = Status.OUT_OF_MEMORY
            raise failure(status, f"{name} gave {(text.value or b'an unknown error').decode()}")

    def integer(self, name: str, *arguments: object) -> int:
        self.call(name, byref(result := c_int()), *arguments)
        return result.value

    def chosen_ordinal(self) -> int:
        choice, count = os.environ.get(GPU_VARIABLE) or "0", self.integer("cuDeviceGetCount")
        if not (choice.isascii() and choice.isdecimal() and int(choice) < count):
            cause = f"{GPU_VARIABLE} is `{choice}`, and must be a number below {count}"
            raise failure(Status.NO_DEVICE, cause)
        return int(choice)


_interface = cache(_Interface)


def gpu_count() -> int:
    """How many GPUs this process can see. The environment variable `KINA_GPU` picks one."""
    try:
        return _interface().integer("cuDeviceGetCount")
    except RunError:
        return 0


def compute_capability() -> int:
    """That of the chosen GPU, such as 90."""
    cuda = _interface()
    device = cuda.integer("cuDeviceGet", cuda.chosen_ordinal())
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    major, minor = (cuda.integer("cuDeviceGetAttribute", cuda.constants[n], device) for n in names)
    return 10 * major + minor


def cuda_release() -> int:
    """The major version of the newest CUDA that the driver supports, such as 12."""
    return _interface().integer("cuDriverGetVersion") // 1000


class Driver:
    """One life of a primary context, which `cudaDeviceReset` ends."""

    def __init__(self) -> None:
        self._cuda = cuda = _interface()
        self.ordinal = cuda.chosen_ordinal()
        self._context = c_void_p()
        device = cuda.integer("cuDeviceGet", self.ordinal)
        cuda.call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.RLock()  # the collector may free memory while it is held
        self._sentinel = self.allocate(1)
        self._sentinel_id = self._id_of_sentinel()

    def _id_of_sentinel(self) -> int:
        """0 once it is gone."""
        constants, id = self._cuda.constants, c_ulonglong()
        arguments = byref(id), constants["CU_POINTER_ATTRIBUTE_BUFFER_ID"], self._sentinel
        result = self._cuda.functions["cuPointerGetAttribute"](*arguments)
        if result in self._cuda.answers_for_lost_memory:  # or the thread only has no context
            with suppress(RunError):
                self.call("cuPointerGetAttribute", *arguments)
        elif result:
            self._cuda.check("cuPointerGetAttribute", result)
        return id.value

    @property
    def was_reset(self) -> bool:
        """A reset frees all memory, and the driver never gives a buffer's id again."""
        return self._id_of_sentinel() != self._sentinel_id

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function of the driver, and leaves the thread with the context that it had."""
        self._cuda.call("cuCtxPushCurrent_v2", self._context)
        try:
            self._cuda.call(name, *arguments)
        finally:
            self._cuda.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def allocate(self, size: int) -> int:
        with self._lock:
            if idle := self._idle.get(size):
                self._idle_bytes -= size
                return idle.pop()
        address = c_ulonglong()
        with suppress(RunError):
            self.call("cuMemAlloc_v2", byref(address), size)
            return address.value
        self._free_idle()
        try:
            self.call("cuMemAlloc_v2", byref(address), size)
        except RunError as error:
            if error.code != Status.OUT_OF_MEMORY:
                raise
            raise failure(Status.OUT_OF_MEMORY, f"the GPU has no room for {size} bytes") from None
        return address.value

    def release(self, address: int, size: int, was_shared: bool) -> None:
        if was_shared:  # another library's stream may still have work on it
            self.call("cuCtxSynchronize")
        with self._lock:
            if self._idle_bytes + size <= _MOST_IDLE_BYTES:
                self._idle_bytes += size
                return self._idle[size].append(address)
        if not self.was_reset:
            self.call("cuMemFree_v2", address)

    def _free_idle(self) -> None:
        with self._lock:
            idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
        for address in (address for addresses in idle.values() for address in addresses):
            self.call("cuMemFree_v2", address)


_latest = cache(Driver)


def driver() -> Driver:
    if _latest().was_reset:
        _latest.cache_clear()
    return _latest()


class Allocation:
    """Memory of the GPU, for as long as this object lives."""

    address = 0
    is_shared = False

    def __init__(self, size: int) -> None:
        self.driver, self._size = driver(), size
        if size:
            self.address = self.driver.allocate(size)

    def __del__(self) -> None:
        if self.address:
            with suppress(RunError):  # the driver has gone, and the memory with it
                self.driver.release(self.address, self._size, self.is_shared)
