"""Builds and loads the stand-in for NVIDIA's driver, whose C is in `stand_in/`."""

import ctypes
import os
import subprocess
import tempfile
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from gpu import recording, settings
from gpu.ptx.faults import Fault
from gpu.ptx.kernel import Kernel
from gpu.ptx.memory import Region
from kina.backend.native import INCLUDES
from kina.backend.toolchain import find_c_compiler
from kina.targets.cuda.description import Gpu

CC = find_c_compiler(os.uname().machine)
_FLAGS = ("-O2", "-shared", "-fPIC", "-pthread", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1")
_EMULATE = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int
)


@cache
def _tile_kernel(module):
    """The kernel, its count of blocks and the bytes of its operands, from `emulator.py`'s text."""
    comment, _, ptx = module.decode().partition("\n")
    _, blocks, _, *sizes = map(int, comment.removeprefix("// tile:").split())
    return Kernel(ptx), blocks, sizes


class StandIn:
    """Once it is loaded, whatever opens `libcuda.so.1` in this process gets it."""

    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="kina-stand-in-")
        self.folder = Path(self._temporary.name)
        self.path = self.folder / "libcuda.so.1"
        sources = sorted(Path(__file__).with_name("stand_in").glob("*.c"))
        subprocess.run([*CC, *_FLAGS, *INCLUDES, *sources, "-ldl", "-o", self.path], check=True)
        self._library = ctypes.CDLL(self.path)
        if (gpu := Gpu(settings.GPU_ARCH)).capability > 90 or gpu.is_specific:
            self._variable("architecture").value = gpu.capability
        self.kernel_folder = (settings.recording_folder() or self.folder) / recording.SIMT_FOLDER
        self.kernel_folder.mkdir(exist_ok=True)
        os.environ["STAND_IN_KERNELS"] = str(self.kernel_folder)  # for child processes too
        self._fault = self._variable("fault", ctypes.c_char * 256)
        self.instructions_met = set()
        """The names of those in the tile kernels that were launched."""
        self._callback = _EMULATE(self._emulate)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._variable("emulate", ctypes.c_void_p).value = address

    def _variable(self, name, type=ctypes.c_int):
        return type.in_dll(self._library, f"stand_in_{name}")

    def _emulate(self, module, addresses, shared_bytes):
        try:
            kernel, blocks, sizes = _tile_kernel(module)
            self.instructions_met |= kernel.instruction_names
            kernel.launch(list(map(Region, addresses[: len(sizes)], sizes)), blocks, shared_bytes)
        except Exception as error:
            text = str(error) if isinstance(error, Fault) else traceback.format_exc()
            self._fault.value = text.encode()[-len(self._fault) + 1 :]
            return 0
        return 1

    def __getitem__(self, name):
        return self._variable(name).value

    @contextmanager
    def having(self, name, value):
        variable = self._variable(name)
        old, variable.value = variable.value, value
        try:
            yield
        finally:
            variable.value = old

    @property
    def fault(self):
        return self._fault.value.decode()


stand_in = cache(StandIn)
