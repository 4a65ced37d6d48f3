"""The tile kernel for nests: a block takes some rows of the matrix that `matrix_view` finds.

A row that fits in registers is read once. A longer one is swept once for each level of totals and
once more for the stores, and what lies between the totals is computed again each time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.plan import View
from kina.dialects.plan.scalars import arithmetic, identity_of
from kina.sizes import ceil_div, clamp, next_power_of_two, previous_power_of_two
from kina.symbolic import fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.operands import copied_input, is_temporary, may_be_one
from kina.targets.cuda.tile.approximations import STRICT, AllowedError, only_rounded
from kina.targets.cuda.tile.builder import (
    Carry,
    TileBuilder,
    common_shape,
    depends_on,
    element_of,
    shape_of,
    tile_type,
)
from kina.targets.cuda.tile.matrix_view import Kind, Matrix, Output, Stage, as_matrix
from kina.targets.cuda.tile.memory import Memory, Positions, merged_axes, positions
from kina.targets.cuda.tile.scalars import evaluate
from kina.transforms.plan.estimates import bytes_of

_LONGEST_ROW_IN_REGISTERS = 8192
_SWEPT_AT_ONCE = 4096
_LARGEST_TILE = 16384
_STAGES, _LARGEST_STAGE, _SMALLEST_STAGED_TILE = 3, 32 << 10, 1024
"""A pipelined loop keeps two tiles of its inputs in shared memory. The largest is in bytes."""
_MOST_VIEWS = 500
"""The PTX that Triton writes allows 512 parameters."""
_CHEAP_FUNCTIONS = {f"math.{name}" for name in ("exp", "sqrt", "absf", "fma", "copysign")}


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def _closest(view: View, first: int, last: int) -> float:
    return min((stride for _, stride in merged_axes(view, first, last) if stride), default=math.inf)


def _bytes_along_rows(matrix: Matrix) -> tuple[int, int]:
    """Those of the views whose neighbours are in the next row, and those of the other views."""
    rank, totals = len(matrix.rows), [0, 0]
    for view in (view for stage in matrix.stages for view in (*stage.inputs, *stage.outputs)):
        down, across = _closest(view, 0, rank), _closest(view, rank, len(view.shape))
        if max(down, across) < math.inf and not is_temporary(view):
            totals[down > across] += fixed(bytes_of(view))
    return totals[0], totals[1]


def _elements_of_a_thread(matrix: Matrix) -> int:
    """Fewer where each takes many registers."""
    ops = [op for stage in matrix.stages for op in arithmetic(stage.nest.body.block)]
    is_hard = any(op.dialect_name() == "math" and op.name not in _CHEAP_FUNCTIONS for op in ops)
    views = sum(len(stage.nest.views) for stage in matrix.stages if stage.is_wide)
    if is_hard or len(ops) > 200 or views > 32:
        return 4
    # A thread stores at most 16 bytes at once, and reading more elements would cost a shuffle.
    (first, *others) = matrix.stages
    if not others and not first.nest.reduces and len(first.inputs) > 1:
        widest = max(plan.itemsize(view.buffer) for view in first.outputs)
        if any(plan.itemsize(v.buffer) < widest for v in first.inputs if v.footprint == v.size):
            return 16 // widest
    return 16 if matrix.outputs(Kind.ROW_TOTALS) and views <= 16 else 8


def _choose_tile(matrix: Matrix, gpu: Gpu) -> _Tile:
    height, width = math.prod(matrix.rows), next_power_of_two(matrix.width)
    each, (down, across) = _elements_of_a_thread(matrix), _bytes_along_rows(matrix)
    # As many rows as still give each multiprocessor a block.
    spread = previous_power_of_two(height // gpu.multiprocessors)
    tallest, usual = next_power_of_two(height), 128 * each
    if matrix.group:
        rows = clamp(usual * 2 // width, 1, matrix.group & -matrix.group)
        return _Tile(rows, width, clamp(rows * width // 512, 4, 16))
    if not _is_tiled_by_rows(matrix):
        columns = min(width, 64 if down and height > 1 else usual)
        return _Tile(clamp(usual * (2 if down else 1) // columns, 1, tallest), columns, 4)
    if matrix.repeats_a_row and width <= _LARGEST_TILE // 4:
        rows = min(clamp(spread, 8, tallest), _LARGEST_TILE // width)
        return _Tile(rows, width, clamp(rows * width // 1024, 4, 8))
    if down > across:  # a reduction down the columns of memory, as in a matrix-vector product
        rows = clamp(spread, 8, min(tallest, 128))
        elements = 512 * each if rows < 128 else 256 * each
        columns = clamp(elements // rows, 1, width)
        return _Tile(rows, columns, clamp(rows * columns // (64 * each), 4, 8))
    if width > _LONGEST_ROW_IN_REGISTERS * each // 16:
        more = 4 if height < gpu.multiprocessors else 1
        return _Tile(1, _SWEPT_AT_ONCE * more * each // 16, 8 * more)
    rows = clamp(usual // width, 1, min(max(spread, 128 // width), tallest))
    return _Tile(rows, width, clamp(rows * width // (32 * each), 4, 16))


def _is_tiled_by_rows(matrix: Matrix) -> bool:
    """Whether a block must have whole rows."""
    return len(matrix.stages) > 1 or matrix.stages[0].nest.reduces


def _must_be_stored(output: Output, outputs: Sequence[Output]) -> bool:
    """Not if it is only a copy of an input to which the arena has given the same memory."""
    view = output.view
    is_alone = sum(each.view.buffer is view.buffer for each in outputs) == 1
    while is_alone and (number := copied_input(output.stage.nest, output.number)) is not None:
        if (source := output.stage.sources[number]) is None:
            return not is_temporary(view) and output.stage.inputs[number] != view
        if not is_temporary((output := source).view):
            break
    return not is_temporary(view)


def _allowed_errors(matrix: Matrix, wanted: Sequence[Output]) -> dict[Stage, AllowedError]:
    """For a sweep that makes only the `wanted` outputs."""
    allowed_errors: dict[Stage, AllowedError] = {}
    needed, exact = set(wanted), set(wanted)
    for stage in reversed(matrix.stages):
        outputs = [Output(stage, number) for number in range(len(stage.outputs))]
        rounded = [o.number for o in outputs if o not in exact]
        allowed_errors[stage] = AllowedError(
            rounded, [o.number for o in outputs if o.combiner == "addf"]
        )
        if needed.isdisjoint(outputs):
            continue
        body = stage.nest.body.block
        loose = only_rounded(body, rounded)
        for source, argument in zip(stage.sources, body.args, strict=False):
            if source and source.kind is Kind.ELEMENTS:
                needed.add(source)
                if argument not in loose:
                    exact.add(source)
    return allowed_errors


class _Values:
    """The values of the stages at some rows and columns, each made when it is first asked for."""

    def __init__(
        self,
        b: TileBuilder,
        memory: Memory,
        rows: Positions,
        columns: Positions,
        known: dict[Output, SSAValue],
        allowed_errors: Mapping[Stage, AllowedError],
    ):
        self.b, self.rows, self.columns = b, rows, columns
        self._memory, self._known, self._allowed_errors = memory, dict(known), allowed_errors
        self.totals: dict[Output, SSAValue] = {}
        self._loaded: dict[View, SSAValue] = {}

    def at(self, stage: Stage) -> list[Positions]:
        columns = self.columns._replace(rank=len(stage.columns))
        return [self.rows, columns] if stage.is_wide else [self.rows]

    def _read(self, stage: Stage, view: View, source: Output | None) -> SSAValue:
        if source:
            return self.totals[source] if source.kind is Kind.ROW_TOTALS else self.of(source)
        rows = self.rows if self._moves_down(view) else None
        load = partial(self._memory.load, self.b, view, self.at(stage))
        value = self._loaded[view] = self.b.once((view, stage.is_wide, rows, self.columns), load)
        return value

    def _moves_down(self, view: View) -> bool:
        return any(view.strides[: self.rows.rank])

    def load_ahead(self, stages: Sequence[Stage], of_all_rows: bool = False) -> None:
        """Starts loads that would otherwise wait behind a reduction's barrier, or be in a loop."""
        for stage in stages:
            for view, source in zip(stage.inputs, stage.sources, strict=True):
                if not source and not (of_all_rows and self._moves_down(view)):
                    self._read(stage, view, None)

    def _gather(self, stage: Stage, argument: int, indices: Sequence[SSAValue]) -> SSAValue:
        table = stage.nest.tables[argument - len(stage.inputs)]
        shape = common_shape(indices) or (1, 1)
        axes = zip((self.rows, self.columns), shape, strict=True)
        mask = self.b.both(*(each.mask for each, size in axes if size > 1))
        return self._memory.gather(self.b, table, indices, mask)

    def of(self, output: Output) -> SSAValue:
        """What its nest yields for it."""
        if output not in self._known:
            stage = output.stage
            pairs = zip(stage.inputs, stage.sources, strict=True)
            arguments = [self._read(stage, view, source) for view, source in pairs]
            body, gather = stage.nest.body.block, partial(self._gather, stage)
            values = evaluate(
                self.b,
                body,
                arguments,
                gather,
                allowed_error=self._allowed_errors.get(stage, STRICT),
            )
            self._known.update((Output(stage, n), value) for n, value in enumerate(values))
        return self._known[output]

    def term(self, output: Output, mask: SSAValue | None, width: int) -> SSAValue:
        """What goes into a total: its value, or nothing where `mask` fails."""
        value = self.of(output)
        nothing = identity_of(output.combiner, element_of(value))
        height, _ = shape_of(value) or (1, 1)
        return self.b.broadcast(self.b.select(mask, value, nothing), (height, width))

    def _is_ordered(self, output: Output, value: SSAValue) -> bool:
        """Whether it needs all that it may overwrite, of which each element is loaded only once."""
        loads = (x for view, x in self._loaded.items() if may_be_one(view, output.view))
        return all(
            math.prod(shape_of(x)) >= _SMALLEST_STAGED_TILE and depends_on(value, x) for x in loads
        )

    def store(
        self, outputs: Sequence[Output], values: Sequence[SSAValue], is_pipelined: bool = False
    ) -> None:
        # An output may overwrite an input, which another thread may also have to read.
        if outputs and not (is_pipelined and all(map(self._is_ordered, outputs, values))):
            self.b.barrier()
        for output, value in zip(outputs, values, strict=True):
            at = self.at(output.stage)[: 2 if output.kind is Kind.ELEMENTS else 1]
            self._memory.store(self.b, output.view, at, value)


