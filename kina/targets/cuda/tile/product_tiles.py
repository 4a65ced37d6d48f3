"""Chooses the tile of a product on tensor cores, and into how many parts its long axis is cut.

The choice is the fastest by a model of the time, whose constants are a least-squares fit to
products that were timed on an H200. `docs/gpu.md` says how well it fits.
"""

from typing import NamedTuple

from kina.sizes import ceil_div, clamp
from kina.targets.cuda.description import Gpu


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    uses_tma: bool
    """If so, each multiprocessor has one block, which takes tile after tile."""
    step_time: float
    """Microseconds for `k` of the long axis, with a tile on every multiprocessor."""
    end_time: float
    """Microseconds to fill the pipeline and to store the tile."""


_WITH_TMA = (Tile(128, 256, 64, 8, 3, True, 0.676, 3.3), Tile(128, 128, 64, 4, 5, True, 0.354, 1.6))
_WIDE = Tile(128, 256, 64, 8, 3, False, 0.681, 3.4)
_SQUARE = Tile(128, 128, 64, 8, 3, False, 0.384, 1.4)
# These were timed only on small products. No step counts as faster than L2 can feed it.
_SMALL = (
    Tile(64, 64, 64, 4, 3, False, 0.19, 0.7),
    Tile(64, 32, 128, 4, 3, False, 0.28, 0.4),
    Tile(32, 32, 128, 4, 3, False, 0.34, 0.3),
    Tile(16, 64, 128, 4, 3, False, 0.34, 0.3),
)
_LAUNCH_TIME, _SUM_TIME, _SUM_TIME_OF_AN_ELEMENT = 2.2, 1.3, 1.95e-6
_MOST_PARTS = 32
_LONGEST_PART = 1 << 16
"""Terms for one accumulator, to which a tensor core adds 16 at a time."""


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    allows_tma: bool
    is_light: bool
    """Whether its operands and epilogue leave the registers for the largest tiles."""


def predicted_time(problem: Problem, tile: Tile, parts: int, gpu: Gpu) -> float:
    """In microseconds, the sum of the parts included."""
    batch, m, n, k, *_ = problem
    tiles = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) * parts
    each = ceil_div(k, tile.k * parts) * tile.step_time + tile.end_time
    summing = _SUM_TIME + _SUM_TIME_OF_AN_ELEMENT * parts * batch * m * n if parts > 1 else 0
    return _LAUNCH_TIME + ceil_div(tiles, gpu.multiprocessors) * each + summing


def _candidates(problem: Problem, gpu: Gpu) -> tuple[Tile, ...]:
    if not (gpu.is_large and problem.is_light):
        return _SQUARE, *_SMALL
    return *(_WITH_TMA if problem.allows_tma else [_WIDE]), _SQUARE, *_SMALL


def best_tile(problem: Problem, parts: int, gpu: Gpu) -> Tile:
    return min(_candidates(problem, gpu), key=lambda t: predicted_time(problem, t, parts, gpu))


def best_parts(problem: Problem, light: Problem, gpu: Gpu) -> int:
    """`light` is the problem once a split has moved the epilogue to the sum of the parts."""

    def time(parts: int) -> float:
        split = light if parts > 1 else problem
        return predicted_time(split, best_tile(split, parts, gpu), parts, gpu)

    fewest = clamp(ceil_div(problem.k, _LONGEST_PART), 1, _MOST_PARTS)
    return min(range(fewest, clamp(problem.k // 256, 1, _MOST_PARTS) + 1), key=time)
