"""NVIDIA's `ptxas` and `cuda.h`, which come with Triton."""

import importlib.util
import re
from pathlib import Path

from kit import command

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