class Rows:
    stages = 1

    def __init__(self, matrix: Matrix, gpu: Gpu):
        tile = _choose_tile(matrix, gpu)
        self._matrix, self._tile, self.warps = matrix, tile, tile.warps
        self._column_blocks = (
            1 if _is_tiled_by_rows(matrix) else ceil_div(matrix.width, tile.columns)
        )
        self._is_swept = _is_tiled_by_rows(matrix) and matrix.width > tile.columns
        self.blocks = ceil_div(math.prod(matrix.rows), matrix.group or tile.rows)
        self.blocks *= self._column_blocks
        self._row_totals = matrix.outputs(Kind.ROW_TOTALS)
        outputs = matrix.outputs(Kind.ELEMENTS) + self._row_totals
        self._stored = [output for output in outputs if _must_be_stored(output, outputs)]
        self.is_one_wave = not self._is_swept and self.blocks <= 2 * gpu.multiprocessors
        """Whether all blocks run at once, each on one tile, so that its time is all latency."""

    @staticmethod
    def of(nests: Sequence[plan.NestOp], outer: int, gpu: Gpu) -> "Rows | None":
        if sum(len(nest.views) for nest in nests) > _MOST_VIEWS:
            return None
        if (matrix := as_matrix(nests, outer)) is None:
            return None
        is_too_wide = matrix.group and matrix.width > _LONGEST_ROW_IN_REGISTERS // 2
        return None if is_too_wide else Rows(matrix, gpu)

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        self._memory, tile = memory, self._tile
        if self._matrix.group:
            return self._emit_group(b, block)
        first_row = b("muli", b("divsi", block, self._column_blocks), tile.rows)
        column = b("remsi", block, self._column_blocks) if self._column_blocks > 1 else None
        values = self._values(b, first_row, b("muli", column, tile.columns) if column else 0)
        if self._is_swept:
            self._sweep_rows(values)
        else:
            self._whole_rows(values)

    def _values(self, b: TileBuilder, first_row: SSAValue, first_column: SSAValue | int) -> _Values:
        rows = positions(b, self._matrix.rows, first_row, self._tile.rows, 0)
        columns = positions(b, [self._matrix.width], first_column, self._tile.columns, 1)
        return _Values(b, self._memory, rows, columns, {}, {})

    def _term(self, values: _Values, total: Output) -> SSAValue:
        if not total.stage.is_wide:
            return values.term(total, None, 1)
        return values.term(total, values.columns.mask, self._tile.columns)

    def _finished(self, values: _Values, outputs: Sequence[Output]) -> list[SSAValue]:
        return [values.totals.get(output) or values.of(output) for output in outputs]

    def _whole_rows(self, values: _Values) -> None:
        if self.is_one_wave:
            values.load_ahead(self._matrix.stages)
        for total in self._row_totals:
            values.totals[total] = values.b.reduce(total.combiner, self._term(values, total), 1)
        values.store(self._stored, self._finished(values, self._stored))

    def _starts(self, b: TileBuilder, totals: Sequence[Output]) -> list[SSAValue]:
        elements = (plan.element_of(total.view.buffer) for total in totals)
        columns = (self._tile.columns if total.stage.is_wide else 1 for total in totals)
        return [
            b.constant(identity_of(total.combiner, type), tile_type(type, (self._tile.rows, width)))
            for total, type, width in zip(totals, elements, columns, strict=True)
        ]

    def _sweep_rows(self, outer: _Values) -> None:
        wide = [o for o in self._stored if o.kind is Kind.ELEMENTS and o.stage.is_wide]
        narrow = [output for output in self._stored if output not in wide]
        known: dict[Output, SSAValue] = {}
        # Each sweep starts where the one before ended, which is the likeliest to be in a cache.
        directions = itertools.cycle((False, True))
        last_column = (self._matrix.width - 1) // self._tile.columns * self._tile.columns

        def sweep(totals: Sequence[Output], stores: Sequence[Output]) -> Carry:
            allowed_errors, goes_back = (
                _allowed_errors(self._matrix, [*totals, *stores]),
                next(directions),
            )

            def step(b: TileBuilder, done: SSAValue, so_far: Carry) -> Carry:
                first = b("subi", last_column, done) if goes_back else done
                columns = positions(b, [self._matrix.width], first, self._tile.columns, 1)
                values = _Values(b, self._memory, outer.rows, columns, known, allowed_errors)
                values.totals = outer.totals
                pairs = zip(totals, so_far, strict=True)
                sums = [b(total.combiner, old, self._term(values, total)) for total, old in pairs]
                values.store(stores, self._finished(values, stores))
                return sums

            starts = self._starts(outer.b, totals)
            return outer.b.repeat(0, self._matrix.width, self._tile.columns, step, starts)

        last = max(stage.level for stage in self._matrix.stages if stage.is_wide)
        for level in range(max(stage.level for stage in self._matrix.stages) + 1):
            stages = [stage for stage in self._matrix.stages if stage.level == level]
            for output in (o for o in self._matrix.outputs(Kind.ELEMENTS) if o.stage in stages):
                if not output.stage.is_wide:
                    known[output] = outer.of(output)
            totals = [total for total in self._row_totals if total.stage in stages]
            swept = [total for total in totals if total.stage.is_wide]
            stores = wide if level == last else []
            partials = dict(
                zip(swept, sweep(swept, stores) if swept or stores else (), strict=True)
            )
            for total in totals:
                terms = partials.get(total) or self._term(outer, total)
                outer.totals[total] = outer.b.reduce(total.combiner, terms, 1)
        outer.store(narrow, self._finished(outer, narrow))

    def _stages_of_a_group(self) -> int:
        """Such a kernel has few blocks, which only keep memory busy if they load ahead."""
        matrix, tile, rank = self._matrix, self._tile, len(self._matrix.rows)
        if any(stage.nest.tables for stage in matrix.stages):
            return 1
        reads = {
            view
            for stage in matrix.stages
            for view, source in zip(stage.inputs, stage.sources, strict=True)
            if not source and any(view.strides[:rank]) and any(view.strides[rank:])
        }
        size = tile.rows * tile.columns * sum(plan.itemsize(view.buffer) for view in reads)
        return _STAGES if size <= _LARGEST_STAGE and matrix.group > _STAGES * tile.rows else 1

    def _emit_group(self, b: TileBuilder, block: SSAValue) -> None:
        """The block takes a group's rows a tile at a time, and keeps the columns' totals."""
        totals, group = self._matrix.outputs(Kind.COLUMN_TOTALS), self._matrix.group
        first, stages = b("muli", block, group), self._stages_of_a_group()
        ahead = self._values(b, first, 0)
        ahead.load_ahead(self._matrix.stages, of_all_rows=group > self._tile.rows)

        def step(b: TileBuilder, row: SSAValue, so_far: Carry) -> Carry:
            values = self._values(b, b("addi", first, row), 0)
            for total in self._row_totals:
                values.totals[total] = b.reduce(total.combiner, self._term(values, total), 1)
            pairs = zip(totals, so_far, strict=True)
            sums = [b(total.combiner, old, values.of(total)) for total, old in pairs]
            values.store(self._stored, self._finished(values, self._stored), stages > 1)
            return sums

        partials = b.repeat(0, group, self._tile.rows, step, self._starts(b, totals), stages=stages)
        row = Positions(len(self._matrix.rows), first)
        columns = positions(b, [self._matrix.width], 0, self._tile.columns, 1)
        for total, sums in zip(totals, partials, strict=True):
            at = [row, columns._replace(rank=len(total.stage.columns))][: 1 + total.stage.is_wide]
            self._memory.store(b, total.view, at, b.reduce(total.combiner, sums, 0))
