"""The kernel for nests: a block takes a few rows, and runs each stage on them in turn.

Elementwise work is the case of one stage whose rows are single elements. Neighbouring threads take
neighbouring elements, and the order of a reduction depends on the shapes alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.dialects.plan.scalars import identity_of
from kina.sizes import ceil_div, next_power_of_two, previous_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.simt.block_reduce import Team, Trees
from kina.targets.cuda.simt.temporaries import SHARED_BYTES, row_bytes
from kina.targets.cuda.simt.threads import (
    THREADS,
    WARP,
    Carry,
    Grid,
    Kernel,
    Point,
    Stage,
    Work,
    barrier,
    evaluate,
    guarded,
    store,
    unravel,
)

_ELEMENTS_OF_A_BLOCK = 4 * THREADS
_FULL_DEVICE = 1 << 18
"""About as many threads as a large GPU holds at once."""


class _Sweep(NamedTuple):
    """One loop nest over a stage, which makes the outputs that reduce the same axes.

    Its views have an axis for the row within the block, then those of the rows, then the `kept`
    axes, and last the `reduced` ones.
    """

    stage: Stage
    outputs: list[int]
    kept: tuple[int, ...]
    reduced: tuple[int, ...]

    @property
    def reduces_neighbours(self) -> bool:
        """Whether most of its reads are closest together along a reduced axis."""
        first, votes = len(self.stage.shape) - len(self.reduced), 0
        for view in self.stage.inputs:
            if not plan.is_positions(view.buffer) and any(view.strides[first:]):
                votes += (
                    1 if min(filter(None, all_fixed(view.strides))) in view.strides[first:] else -1
                )
        return votes >= 0


def _sweep(stage: Stage, outer: int, reduced: tuple[int, ...], outputs: list[int]) -> _Sweep:
    kept = [axis for axis in range(len(stage.shape)) if axis not in reduced]
    views = plan.coalesced(plan.moved_to_front(stage.loop_views, kept), len(kept))
    lengths = all_fixed(views[-1].shape[len(kept) :])
    merged = stage._replace(loop_views=plan.coalesced(views, outer, len(kept)))
    return _Sweep(merged, outputs, merged.shape[outer : len(merged.shape) - len(lengths)], lengths)


def _sweeps(stage: Stage, outer: int) -> list[_Sweep]:
    """Plain stores go with the last, since they may overwrite what the stage reads."""
    inner = range(outer, len(stage.shape))
    groups: dict[tuple[int, ...], list[int]] = {}
    for n, view in enumerate(stage.outputs):
        groups.setdefault(tuple(axis for axis in inner if not view.strides[axis]), []).append(n)
    if len(groups) > 1 and () in groups:
        stores = groups.pop(())
        groups[list(groups)[-1]] += stores
    return [_sweep(stage, outer, *group) for group in groups.items()]


def _with_merged_rows(stages: Sequence[Stage], outer: int) -> tuple[list[Stage], tuple[int, ...]]:
    """Gives as few axes of rows as will do, and before them one for the row within a block.

    Only temporaries move along that one, and they move along no other axis of rows.
    """
    count = math.prod(stages[0].shape[:outer])

    def localised(view: View) -> View:
        if not isinstance(view.buffer.owner, plan.AllocOp):
            return view._replace(shape=(count, *view.shape), strides=(0, *view.strides))
        strides = (plan.size_of(view.buffer) // count, *[0] * outer, *view.strides[outer:])
        return view._replace(shape=(count, *view.shape), strides=strides)

    views = [view for stage in stages for view in stage.loop_views]
    merged = plan.coalesced([localised(view) for view in views], 1, 1 + outer)
    rank = len(merged[0].shape) - 1 - len(views[0].shape[outer:])
    fresh = iter(merged)
    return (
        [s._replace(loop_views=[next(fresh) for _ in s.loop_views]) for s in stages],
        all_fixed(merged[0].shape[1 : 1 + rank]),
    )


class _Rows:
    """How a kernel's rows are dealt out: `per_block` of the `count` to each block."""

    def __init__(self, kernel: Kernel, stages: Sequence[Stage], outer: int):
        if len(stages) == 1:  # a lone stage may take any of its parallel axes for rows
            stage, parallel = stages[0], stages[0].nest.parallel_axes
            stages = [stage._replace(loop_views=plan.moved_to_front(stage.loop_views, parallel))]
            outer = len(parallel)
        stages, self.shape = _with_merged_rows(stages, outer)
        self.kernel, self.count = kernel, math.prod(self.shape)
        self._sweeps = [s for stage in stages for s in _sweeps(stage, 1 + len(self.shape))]

        buffers = dict.fromkeys(view.buffer for stage in stages for view in stage.loop_views)
        temporaries = [buffer for buffer in buffers if isinstance(buffer.owner, plan.AllocOp)]
        row = max(math.prod(sweep.kept + sweep.reduced) for sweep in self._sweeps)
        room = SHARED_BYTES // max(sum(row_bytes(each, self.count) for each in temporaries), 1)
        self.per_block = min(previous_power_of_two(min(self._best_rows(row), room)), self.count)
        threads = min(max(next_power_of_two(self.per_block * row), WARP), THREADS)
        self.grid = Grid(ceil_div(self.count, self.per_block), threads)
        self.trees = Trees(kernel, threads)
        self._shared = {
            each: kernel.shared(
                plan.element_of(each), fixed(plan.size_of(each)) // self.count * self.per_block
            )
            for each in temporaries
        }

    def _best_rows(self, row: int) -> int:
        if row == 1:
            return _ELEMENTS_OF_A_BLOCK if self.count >= 4 * _FULL_DEVICE else THREADS
        if len(self._sweeps) == 1 and not self._sweeps[0].reduces_neighbours:
            return max(WARP, THREADS // row)  # a warp across the columns
        return _ELEMENTS_OF_A_BLOCK // row

    def _in_shared_memory(self, views: Sequence[View]) -> list[View]:
        return [view._replace(buffer=self._shared.get(view.buffer, view.buffer)) for view in views]

    def emit(self) -> None:
        for number, sweep in enumerate(self._sweeps):
            if number:
                barrier(self.kernel.e)
            nest, views, tables = sweep.stage
            stage = Stage(nest, self._in_shared_memory(views), self._in_shared_memory(tables))
            _Teams(self, sweep._replace(stage=stage)).emit()


class _Teams:
    """Runs one sweep. A team of `lanes` threads makes each output, and `teams` work at once."""

    def __init__(self, rows: _Rows, sweep: _Sweep):
        kernel, threads = rows.kernel, rows.grid.threads
        self._layout, self._sweep, self._stage = rows, sweep, sweep.stage
        self._width, self._length = math.prod(sweep.kept), math.prod(sweep.reduced)
        self._outputs, together = rows.per_block * self._width, sweep.reduces_neighbours
        lanes = max(threads // next_power_of_two(self._outputs), WARP if together else 1)
        lanes = min(lanes, next_power_of_two(self._length))
        self._teams = threads // lanes
        if together:
            self._number, lane = unravel(kernel.e, kernel.thread, (self._teams, lanes))
        else:
            lane, self._number = unravel(kernel.e, kernel.thread, (lanes, self._teams))
        self._team = Team(lane, lanes, 1 if together else self._teams)

        nest = sweep.stage.nest
        combiners = {n: nest.combiner_names[n] for n in sweep.outputs}
        self._reductions = {n: name for n, name in combiners.items() if name != plan.STORE}
        types = [nest.yielded[n].type for n in self._reductions]
        pairs = zip(self._reductions.values(), types, strict=True)
        self._starts = [kernel.e.constant(identity_of(name, type), type) for name, type in pairs]

    def emit(self) -> None:
        kernel = self._layout.kernel
        kernel.loop(kernel.e, self._outputs, self._teams, self._round)

    def _round(self, e: Builder, first: SSAValue, _: Carry) -> Carry:
        """Each team makes one output, from number `first` on."""
        point, exists = self._locate(e, e("addi", first, self._number))
        totals = guarded(e, exists, lambda e: self._walk(e, point), self._starts)
        lane, lanes, _spacing = self._team
        if lanes > 1:
            names = list(self._reductions.values())
            totals = self._layout.trees.combine(e, self._team, names, totals)
            if self._outputs > self._teams:
                barrier(e)  # before the next iteration writes the scratch
            exists.append(e.compare("eq", lane, 0))
        return guarded(e, exists, lambda e: self._store(e, point, totals)) if totals else []

    def _locate(self, e: Builder, output: SSAValue) -> tuple[Point, list[SSAValue]]:
        """The point of an output, and the conditions under which there is one."""
        rows = self._layout
        local, column = unravel(e, output, (rows.per_block, self._width))
        row = e("addi", e("muli", rows.kernel.block, rows.per_block), local)
        point = [local, *unravel(e, row, rows.shape), *unravel(e, column, self._sweep.kept)]
        exists = [e.compare("ult", output, self._outputs)] if self._outputs % self._teams else []
        exists += [e.compare("ult", row, rows.count)] if rows.count % rows.per_block else []
        return point, exists

    def _walk(self, e: Builder, point: Point) -> Carry:
        """This thread's share of the reduced axes. Gives its partial results."""
        lane, lanes, _ = self._team

        def visit(e: Builder, done: SSAValue, partial: Carry) -> Carry:
            at = [*point, *unravel(e, e("addi", done, lane), self._sweep.reduced)]
            values = evaluate(e, self._stage, at)
            for n in (n for n in self._sweep.outputs if n not in self._reductions):
                store(e, values[n], self._stage.outputs[n], at)
            pairs = zip(self._reductions.items(), partial, strict=True)
            return [e(name, old, values[n]) for (n, name), old in pairs]

        stop = e("subi", self._length, lane) if self._length % lanes else self._length
        return self._layout.kernel.loop(e, stop, lanes, visit, self._starts)

    def _store(self, e: Builder, point: Point, totals: Carry) -> Carry:
        at = [*point, *[self._team.lane] * len(self._sweep.reduced)]
        for n, total in zip(self._reductions, totals, strict=True):
            store(e, total, self._stage.outputs[n], at)
        return []


def emit_rows(kernel: Kernel, works: Sequence[Work], outer: int) -> Grid:
    rows = _Rows(kernel, [Stage.of(work) for work in works], outer)
    rows.emit()
    return rows.grid
