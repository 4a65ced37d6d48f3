"""Builds `@device` programs so that the stand-in driver can run them.

The library is the real one, with its real PTX. Beside it, the LLVM IR that the PTX was made from is
built for the CPU, with a call before each load and store. Tile kernels go to `interpreter.py`.
"""

import ctypes
import itertools
import os
import re
import tempfile
import traceback
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
from kit import command

import kina
from gpu import recording
from gpu.interpreter import Fault, Interpreter
from kina.backend.native import INCLUDES
from kina.backend.toolchain import find_c_compiler
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.runtime.native import NativeLibrary
from kina.targets.cuda import program
from kina.targets.cuda.description import TILES_VARIABLE, Gpu
from kina.targets.cuda.tile.compile import CompiledKernel

CC = find_c_compiler(os.uname().machine)
_NUMBERS = itertools.count()
_INTERPRET = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
_HOOKS = (
    "-sanitizer-coverage-level=1",
    "-sanitizer-coverage-trace-loads",
    "-sanitizer-coverage-trace-stores",
)


class StandIn:
    """Once it is loaded, whatever opens `libcuda.so.1` in this process gets it."""

    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="kina-stand-in-")
        self.folder = Path(self._temporary.name)
        self.path = self.folder / "libcuda.so.1"
        sources = sorted(Path(__file__).with_name("stand_in").glob("*.c"))
        flags = (
            "-O2",
            "-shared",
            "-fPIC",
            "-pthread",
            "-fcf-protection=none",
            "-Wl,-soname,libcuda.so.1",
        )
        command(*CC, *flags, *INCLUDES, *sources, "-ldl", "-o", self.path)
        self._library = ctypes.CDLL(self.path)
        if (gpu := Gpu(recording.gpu_arch())).capability > 90 or gpu.is_specific:
            ctypes.c_int.in_dll(self._library, "stand_in_architecture").value = gpu.capability
        self.tile_kernels = []
        self._callback = _INTERPRET(self._interpret)
        hook = ctypes.c_void_p.in_dll(self._library, "stand_in_interpret")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _interpret(self, number, parameters):
        try:
            self.tile_kernels[number].run(parameters)
        except Exception as error:
            text = str(error) if isinstance(error, Fault) else traceback.format_exc()
            self._fault.value = text.encode()[-len(self._fault) + 1 :]
            return 0
        return 1

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._library, f"stand_in_{name}").value

    @contextmanager
    def having(self, name, value):
        variable = ctypes.c_int.in_dll(self._library, f"stand_in_{name}")
        old, variable.value = variable.value, value
        try:
            yield
        finally:
            variable.value = old

    @property
    def _fault(self):
        return (ctypes.c_char * 256).in_dll(self._library, "stand_in_fault")

    @property
    def fault(self):
        return self._fault.value.decode()


stand_in = cache(StandIn)


def _bytes_of(sizes):
    return [
        int(count) * int(bits) // 8 for count, bits in re.findall(r"memref<(\d+)x[if](\d+)", sizes)
    ]


def _descriptions(mlir, llvm):
    """For each kernel, the `kernel` of `stand_in.h` and a way in that takes an array."""
    shared = re.findall(r'"sym_name" = "(shared_\d+_of_(\w+))".*?(memref<\w+)', mlir)
    kernels = re.findall(
        r'"gpu.func"\(\) <\{"function_type" = (.*?)\}>.*?"sym_name" = "(kernel_\d+)"'
        r".*?block_size\" = array<i32: (\d+).*?grid_size\" = array<i32: (\d+)",
        mlir,
        re.DOTALL,
    )
    bodies = dict(
        re.findall(r"^define [^\n]*@(kernel_\d+)\((.*?)^\}", llvm, re.DOTALL | re.MULTILINE)
    )
    for parameters, name, threads, blocks in kernels:
        regions = [("null", size) for size in _bytes_of(parameters)]
        count = len(regions)
        regions += [(f"@{buffer}", *_bytes_of(type)) for buffer, of, type in shared if of == name]
        fields = ["ptr @enter_" + name, f"i64 {int('stand_in_barrier' in bodies[name])}"]
        fields += [f"i64 {number}" for number in (threads, blocks, count, len(regions))]
        fields += [part for start, size in regions for part in (f"ptr {start}", f"i64 {size}")]
        types = ", ".join(field[:3] for field in fields)
        yield f"@about_{name} = constant {{{types}}} {{{', '.join(fields)}}}"
        yield f"define internal void @enter_{name}(ptr %all) nosanitize_coverage {{"
        for n in range(count):
            yield f"%at{n} = getelementptr ptr, ptr %all, i64 {n}\n%p{n} = load ptr, ptr %at{n}"
        yield f"call void @{name}({', '.join(f'ptr %p{n}' for n in range(count))})\nret void\n}}"


