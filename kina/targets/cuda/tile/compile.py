"""From tile kernels to code for a GPU, through Triton and the cache."""

import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr

from kina.backend import cache
from kina.codegen.printing import to_text
from kina.errors import CompileError
from kina.targets.cuda.description import TILES_VARIABLE, Gpu, child_environment
from kina.targets.cuda.tile import dialect as tt

_WORKER = Path(__file__).with_name("worker.py")
_PORTABLE_PTX = 78
"""The oldest version with all that Triton uses. The driver of CUDA 11.8 reads it."""
_SHOWN_OF_A_FAILURE = 2000


class CompiledKernel(NamedTuple):
    shared_bytes: int
    scratch_bytes: int
    """For each block."""
    ptx: str
    cubin: bytes


def text_of(kernel: tt.FuncOp) -> str:
    """All are called `kernel`, so that the cache finds one whatever its place in a program."""
    alone = kernel.clone()
    alone.sym_name = StringAttr("kernel")
    return to_text(ModuleOp([alone]))


def _job(kernel: tt.FuncOp, gpu: Gpu) -> str:
    options = {
        "num_warps": kernel.warps.value.data,
        "num_stages": kernel.stages.value.data,
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "ptx_version": None if gpu.is_specific else _PORTABLE_PTX,
    }
    limits = {"capability": gpu.tile_capability, "shared_limit": gpu.shared_bytes}
    return json.dumps({"options": options, **limits})


def _run_triton(jobs: Sequence[Path], folder: Path) -> None:
    ours = {"TRITON_CACHE_DIR": str(folder / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(
        [sys.executable, "-P", _WORKER, *jobs],
        env=child_environment() | ours,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr[:_SHOWN_OF_A_FAILURE].strip() or "its process was killed"
        raise CompileError(
            f"error: Triton could not compile a kernel:\n{cause}\n"
            f"help: please report this; with {TILES_VARIABLE}=0 a build does without Triton"
        )


def compile_kernels(kernels: Sequence[tt.FuncOp], gpu: Gpu, folder: Path) -> list[CompiledKernel]:
    tools = (importlib.metadata.version("triton"), _WORKER.read_bytes()) if kernels else ()
    recipes = [(text_of(kernel), _job(kernel, gpu)) for kernel in kernels]
    keys = [cache.key_of(tools, recipe) for recipe in recipes]
    results = {key: found for key in keys if (found := cache.read(key))}
    missing = {key: recipe for key, recipe in zip(keys, recipes, strict=True) if key not in results}
    for key, (text, job) in missing.items():
        (folder / f"{key}.ttir").write_text(text)
        (folder / f"{key}.json").write_text(job)
    if missing:
        longest_first = sorted(missing, key=lambda key: -len(missing[key][0]))
        _run_triton([folder / f"{key}.json" for key in longest_first], folder)
    for key in missing:
        results[key] = (folder / f"{key}.out").read_bytes()
        cache.write(key, results[key])
    parts = (results[key].partition(b"\n") for key in keys)
    return [CompiledKernel(**json.loads(facts), cubin=cubin) for facts, _, cubin in parts]
