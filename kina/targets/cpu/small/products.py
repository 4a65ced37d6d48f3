"""The kernel of a small or thin product, which reads its operands where they are.

Vectors run along the rows of the result. Several rows are summed at once, in
registers, and the epilogue runs on them there. The kernel's one loop runs over the batch if a
matrix has few rows, and otherwise over the rows.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import f64
from xdsl.ir import SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define, vector_of
from kina.dialects.plan import ContractOp, View
from kina.dialects.plan.scalars import body_key
from kina.sizes import ceil_div
from kina.symbolic import Size, fixed, is_fixed, maximum
from kina.targets.cpu.description import Processor
from kina.targets.cpu.small.elements import Cursor, as_row, chunks_of, evaluate_rows, lanes_for
from kina.targets.cpu.small.product_shapes import FEW_ROWS
from kina.targets.cpu.tiling import tasks_for

_MOST_LINES = 8
"""Rows in flight. More would evict each other from the cache, if their stride is a power of two."""
_MOST_UNROLLED_STEPS = 32
"""Of k, for all the rows in flight together."""
_WORK_OF_A_TILE = 1 << 13


class _Strides(NamedTuple):
    """Of one view, for each of the kernel's loops."""

    outer: int
    row: int
    column: int
    depth: int


class SmallProduct:
    def __init__(self, op: ContractOp, processor: Processor):
        self._op = op
        views, (_, m, n, k) = op.over_all_loops(), op.loops.sizes
        self._columns, self._depth = fixed(n), fixed(k)
        self._has_few_rows = isinstance(m, int) and m <= FEW_ROWS
        self._rows = fixed(m) if self._has_few_rows else 1
        self.arguments = [self._over_grid(view) for view in views]
        """Each view of the op, over the grid. The kernel loops over the last axis."""
        self._strides = [
            _Strides(*map(fixed, (start.strides[-1], *view.strides[-3:])))
            for start, view in zip(self.arguments, views, strict=True)
        ]
        itemsize = 8 if op.accumulator == f64 else 4
        self._lanes, registers = processor.vector_bytes // itemsize, processor.vector_registers
        self._widest = self._lanes * registers // 8
        vectors = ceil_div(min(self._columns, self._widest), self._lanes)
        self._lines = min(registers * 3 // 4 // vectors, _MOST_LINES)

    def _over_grid(self, view: View) -> View:
        if not self._has_few_rows:
            return view.with_axes(view.axes[:-2])
        batch = view.axes[:-3]
        can_loop = batch and is_fixed([each.strides[-3] for each in self._op.views])
        return view.with_axes(batch if can_loop else [*batch, (1, 0)])

    @property
    def _work_of_a_step(self) -> int:
        return self._rows * (self._depth + 2) * max(self._columns, 8) // 4

    @property
    def tile(self) -> int:
        return ceil_div(_WORK_OF_A_TILE, self._work_of_a_step * self._lines) * self._lines

    @property
    def tasks(self) -> Size:
        return maximum(tasks_for(self.arguments[0].size * self._work_of_a_step), 1)

    @property
    def key(self) -> Hashable:
        """Equal for products that one kernel serves."""
        bodies = (body_key(region.block) for region in self._op.regions)
        sizes = self._has_few_rows, self._rows, self._columns, self._depth
        elements = (plan.element_of(view.buffer) for view in self.arguments)
        return (*bodies, *sizes, *elements, *self._strides, self._op.segments)

    def define(self, name: str) -> func.FuncOp:
        """It takes the address of each argument, and how much of the grid's last axis to cover."""
        elements = [plan.element_of(view.buffer) for view in self.arguments]

        def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            *addresses, count, _ = arguments
            self._emit(e, list(map(Cursor, addresses, elements)), count)
            return []

        types = [INDEX if element == INDEX else POINTER for element in elements]
        return define(name, [*types, INDEX, INDEX], body)

    def _emit(self, e: Builder, starts: Sequence[Cursor], count: SSAValue) -> None:
        def steps(first: SSAValue, stop: SSAValue, step: int, blocks: Sequence[range]) -> None:
            def body(e: Builder, index: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
                cursors = self._moved(e, starts, e("addi", first, index), "outer")
                for rows in blocks:
                    self._rows_of_result(e, cursors, rows)
                return []

            e.loop(e("subi", stop, first), body, step=step)

        zero = e.constant(0)
        if self._has_few_rows:
            rows = range(self._rows)
            size = ceil_div(len(rows), ceil_div(len(rows), self._lines))
            return steps(zero, count, 1, [rows[first : first + size] for first in rows[::size]])
        whole = e("subi", count, e("remui", count, self._lines))
        steps(zero, whole, self._lines, [range(self._lines)])
        steps(whole, count, 1, [range(1)])

    def _moved(
        self, e: Builder, cursors: Sequence[Cursor], index: SSAValue | int, loop: str
    ) -> list[Cursor]:
        def move(cursor: Cursor, stride: int) -> Cursor:
            if isinstance(index, int):
                return cursor.moved(e, index * stride)
            return cursor.moved(e, e("muli", index, stride)) if stride else cursor

        pairs = zip(cursors, self._strides, strict=True)
        return [move(cursor, getattr(strides, loop)) for cursor, strides in pairs]

    def _rows_of_result(self, e: Builder, cursors: Sequence[Cursor], rows: range) -> None:
        width = self._widest
        whole = self._columns // width * width if self._columns > width else 0

        def body(e: Builder, first: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
            self._block(e, self._moved(e, cursors, first, "column"), rows, [range(width)])
            return []

        if whole:
            e.loop(whole, body, step=width)
        if whole < self._columns:
            self._block(e, cursors, rows, chunks_of(range(whole, self._columns), self._lanes))

    def _block(
        self, e: Builder, cursors: Sequence[Cursor], rows: range, chunks: Sequence[range]
    ) -> None:
        """Sums each of those chunks of columns, in each of those rows, in a vector."""
        op, parts = self._op, [(row, chunk) for row in rows for chunk in chunks]
        numbers = iter(range(len(cursors)))
        lhs, rhs, inputs, outputs = ([next(numbers) for _ in group] for group in op.groups)

        def place(e: Builder, at: Sequence[Cursor], view: int, row: int, chunk: range) -> Cursor:
            by = self._strides[view]
            return at[view].moved(e, row * by.row + chunk.start * by.column)

        def read(e: Builder, at: Sequence[Cursor], views: list[int], row: int, chunk: range):
            return [
                place(e, at, view, row, chunk).load_row(e, len(chunk), self._strides[view].column)
                for view in views
            ]

        def step(e: Builder, k: SSAValue | int, sums: Sequence[SSAValue]) -> list[SSAValue]:
            at = self._moved(e, cursors, k, "depth")
            lefts = {
                r: evaluate_rows(e, op.lhs_body.block, read(e, at, lhs, r, rows)) for r in rows
            }
            rights = {
                c: evaluate_rows(e, op.rhs_body.block, read(e, at, rhs, 0, c)) for c in chunks
            }
            return [
                e("vector.fma", *(as_row(e, x, len(c)) for x in (*lefts[r], *rights[c])), old)
                for (r, c), old in zip(parts, sums, strict=True)
            ]

        sums = [e.constant(0, vector_of(op.accumulator, lanes_for(len(c)))) for _, c in parts]
        if self._depth * len(parts) <= _MOST_UNROLLED_STEPS:
            for k in range(self._depth):
                sums = step(e, k, sums)
        else:
            sums = e.loop(self._depth, step, sums)
        for (row, chunk), total in zip(parts, sums, strict=True):
            arguments = [total, *read(e, cursors, inputs, row, chunk)]
            results = evaluate_rows(e, op.epilogue.block, arguments)
            for view, result in zip(outputs, results, strict=True):
                length, stride = len(chunk), self._strides[view].column
                target = place(e, cursors, view, row, chunk)
                target.store_row(e, as_row(e, result, length), length, stride)