def _for_the_cpu(mlir, llvm):
    """Thread numbers and barriers become calls to the stand-in."""
    barriers = itertools.count()
    for pattern, replacement in [
        (r"^target .*| addrspace\(\d\)|ptx_kernel |^declare .*@llvm\.nvvm\.barrier.*", ""),
        (r"@llvm\.nvvm\.barrier.*", lambda _: f"@stand_in_barrier(i32 {next(barriers)})"),
        (r"llvm\.nvvm\.read\.ptx\.sreg\.tid\.x", "stand_in_thread"),
        (r"llvm\.nvvm\.read\.ptx\.sreg\.ctaid\.x", "stand_in_block"),
    ]:
        llvm = re.sub(pattern, replacement, llvm, flags=re.MULTILINE)
    return "\n".join([llvm, "declare void @stand_in_barrier(i32)", *_descriptions(mlir, llvm)])


class Builds:
    """What was built for the stand-in: the PTX of each program's SIMT kernels, and tile kernels."""

    def __init__(self):
        self.ptx, self.tiles = [], []


def _emulated_ptx(builds, write_ptx, kernels, gpu, toolchain, folder):
    ptx, tools = write_ptx(kernels, gpu, toolchain, folder), toolchain.tools
    sources = ((folder / f"device.{suffix}").read_text() for suffix in ("mlir", "ll"))
    (folder / "cpu.ll").write_text(_for_the_cpu(*sources))
    triple = f"-mtriple={os.uname().machine}-linux-gnu"
    passes = "-passes=function(instsimplify,adce),sancov-module"
    command(tools["opt"], triple, passes, *_HOOKS, "cpu.ll", "-o=cpu.bc", cwd=folder)
    command(tools["llc"], "-O0", "-relocation-model=pic", "-filetype=obj", "cpu.bc", cwd=folder)
    library = stand_in().folder / f"kernels_{next(_NUMBERS)}.so"
    command(*CC, "-shared", "cpu.o", stand_in().path, "-lm", "-o", library, cwd=folder)
    builds.ptx.append(ptx)
    return f"// stand-in: {library}\n{ptx}"


def _emulated_tiles(builds, compile_kernels, kernels, gpu, folder):
    """Triton takes a second for each, so it runs only for a library that a real GPU will get."""
    builds.tiles += kernels
    blank = [CompiledKernel(0, 0, "", b"")] * len(kernels)
    compiled = compile_kernels(kernels, gpu, folder) if recording.is_on() else blank
    results = []
    for kernel, code in zip(kernels, compiled, strict=True):
        interpreter = Interpreter(kernel)
        fields = [len(stand_in().tile_kernels), 32 * kernel.warps.value.data, interpreter.blocks]
        fields += [len(interpreter.sizes), *interpreter.sizes]
        stand_in().tile_kernels.append(interpreter)
        line = f"// tile: {' '.join(map(str, fields))}\n"
        results.append(code._replace(ptx=line + code.ptx, cubin=code.cubin + line.encode()))
    return results


@contextmanager
def emulating(tiles=True):
    """The builds within also serve the stand-in. Without `tiles`, all their kernels are SIMT."""
    builds = Builds()
    stand_in()
    with (
        mock.patch.object(program, "write_ptx", partial(_emulated_ptx, builds, program.write_ptx)),
        mock.patch.object(
            program, "compile_kernels", partial(_emulated_tiles, builds, program.compile_kernels)
        ),
        mock.patch.dict(os.environ, {TILES_VARIABLE: str(int(tiles))}),
    ):
        yield builds


class Program:
    """Built with `@device` as the default placement. `call` takes and gives NumPy arrays."""

    def __init__(self, source, defines=None, exports=None, tiles=True, gpu_arch=None):
        gpu_arch = gpu_arch or (recording.gpu_arch() if tiles else "sm_80")
        self._gpu = Gpu(gpu_arch)
        options = {"placement": "device", "cpu": recording.cpu(), "gpu_arch": gpu_arch}
        request = Request(source, defines or {}, exports, **options)
        with emulating(tiles) as builds, compiling(request) as compilation:
            built = compilation.build("shared", "test")
        self.binary, self.header = built.binary, built.header
        self.ptx, self.tiles = "".join(builds.ptx), builds.tiles
        self.library = self.load()

    def load(self):
        """A copy that has not met the driver yet."""
        return kina.Library(NativeLibrary(self.binary, "test", None), "test")

    def call(self, name, *arguments):
        with stand_in().having("architecture", self._gpu.capability):
            return checked_call(self.library[name], self.binary, arguments)


def checked_call(function, binary, arguments, out=None):
    """Says what the stand-in saw if a kernel fails, and keeps the call for a real GPU."""
    Interpreter.inexact_ops = Interpreter.half_roundings = 0
    try:
        results = recording.call(function, arguments, out)
    except kina.RunError as error:
        assert "ILLEGAL_ADDRESS" not in str(error), f"{function.__name__}: {stand_in().fault}"
        recording.keep(binary, function.__name__, arguments, error.code)
        raise
    tolerance = (2e-2 if Interpreter.half_roundings else 1e-4) if Interpreter.inexact_ops else 0
    recording.keep(binary, function.__name__, arguments, results, tolerance)
    return results


def same_bits(got, want):
    """But for the payloads of NaNs."""
    for a, b in zip(recording.leaves(got), recording.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(recording.comparable(a), recording.comparable(b))
