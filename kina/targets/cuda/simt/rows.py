"""The kernel for nests: a block takes a few rows, and runs each stage on them in turn.

Elementwise work is the case of one stage whose rows are single elements. Neighbouring threads take
neighbouring elements, and the order of a reduction depends on the shapes alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import NestOp, View
from kina.targets.cpu.tile_loops import identity_of
from kina.targets.cuda.simt.block_reduce import Team, Trees
from kina.targets.cuda.simt.temporaries import SHARED_BYTES, row_bytes
from kina.targets.cuda.simt.threads import (
    THREADS,
    WARP,
    Carry,
    Grid,
    Kernel,
    Point,
    Work,
    barrier,
    ceil_div,
    evaluate,
    guarded,
    load,
    next_power_of_two,
    previous_power_of_two,
    store,
    unravel,
)

_ELEMENTS_OF_A_BLOCK = 4 * THREADS
_FULL_DEVICE = 1 << 18
"""About as many threads as a large GPU holds at once."""


class _Sweep(NamedTuple):
    """One walk over a stage, which makes the writes that reduce the same axes.

    Its views have an axis for the row within the block, then those of the rows, then the `kept`
    axes, and last the `reduced` ones.
    """

    work: Work
    writes: list[int]
    kept: tuple[int, ...]
    reduced: tuple[int, ...]

    @property
    def reduces_neighbours(self) -> bool:
        """Whether most of its reads are closest together along a reduced axis."""
        first, votes = len(self.work.views[-1].shape) - len(self.reduced), 0
        for position, view in enumerate(self.work.views[: self.work.op.read_count]):
            in_memory = not self.work.is_table(position) and plan.element_of(view.buffer) != INDEX
            if in_memory and any(view.strides[first:]):
                votes += 1 if min(filter(None, view.strides)) in view.strides[first:] else -1
        return votes >= 0


def _sweeps(work: Work, outer: int) -> list[_Sweep]:
    """Plain stores go with the last, since they may overwrite what the stage reads."""
    nest, inner = cast(NestOp, work.op), range(outer, len(work.views[-1].shape))
    groups: dict[tuple[int, ...], list[int]] = {}
    for n, view in enumerate(work.views[nest.read_count :]):
        groups.setdefault(tuple(axis for axis in inner if not view.strides[axis]), []).append(n)
    if len(groups) > 1 and () in groups:
        stores = groups.pop(())
        groups[list(groups)[-1]] += stores

    def sweep(reduced: tuple[int, ...], writes: list[int]) -> _Sweep:
        order = [*range(outer), *(axis for axis in inner if axis not in reduced), *reduced]
        split = len(order) - len(reduced)
        ordered = work.rearranged(lambda vs: plan.coalesced([v.permuted(order) for v in vs], split))
        lengths = ordered.views[-1].shape[split:]
        merged = ordered.rearranged(lambda views: plan.coalesced(views, outer, split))
        shape = merged.views[-1].shape
        return _Sweep(merged, writes, shape[outer : len(shape) - len(lengths)], lengths)

    return [sweep(*group) for group in groups.items()]


def _parallel_first(work: Work) -> tuple[Work, int]:
    """A lone stage may take any of its parallel axes for rows."""
    writes = work.views[work.op.read_count :]
    axes = sorted(range(len(writes[0].shape)), key=lambda axis: -writes[0].strides[axis])
    parallel = [axis for axis in axes if all(view.strides[axis] for view in writes)]
    order = [*parallel, *sorted(set(axes) - set(parallel))]
    return work.rearranged(lambda views: [view.permuted(order) for view in views]), len(parallel)


def _with_merged_rows(works: Sequence[Work], outer: int) -> tuple[list[Work], tuple[int, ...]]:
    """Gives as few axes of rows as will do, and before them one for the row within a block.

    Only temporaries move along that one, and they move along no other axis of rows.
    """
    count = math.prod(works[0].views[-1].shape[:outer])

    def localised(view: View) -> View:
        if not isinstance(view.buffer.owner, plan.AllocOp):
            return view._replace(shape=(count, *view.shape), strides=(0, *view.strides))
        strides = (plan.size_of(view.buffer) // count, *[0] * outer, *view.strides[outer:])
        return view._replace(shape=(count, *view.shape), strides=strides)

    walked = [v for work in works for n, v in enumerate(work.views) if not work.is_table(n)]
    merged = plan.coalesced([localised(view) for view in walked], 1, 1 + outer)
    rank = len(merged[0].shape) - 1 - len(walked[0].shape[outer:])
    fresh = iter(merged)
    return (
        [work.rearranged(lambda views: [next(fresh) for _ in views]) for work in works],
        merged[0].shape[1 : 1 + rank],
    )


class _Rows:
    def __init__(self, kernel: Kernel, works: Sequence[Work], outer: int):
        if len(works) == 1:
            work, outer = _parallel_first(works[0])
            works = [work]
        works, self._shape = _with_merged_rows(works, outer)
        self._kernel, self._count = kernel, math.prod(self._shape)
        self._sweeps = [s for work in works for s in _sweeps(work, 1 + len(self._shape))]

        buffers = dict.fromkeys(view.buffer for work in works for view in work.views)
        temporaries = [buffer for buffer in buffers if isinstance(buffer.owner, plan.AllocOp)]
        row = max(math.prod(sweep.kept + sweep.reduced) for sweep in self._sweeps)
        room = SHARED_BYTES // max(sum(row_bytes(each, self._count) for each in temporaries), 1)
        self._rows = min(previous_power_of_two(min(self._best_rows(row), room)), self._count)
        threads = min(max(next_power_of_two(self._rows * row), WARP), THREADS)
        self.grid = Grid(ceil_div(self._count, self._rows), threads)
        self._trees = Trees(kernel, threads)
        self._shared = {
            each: kernel.shared(
                plan.element_of(each), plan.size_of(each) // self._count * self._rows
            )
            for each in temporaries
        }

    def _best_rows(self, row: int) -> int:
        if row == 1:
            return _ELEMENTS_OF_A_BLOCK if self._count >= 4 * _FULL_DEVICE else THREADS
        if len(self._sweeps) == 1 and not self._sweeps[0].reduces_neighbours:
            return max(WARP, THREADS // row)  # a warp across the columns
        return _ELEMENTS_OF_A_BLOCK // row

    def emit(self) -> None:
        for number, sweep in enumerate(self._sweeps):
            if number:
                barrier(self._kernel.e)
            views = [
                v._replace(buffer=self._shared.get(v.buffer, v.buffer)) for v in sweep.work.views
            ]
            self._emit(sweep._replace(work=Work(sweep.work.op, views)))

    def _emit(self, sweep: _Sweep) -> None:
        """A team of `lanes` threads makes each output, and `teams` of them work at once."""
        kernel, work, threads = self._kernel, sweep.work, self.grid.threads
        width, length = math.prod(sweep.kept), math.prod(sweep.reduced)
        outputs, together = self._rows * width, sweep.reduces_neighbours
        lanes = min(
            max(threads // next_power_of_two(outputs), WARP if together else 1),
            next_power_of_two(length),
        )
        teams = threads // lanes
        if together:
            team, lane = unravel(kernel.e, kernel.thread, (teams, lanes))
        else:
            lane, team = unravel(kernel.e, kernel.thread, (lanes, teams))

        nest = cast(NestOp, work.op)
        combiners, targets = nest.combiner_names, work.views[nest.read_count :]
        reducing = [n for n in sweep.writes if combiners[n] != plan.STORE]
        names, types = [combiners[n] for n in reducing], [nest.yielded[n].type for n in reducing]
        starts = [
            kernel.e.constant(identity_of(c, t), t) for c, t in zip(names, types, strict=True)
        ]

        def visit(e: Builder, at: Point, partial: Carry) -> Carry:
            reads = enumerate(work.views[: nest.read_count])
            values = evaluate(
                e, work, [None if work.is_table(n) else load(e, v, at) for n, v in reads]
            )
            for n in (n for n in sweep.writes if n not in reducing):
                store(e, values[n], targets[n], at)
            return [
                e(combiners[n], old, values[n]) for n, old in zip(reducing, partial, strict=True)
            ]

        def iteration(e: Builder, first: SSAValue, _: Carry) -> Carry:
            output = e("addi", first, team)
            local, column = unravel(e, output, (self._rows, width))
            row = e("addi", e("muli", kernel.block, self._rows), local)
            point = [local, *unravel(e, row, self._shape), *unravel(e, column, sweep.kept)]
            exists = [e.compare("ult", output, outputs)] if outputs % teams else []
            exists += [e.compare("ult", row, self._count)] if self._count % self._rows else []

            def step(e: Builder, done: SSAValue, partial: Carry) -> Carry:
                return visit(
                    e, [*point, *unravel(e, e("addi", done, lane), sweep.reduced)], partial
                )

            def finish(e: Builder) -> Carry:
                for n, total in zip(reducing, totals, strict=True):
                    store(e, total, targets[n], [*point, *[lane] * len(sweep.reduced)])
                return []

            stop = e("subi", length, lane) if length % lanes else length
            totals = guarded(e, exists, lambda e: kernel.loop(e, stop, lanes, step, starts), starts)
            if lanes > 1:
                lanes_of_team = Team(lane, lanes, 1 if together else teams)
                totals = self._trees.combine(e, lanes_of_team, names, totals)
                if outputs > teams:
                    barrier(e)  # before the next iteration writes the scratch
                exists.append(e.compare("eq", lane, 0))
            return guarded(e, exists, finish) if reducing else []

        kernel.loop(kernel.e, outputs, teams, iteration)


def emit_rows(kernel: Kernel, works: Sequence[Work], outer: int) -> Grid:
    rows = _Rows(kernel, works, outer)
    rows.emit()
    return rows.grid
