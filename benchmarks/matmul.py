"""Kina's matrix product against NumPy's. Fails if Kina is below 0.9 of NumPy's speed on a shape.

The two take turns on the same arrays, and a ratio is the median over pairs of neighbouring turns.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# By default OpenBLAS's idle threads spin for about 0.1 s, which would be all of Kina's turn.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

import peers_at_best  # noqa: F401

# isort: split
import numpy as np

import kina

BAR = 0.9
TURN_SECONDS = 0.005
PAUSE_SECONDS = 0.002
"""Long enough for the other side's threads to fall asleep."""

DTYPES = {"F32": np.float32, "F64": np.float64}


class Case(NamedTuple):
    m: int
    k: int
    n: int
    transposed: str = ""
    """Which of `a` and `b` are stored transposed."""
    batch: tuple[int, ...] = ()
    dtype: str = "F32"

    def __str__(self) -> str:
        batch = "x".join(map(str, self.batch)) + " of " if self.batch else ""
        transposed = "".join(f", {name}^T" for name in self.transposed)
        return f"{self.dtype} {batch}{self.m}x{self.k}x{self.n}{transposed}"

    def stored_shapes(self) -> dict[str, list[int]]:
        sizes = {"a": [self.m, self.k], "b": [self.k, self.n]}
        return {
            name: [*self.batch, *(reversed(pair) if name in self.transposed else pair)]
            for name, pair in sizes.items()
        }

    def source(self, name: str) -> str:
        shapes = self.stored_shapes()
        parameters = ", ".join(f"{x}: tensor<{self.dtype}, {shapes[x]}>" for x in shapes)
        operands = ", ".join(f"transpose({x})" if x in self.transposed else x for x in shapes)
        return f"let {name} = fn({parameters}) {{ matmul({operands}) }} in\n"


CASES = [
    Case(128, 128, 128),
    Case(512, 512, 512),
    Case(1024, 1024, 1024),
    Case(512, 512, 512, dtype="F64"),
    Case(512, 512, 512, "a"),
    Case(512, 512, 512, "b"),
    Case(768, 128, 512),
    Case(128, 768, 512, "a"),
    Case(256, 768, 3072),
    Case(256, 3072, 768, "b"),
    Case(768, 256, 3072, "a"),
    Case(64, 32, 64, "b", batch=(12, 4)),
    Case(256, 256, 64, batch=(12,)),
    Case(67, 131, 259),
    Case(257, 511, 385),
    Case(768, 128, 65),
    Case(8, 768, 3072),
    Case(1, 3072, 3072),
    Case(1, 3072, 3072, "b"),
    Case(3072, 3072, 1),
]


def seconds_per_call(work: Callable[[], object], calls: int) -> float:
    time.sleep(PAUSE_SECONDS)
    work()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def measure(case: Case, compiled: Callable[..., object], turns: int) -> tuple[float, float]:
    """Kina's GFLOP/s, and its speed as a multiple of NumPy's."""
    rng = np.random.default_rng(0)
    dtype = DTYPES[case.dtype]
    stored = {x: rng.normal(size=shape).astype(dtype) for x, shape in case.stored_shapes().items()}
    a, b = (array.mT if name in case.transposed else array for name, array in stored.items())
    out = np.empty((*case.batch, case.m, case.n), dtype)
    sides = lambda: compiled(*stored.values(), out=out), lambda: np.matmul(a, b, out=out)

    sides[0]()
    np.testing.assert_allclose(out, a @ b, rtol=0, atol=10 * case.k * np.finfo(dtype).eps)
    calls = math.ceil(TURN_SECONDS / seconds_per_call(sides[0], 3))
    pairs = [[seconds_per_call(side, calls) for side in sides] for _ in range(turns)]
    gigaflops = 2e-9 * out.size * case.k / statistics.median(ours for ours, _ in pairs)
    return gigaflops, statistics.median(theirs / ours for ours, theirs in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=25, help="of each side, for each shape")
    turns = max(1, parser.parse_args().turns)
    cases = {f"product{index}": case for index, case in enumerate(CASES)}
    library = kina.compile_source("".join(case.source(name) for name, case in cases.items()))
    print(f"{'m x k x n':<30}{'GFLOP/s':>8}{'Kina / NumPy':>14}")
    ratios: list[float] = []
    for name, case in cases.items():
        gigaflops, ratio = measure(case, getattr(library, name), turns)
        ratios.append(ratio)
        print(f"{case!s:<30}{gigaflops:8.1f}{ratio:14.2f}" + "  below the bar" * (ratio < BAR))
    return int(min(ratios) < BAR)


if __name__ == "__main__":
    sys.exit(main())
