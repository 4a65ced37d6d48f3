"""Cuts a kernel into a grid of tiles, each a cache-sized chunk of work for one thread."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from kina.dialects import plan
from kina.dialects.plan import NestOp
from kina.symbolic import (
    Polynomial,
    Size,
    at_most,
    clamp,
    less,
    maximum,
    product,
    quotient_of,
    typical,
)
from kina.transforms.plan.estimates import operations
from kina.transforms.plan.fusion.windows import window_axes

_TILE_OF_STAGES = 2048
"""Elements in a tile of several loops, whose temporaries should stay in the first-level cache."""
_TILE_OF_ONE_LOOP = 8192
_FEWEST_TILES = 64
"""A loop takes smaller tiles until it has this many, for machines with many cores."""
_LEAST_COLUMNS = 512
"""A tile that runs down columns takes at least this many, so that it reads whole cache lines."""
_LEAST_BAND = 32
"""The same for a tile of a transpose, which keeps a line of each column in cache meanwhile."""
WINDOWS_AT_ONCE = 8
"""Neighbouring windows that share their loads, and whose sums hide each other's latency."""
_LEAST_SHARED_WORK = 1 << 17
"""Operations and accesses that repay waking other threads."""
_WORK_OF_A_TASK = 1 << 14
"""Once they are awake, every one should find its own rows, which are in its cache."""
_MOST_TASKS = 128


class Tiling(NamedTuple):
    """Where a kernel has run-time sizes, its tiles are formulas in them."""

    grid: tuple[Size, ...]
    tile: Size
    """The most of the grid's last axis that one call covers."""
    band: Size
    """The same for the axis before it, so that a last axis that turns out short fills a tile."""
    is_even: bool
    """Whether every call covers the same fixed `tile`, and so need not be told."""
    nests: Sequence[NestOp]


def _reaches(size: Size, threshold: int) -> Size:
    """1 if it does, and otherwise 0."""
    return clamp(size // threshold, 0, 1)


def tasks_for(work: Size) -> Size:
    """For this many operations and accesses. It is 0 if they do not repay waking other threads."""
    return clamp(work // _WORK_OF_A_TASK, 0, _MOST_TASKS) * _reaches(work, _LEAST_SHARED_WORK)


def task_count(tiling: Tiling) -> Size:
    """Where the tiles are of a run-time size, the launch may find that it has fewer of them."""
    work = sum(operations(n) + 2 * len(n.views) * product(n.shape) for n in tiling.nests)
    tiles: Size = _MOST_TASKS
    if isinstance(tiling.tile, int):
        *outer, last = tiling.grid
        tiles = maximum(product(outer) * ((last - 1) // tiling.tile + 1), 1)
    return clamp(tasks_for(work), 1, tiles)


def _transposed_axis(nest: NestOp, parallel: Sequence[int]) -> int | None:
    """The axis along which a read is contiguous, if the writes are not and its rows are far apart.

    A tile then takes all of that axis and a narrow band of the last, so that it uses every element
    of the cache lines that it touches.
    """
    reads = nest.inputs
    if not parallel or any(view.strides[parallel[-1]] == 1 for view in reads):
        return None  # bands would cost a contiguous read more than they save the other
    for view in reads:
        if 1 in view.strides and (axis := view.strides.index(1)) in parallel:
            size, stride, length = map(typical, (*view.axes[parallel[-1]], view.shape[axis]))
            is_large = size * stride > _TILE_OF_ONE_LOOP or isinstance(view.size, Polynomial)
            if is_large and stride >= length >= _LEAST_BAND:
                return axis
    return None


def _merge_rows(nests: Sequence[NestOp], outer: int) -> int:
    """Leaves as few shared axes as will do, but at least one, and gives their count."""
    if len(nests) == 1:  # a single loop may take its axes in any order
        (nest,) = nests
        parallel = nest.parallel_axes
        if (across := _transposed_axis(nest, parallel)) is not None:
            parallel.remove(across)
        nest.set_loop_views(plan.moved_to_front(nest.loop_views, parallel))
        outer = len(parallel)
    before = [view for nest in nests for view in nest.loop_views]
    views = plan.coalesced(before, 0, outer)
    outer -= len(before[0].shape) - len(views[0].shape)
    if outer == 0:
        outer, views = 1, [view.with_axes([(1, 0), *view.axes]) for view in views]
    merged = iter(views)
    for nest in nests:
        nest.set_loop_views([next(merged) for _ in nest.loop_views])
    return outer


def _tile_elements(nests: Sequence[NestOp]) -> Size:
    elements, aim = product(nests[0].shape), _TILE_OF_STAGES
    total: Size = aim
    while len(nests) == 1 and aim < _TILE_OF_ONE_LOOP:
        total += aim * _reaches(elements, _FEWEST_TILES * 2 * aim)
        aim *= 2
    return total


def _row_elements(nest: NestOp, outer: int) -> Size:
    """The taps of a window do not count, since they are summed in registers."""
    taps = window_axes(nest)
    return product(size for axis, size in enumerate(nest.shape[outer:], outer) if axis not in taps)


def tile_rows(nests: Sequence[NestOp], outer: int) -> Tiling:
    """Rearranges the loops of `nests`, so that they start with the axes of the grid."""
    outer = _merge_rows(nests, outer)
    views = [view for nest in nests for view in nest.loop_views]

    # Whole axes join the tile, last first, while it is surely small. The next one is cut.
    aim, shape, axis = _tile_elements(nests), views[0].shape, outer - 1
    row = reduce(maximum, (_row_elements(nest, outer) for nest in nests), 1)
    least = 1
    if any(view.strides[axis] == 1 and view.extent(outer) != 1 for view in views):
        least = _LEAST_COLUMNS if any(nest.reduces for nest in nests) else _LEAST_BAND
    pixels = WINDOWS_AT_ONCE if any(map(window_axes, nests)) else 1
    if row != 1:
        least = max(least, pixels)
    low, high = (aim, aim) if isinstance(aim, int) else (_TILE_OF_STAGES, _TILE_OF_ONE_LOOP)
    while axis > 0 and (at_most(shape[axis], least) or at_most(shape[axis] * row, low)):
        least = pixels if row == 1 else 1
        row, axis = maximum(row * shape[axis], 1), axis - 1
    grid, length = shape[: axis + 1], shape[axis]
    tile = clamp(quotient_of(aim, row), least, maximum(length, 1))
    band: Size = 1
    if axis > 0 and not less(high, 2 * row * length):
        band = clamp(quotient_of(aim, row * length), 1, shape[axis - 1] + 1)
    if len(nests) == 1 and row == 1 and length != 1:  # one kernel serves every length
        return Tiling(grid, tile, band, False, nests)
    even = None
    if isinstance(tile, int) and isinstance(length, int):
        even = next((size for size in range(tile, tile // 2, -1) if length % size == 0), None)
    return Tiling(grid, even or tile, band, even is not None, nests)
