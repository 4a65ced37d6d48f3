"""Cuts a kernel into a grid of tiles, each a cache-sized chunk of work for one thread."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kina.dialects import plan
from kina.dialects.plan import NestOp
from kina.sizes import ceil_div
from kina.transforms.plan.estimates import operations

_TILE_OF_STAGES = 2048
"""Elements in a tile of several loops, whose temporaries should stay in the first-level cache."""
_TILE_OF_ONE_LOOP = 8192
_FEWEST_TILES = 64
"""A loop takes smaller tiles until it has this many, for machines with many cores."""
_LEAST_COLUMNS = 512
"""A tile that runs down columns takes at least this many, so that it reads whole cache lines."""
_LEAST_BAND = 32
"""The same for a tile of a transpose, which keeps a line of each column in cache meanwhile."""
_LEAST_SHARED_WORK = 1 << 17
"""Operations and accesses that repay waking other threads."""
_WORK_OF_A_TASK = 1 << 14
"""Once they are awake, every one should find its own rows, which are in its cache."""
_MOST_TASKS = 128


class Tiling(NamedTuple):
    grid: tuple[int, ...]
    sizes: tuple[int | None, ...]
    """How much of the last grid axes one call covers. None is told to the call at run time."""
    tile: int
    nests: Sequence[NestOp]


def task_count(tiling: Tiling) -> int:
    work = sum(
        operations(nest) + 2 * len(nest.views) * math.prod(nest.shape) for nest in tiling.nests
    )
    tiles = math.prod(tiling.grid[:-1]) * ceil_div(tiling.grid[-1], tiling.tile)
    return min(tiles, work // _WORK_OF_A_TASK, _MOST_TASKS) if work >= _LEAST_SHARED_WORK else 1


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
            size, stride = view.axes[parallel[-1]]
            if size * stride > _TILE_OF_ONE_LOOP and stride >= view.shape[axis] >= _LEAST_BAND:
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


def tile_rows(nests: Sequence[NestOp], outer: int) -> Tiling:
    """Rearranges the loops of `nests`, so that they start with the axes of the grid."""
    outer = _merge_rows(nests, outer)
    views = [view for nest in nests for view in nest.loop_views]

    # Whole axes join the tile, last first, while it is small. The next one is cut.
    aim = _TILE_OF_ONE_LOOP if len(nests) == 1 else _TILE_OF_STAGES
    while aim > _TILE_OF_STAGES and views[0].size < _FEWEST_TILES * aim:
        aim //= 2
    shape, axis = views[0].shape, outer - 1
    row = max(math.prod(view.shape[outer:]) for view in views)
    least = 1
    if any(view.strides[axis] == 1 and view.extent(outer) > 1 for view in views):
        least = _LEAST_COLUMNS if any(nest.reduces for nest in nests) else _LEAST_BAND
    while axis > 0 and shape[axis] <= max(aim // row, least):
        row, axis, least = row * shape[axis], axis - 1, 1
    tile = min(max(aim // row, least), shape[axis])
    if len(nests) == 1 and row == 1 and shape[axis] > 1:  # one kernel serves every length
        return Tiling(shape[: axis + 1], (None,), tile, nests)
    even = next((size for size in range(tile, tile // 2, -1) if shape[axis] % size == 0), None)
    return Tiling(shape[: axis + 1], (even,), even or tile, nests)
