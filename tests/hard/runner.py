"""Calls a library through `runner.c`, on the processor that it was built for or an emulator."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from kit import VALGRIND, command, needs

# The compiler of the runner, what starts it, and what this machine's processor must have.
WAYS = {
    "x86-64-v2": ("cc", ["qemu-x86_64", "-cpu", "Nehalem"], None),
    "x86-64-v3": ("cc", VALGRIND, "avx2"),
    "x86-64-v4": ("cc", [], "avx512vl"),
    "aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"], None),
}


def skip_unless_runnable(cpu):
    compiler, launcher, feature = WAYS[cpu]
    needs(compiler, *launcher[:1])
    if feature and feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {feature}")


def call_exports(cpu, binary, calls, folder, environment=()):
    """Calls `export_p0` and so on, each with its leaves. Gives each status and the leaves."""
    compiler, launcher, _ = WAYS[cpu]
    (folder / "library.so").write_bytes(binary)
    command(compiler, Path(__file__).with_name("runner.c"), "-ldl", "-o", folder / "runner")
    finished = subprocess.run(
        [*launcher, folder / "runner", folder / "library.so"],
        input=b"".join(map(_request, calls)),
        env={**os.environ, "KINA_NUM_THREADS": "3", **dict(environment)},
        capture_output=True,
    )
    assert finished.returncode == 0, finished.stderr.decode()
    answer = io.BytesIO(finished.stdout)
    for leaves in calls:
        status = int.from_bytes(answer.read(4), "little")
        yield (
            status,
            [np.frombuffer(answer.read(x.nbytes), x.dtype).reshape(x.shape) for x in leaves],
        )


def _request(leaves):
    parts = (np.int64([x.ndim, *x.shape, x.nbytes]).tobytes() + x.tobytes() for x in leaves)
    return np.int64(len(leaves)).tobytes() + b"".join(parts)
