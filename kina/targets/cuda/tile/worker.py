"""Compiles kernels with Triton. It runs as a script, so that Kina's process never imports Triton.

Its arguments are files `NAME.json` of options, each beside a `NAME.ttir`. For each it writes
`NAME.out`: a line of JSON, and then the code.
"""

import importlib
import json
import multiprocessing
import os
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

triton: Any = importlib.import_module("triton")


def _compile(name: str) -> None:
    path = Path(name)
    job = json.loads(path.read_text())
    target = triton.backends.compiler.GPUTarget("cuda", job["capability"], 32)
    options = job["options"]
    while True:
        done = triton.compile(str(path.with_suffix(".ttir")), target=target, options=options)
        # A kernel that needs too much compiles, and could not be launched.
        if done.metadata.shared <= job["shared_limit"]:
            break
        if options["num_stages"] == 1:
            raise MemoryError(f"{path.stem} needs {done.metadata.shared} bytes of shared memory")
        options["num_stages"] -= 1
    assert done.metadata.num_warps == options["num_warps"]
    facts = {
        "shared_bytes": done.metadata.shared,
        "scratch_bytes": done.metadata.global_scratch_size,
        "ptx": done.asm["ptx"],
    }
    path.with_suffix(".out").write_bytes(json.dumps(facts).encode() + b"\n" + done.asm["cubin"])


def _compile_all(names: list[str]) -> None:
    count = min(len(names), len(os.sched_getaffinity(0)))
    try:
        with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as pool:
            list(pool.map(_compile, names))
    except BrokenProcessPool:
        sys.exit("one of its processes crashed, or was killed, as for want of memory")


if __name__ == "__main__":
    _compile_all(sys.argv[1:])
