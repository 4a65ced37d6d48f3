"""NVIDIA's tools and `cuda.h`, which come with Triton."""

import importlib.util
import re
from pathlib import Path

from kit import command

from kina.backend.toolchain import find_toolchain
from kina.compiler.pipeline import lower
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.targets.cpu.processors import find_processor
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.outline import tile_kernels_of
from kina.targets.cuda.tile import dialect as tt
from kina.targets.cuda.tile.compile import compile_kernels

_TRITON = importlib.util.find_spec("triton")
assert _TRITON, "these tests need Triton, which scripts/setup installs"
TOOLKIT = Path(_TRITON.origin).parent / "backends/nvidia"
PTXAS, HEADER = TOOLKIT / "bin/ptxas", TOOLKIT / "include/cuda.h"


_ON_ANY_TYPE = ("tt.splat", "tt.broadcast", "tt.addptr", "arith.constant", "scf.yield")


def assemble(ptx, architecture, folder, level=3):
    """The bytes of stack and spills of each kernel."""
    if not ptx:
        return {}
    own = int(re.search(r"\.target sm_(\d+)", ptx)[1])
    architecture = f"sm_{max(own, int(architecture.removeprefix('sm_')))}"
    (folder / "kernels.ptx").write_text(ptx)
    log = command(
        PTXAS,
        "-v",
        f"-O{level}",
        f"-arch={architecture}",
        "kernels.ptx",
        "-o",
        "kernels.cubin",
        cwd=folder,
    ).stderr
    found = re.findall(
        r"for (kernel_\d+)\n\s*(\d+) bytes stack frame, (\d+) bytes spill stores", log
    )
    assert len(found) == ptx.count(".visible .entry")
    return {name: int(stack) + int(spills) for name, stack, spills in found}


def tile_kernels(source, gpu_arch, exports=None):
    """Those of a program on the device, before Triton has seen them."""
    with compiling(Request(source, {}, exports, "device", gpu_arch=gpu_arch)) as compilation:
        module = compilation.check().module
        lower(module, find_processor("native", find_toolchain()), gpu_arch=gpu_arch)
    return [op for op in tile_kernels_of(module).ops if isinstance(op, tt.FuncOp)]


def compile_tiles(kernels, architecture, folder):
    return compile_kernels(kernels, Gpu(architecture), folder)


def covering(kernels):
    """A few of the kernels, which between them have each op on each type that any of them has."""

    def element(value):
        return str(getattr(value.type, "element_type", value.type))

    def kinds(kernel):
        ops = (op for op in kernel.walk() if op.name not in _ON_ANY_TYPE)
        return {(op.name, *map(element, (*op.operands[:1], *op.results[:1]))) for op in ops}

    found, chosen = {kernel: kinds(kernel) for kernel in kernels}, []
    missing = set().union(*found.values())
    while missing:
        chosen.append(max(found, key=lambda kernel: len(found[kernel] & missing)))
        missing -= found[chosen[-1]]
    return chosen


def spilled_bytes(code, folder):
    (folder / "kernel.cubin").write_bytes(code.cubin)
    usage = command(TOOLKIT / "bin/cuobjdump", "-res-usage", "kernel.cubin", cwd=folder).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
