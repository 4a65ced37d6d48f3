"""Cuts a kernel into a grid of tiles, each a cache-sized piece of work for one thread."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kina.dialects import plan
from kina.dialects.plan import NestOp, View

_TILE_OF_STAGES = 2048
"""Elements in a tile of several loops, whose temporaries should stay in the first-level cache."""
_TILE_OF_ONE_LOOP = 8192
_LEAST_COLUMNS = 512
"""A tile that walks down columns takes at least this many, so that it reads whole cache lines."""
_LEAST_BAND = 32
"""The same for a tile of a transpose, which keeps a line of each column in cache meanwhile."""
_WORK_OF_A_TASK = 1 << 16
"""Operations and accesses that make it worth another thread's while."""
_MOST_TASKS = 128
_COST_OF_MATH = 16


class Stage(NamedTuple):
    """One loop nest of a tile. Its views have the grid's axes first, and tables have none."""

    nest: NestOp
    views: list[View]


class Tiling(NamedTuple):
    grid: tuple[int, ...]
    sizes: tuple[int | None, ...]
    """How much of the last grid axes one call covers. None is told to the call at run time."""
    tile: int
    stages: list[Stage]


def operations(nest: NestOp) -> int:
    """An estimate of a nest's arithmetic."""
    ops = [op for op in nest.body.block.ops if op.operands][:-1]
    each = sum(_COST_OF_MATH if op.dialect_name() == "math" else 1 for op in ops) + nest.reduces
    return each * math.prod(nest.shape)


def task_count(tiling: Tiling) -> int:
    work = sum(operations(s.nest) + 2 * len(s.views) * s.views[-1].size for s in tiling.stages)
    tiles = math.prod(tiling.grid[:-1]) * -(-tiling.grid[-1] // tiling.tile)
    return max(1, min(tiles, work // _WORK_OF_A_TASK, _MOST_TASKS))


def _rearranged(stages: Sequence[Stage], views: Sequence[View]) -> list[Stage]:
    """The stages with `views` in place of those that are not tables."""
    fresh = iter(views)
    return [
        Stage(nest, [view if nest.is_table(n) else next(fresh) for n, view in enumerate(old)])
        for nest, old in stages
    ]


def walked(stages: Sequence[Stage]) -> list[View]:
    """The views that are not tables."""
    return [view for nest, views in stages for n, view in enumerate(views) if not nest.is_table(n)]


def _transposed_axis(stage: Stage, parallel: Sequence[int]) -> int | None:
    """The axis along which a read is contiguous, if the writes are not and its rows are far apart.

    A tile then takes all of that axis and a narrow band of the last, so that it uses every element
    of the cache lines that it touches.
    """
    reads = walked([stage])[: -len(stage.nest.combiners)]
    if not parallel or any(view.strides[parallel[-1]] == 1 for view in reads):
        return None  # bands would cost a contiguous read more than they save the other
    for view in reads:
        if 1 in view.strides and (axis := view.strides.index(1)) in parallel:
            size, stride = view.axes[parallel[-1]]
            if size * stride > _TILE_OF_ONE_LOOP and stride >= view.shape[axis] >= _LEAST_BAND:
                return axis
    return None


def _parallel_first(stage: Stage) -> tuple[Stage, int]:
    """A single loop may take its axes in any order, so all of its parallel ones can be shared."""
    writes = stage.views[stage.nest.read_count :]
    axes = range(len(writes[0].shape))
    parallel = [axis for axis in axes if all(view.strides[axis] for view in writes)]
    parallel.sort(key=lambda axis: -writes[0].strides[axis])
    if (across := _transposed_axis(stage, parallel)) is not None:
        parallel.remove(across)
    order = [*parallel, *(axis for axis in axes if axis not in parallel)]
    return _rearranged([stage], [view.permuted(order) for view in walked([stage])])[0], len(
        parallel
    )


def tile_rows(nests: Sequence[NestOp], outer: int) -> Tiling:
    stages = [Stage(nest, nest.views) for nest in nests]
    if len(stages) == 1:
        stages[0], outer = _parallel_first(stages[0])
    before = walked(stages)
    views = plan.coalesced(before, 0, outer)
    outer -= len(before[0].shape) - len(views[0].shape)
    if outer == 0:
        outer, views = 1, [view.with_axes([(1, 0), *view.axes]) for view in views]

    # Whole axes join the tile, last first, while it is small. The next one is cut.
    aim = _TILE_OF_ONE_LOOP if len(stages) == 1 else _TILE_OF_STAGES
    shape, axis = views[0].shape, outer - 1
    row = max(math.prod(view.shape[outer:]) for view in views)
    least = 1
    if any(view.strides[axis] == 1 and view.extent(outer) > 1 for view in views):
        least = _LEAST_COLUMNS if any(nest.reduces for nest in nests) else _LEAST_BAND
    while axis > 0 and shape[axis] <= max(aim // row, least):
        row, axis, least = row * shape[axis], axis - 1, 1
    tile = min(max(aim // row, least), shape[axis])
    stages = _rearranged(stages, views)
    if len(stages) == 1 and row == 1 and shape[axis] > 1:  # one kernel serves every length
        return Tiling(shape[: axis + 1], (None,), tile, stages)
    even = next((size for size in range(tile, tile // 2, -1) if shape[axis] % size == 0), None)
    return Tiling(shape[: axis + 1], (even,), even or tile, stages)


def tile_epilogue(nest: NestOp) -> Tiling:
    """The product chooses its blocks, so both of their sizes are known only at run time."""
    return Tiling(nest.shape, (None, None), nest.shape[-1], [Stage(nest, nest.views)])
