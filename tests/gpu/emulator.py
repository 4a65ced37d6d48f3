"""Builds `@device` programs so that the stand-in driver can run them.

The library is the real one, with its real PTX. Beside it, the LLVM IR that the PTX was made from is
built for the CPU, with a call before each load and store. Tile kernels run as the PTX that Triton
wrote, on the emulator in `ptx/`.
"""

import hashlib
import itertools
import os
import re
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
from kit import command

import kina
from gpu import recording, settings
from gpu.driver import CC, stand_in
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.runtime.native import NativeLibrary
from kina.targets.cuda import program
from kina.targets.cuda.description import TILES_VARIABLE, Gpu
from kina.targets.cuda.tile.compile import CompiledKernel

_PROXIES = {"sm_100a": "sm_90a", "sm_120a": "sm_80"}
"""The emulator lacks these GPUs' instructions, so it runs the same kernels as built for another."""
_INEXACT = re.compile(r"\.approx|\.full|mma.*\.f32")
_TO_HALF = re.compile(r"cvt\.rn\.b?f16")
_HOOKS = (
    "-sanitizer-coverage-level=1",
    "-sanitizer-coverage-trace-loads",
    "-sanitizer-coverage-trace-stores",
)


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
    """What was built: the PTX of each program's SIMT kernels, and tile kernels with their code."""

    def __init__(self):
        self.ptx, self.tiles = [], {}


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _emulated_ptx(builds, write_ptx, kernels, gpu, toolchain, folder):
    ptx, tools = write_ptx(kernels, gpu, toolchain, folder), toolchain.tools
    sources = ((folder / f"device.{suffix}").read_text() for suffix in ("mlir", "ll"))
    (folder / "cpu.ll").write_text(_for_the_cpu(*sources))
    triple = f"-mtriple={os.uname().machine}-linux-gnu"
    passes = "-passes=function(instsimplify,adce),sancov-module"
    command(tools["opt"], triple, passes, *_HOOKS, "cpu.ll", "-o=cpu.bc", cwd=folder)
    command(tools["llc"], "-O0", "-relocation-model=pic", "-filetype=obj", "cpu.bc", cwd=folder)
    library = stand_in().kernel_folder / f"{_digest(folder / 'cpu.o')}.so"
    command(*CC, "-shared", "-s", "cpu.o", stand_in().path, "-lm", "-o", library, cwd=folder)
    builds.ptx.append(ptx)
    return f"// stand-in: {library.name}\n{ptx}"


def _operand_bytes(kernel):
    for argument, facts in zip(kernel.body.block.args, kernel.arg_attrs, strict=True):
        yield argument.type.pointee.size * facts.data["kina.extent"].value.data


def _emulated_tiles(builds, compile_kernels, kernels, gpu, folder):
    """Each module gains a comment with the sizes of its launch, and a cubin gains its PTX."""
    compiled = compile_kernels(kernels, gpu, folder)
    builds.tiles |= zip(kernels, compiled, strict=True)
    proxy = _PROXIES.get(gpu.architecture)
    emulated = compile_kernels(kernels, Gpu(proxy), folder) if proxy else compiled
    results = []
    for kernel, code, run in zip(kernels, compiled, emulated, strict=True):
        shared = max(code.shared_bytes, run.shared_bytes)
        scratch = max(code.scratch_bytes, run.scratch_bytes)
        blocks = kernel.blocks.value.data
        sizes = [*_operand_bytes(kernel), scratch * blocks, 0]  # Triton adds two parameters
        fields = [32 * kernel.warps.value.data, blocks, len(sizes), *sizes]
        text = f"// tile: {' '.join(map(str, fields))}\n{run.ptx}"
        results.append(CompiledKernel(shared, scratch, text, code.cubin + text.encode()))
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
        gpu_arch = gpu_arch or (settings.GPU_ARCH if tiles else "sm_80")
        self._gpu = Gpu(gpu_arch)
        options = {"placement": "device", "cpu": settings.CPU, "gpu_arch": gpu_arch}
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


def _tolerance(instructions):
    """How far a GPU's results may be from those of the emulator, which ran these instructions."""
    is_inexact = any(map(_INEXACT.search, instructions)) or settings.GPU_ARCH in _PROXIES
    return (2e-2 if any(map(_TO_HALF.match, instructions)) else 1e-4) if is_inexact else 0


def checked_call(function, binary, arguments, out=None):
    """Says what the stand-in saw if a kernel fails, and keeps the call for a real GPU."""
    stand_in().instructions_met.clear()
    keep = recording.prepare(binary, function.__name__, arguments, out)
    try:
        results = recording.call(function, arguments, out)
    except kina.RunError as error:
        assert "ILLEGAL_ADDRESS" not in str(error), f"{function.__name__}: {stand_in().fault}"
        keep(error.code)
        raise
    keep(results, _tolerance(stand_in().instructions_met))
    return results


def same_bits(got, want):
    """But for the payloads of NaNs."""
    for a, b in zip(recording.leaves(got), recording.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(recording.comparable(a), recording.comparable(b))
