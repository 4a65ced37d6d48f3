"""NVIDIA's tools and `cuda.h`, which come with Triton."""

import importlib.util
import re
from pathlib import Path

from kit import command

from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.compile import compile_kernels

_TRITON = importlib.util.find_spec("triton")
assert _TRITON, "these tests need Triton, which scripts/setup installs"
TOOLKIT = Path(_TRITON.origin).parent / "backends/nvidia"
PTXAS, HEADER = TOOLKIT / "bin/ptxas", TOOLKIT / "include/cuda.h"


def assemble(ptx, architecture, folder, level=3):
    """The bytes of stack and spills of each kernel."""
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


def compile_tiles(kernels, architecture, folder):
    return compile_kernels(kernels, Gpu(architecture), folder)


def spilled_bytes(code, folder):
    (folder / "kernel.cubin").write_bytes(code.cubin)
    usage = command(TOOLKIT / "bin/cuobjdump", "-res-usage", "kernel.cubin", cwd=folder).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
