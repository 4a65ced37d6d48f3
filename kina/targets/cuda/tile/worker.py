"""Compiles kernels with Triton. It runs as a script, so that Kina's process never imports Triton.

Its arguments are files `NAME.json` of options, each beside a `NAME.ttir`. For each it writes
`NAME.out`: a line of JSON, and then the code.
"""

import importlib
import json
import multiprocessing
import os
import sys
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


if __name__ == "__main__":
    names = sys.argv[1:]
    with multiprocessing.get_context("fork").Pool(
        min(len(names), len(os.sched_getaffinity(0)))
    ) as pool:
        pool.map(_compile, names, chunksize=1)
