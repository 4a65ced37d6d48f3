"""The kernel for a contraction.

A block makes one tile of the result, and each thread keeps a few rows and columns of that tile in
registers. Panels of the operands pass through shared memory, and the next panel is fetched while
this one is multiplied. Sizes and strides are constants, so a transposed operand costs nothing.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, cast

from xdsl.dialects.builtin import IntegerType, f64
from xdsl.ir import Block, SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.dialects.plan.scalars import evaluate, yielded
from kina.sizes import ceil_div, next_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.simt.threads import (
    THREADS,
    Carry,
    Grid,
    Kernel,
    Point,
    Work,
    barrier,
    guarded,
    load,
    store,
    unravel,
)
from kina.transforms.to_linalg.scalars import add

_THREADS_ACROSS = math.isqrt(THREADS)
"""The threads of a block stand in a square."""
_VECTOR = 4
"""Neighbouring rows or columns of one thread, which it reads from shared memory as a vector."""
_ENOUGH_BLOCKS = 96
"""With fewer, a large GPU would have idle multiprocessors, so smaller tiles are better."""
_LONGEST_SUM = 4096
"""Terms that one accumulator may add up, one after another."""


class _Tile(NamedTuple):
    rows: int
    """Of one thread, as are the columns."""
    columns: int
    depth: int
    """The terms of each sum that one panel holds."""


def _choose_tile(op: plan.ContractOp) -> _Tile:
    batch, m, n, terms = all_fixed(op.loops.sizes)
    # Doubles, and the second accumulators of a long sum, each take twice the registers.
    largest = 4 if op.accumulator == f64 or terms > _LONGEST_SUM else 8

    def tile(most: int) -> _Tile:
        rows, columns = (
            min(most, next_power_of_two(ceil_div(size, _THREADS_ACROSS))) for size in (m, n)
        )
        depth = min(64 // max(rows, columns, 2), next_power_of_two(terms))
        return _Tile(rows, columns, max(depth, _THREADS_ACROSS // min(rows, columns)))

    def blocks(tile: _Tile) -> int:
        return (
            batch
            * ceil_div(m, _THREADS_ACROSS * tile.rows)
            * ceil_div(n, _THREADS_ACROSS * tile.columns)
        )

    return next((t for t in (tile(largest), tile(4)) if blocks(t) >= _ENOUGH_BLOCKS), tile(2))


class _Operand(NamedTuple):
    """One operand of the product. Its views have the axes of the batch, of lines and of terms.

    A line is a row of the left operand, or a column of the right.
    """

    views: list[View]
    body: Block
    lines: tuple[int, ...]
    terms: tuple[int, ...]

    def element(self, e: Builder, batch: Point, line: SSAValue, term: SSAValue) -> SSAValue:
        at = [*batch, *unravel(e, line, self.lines), *unravel(e, term, self.terms)]
        return evaluate(self.body, [load(e, view, at) for view in self.views], e.add)[0]


class _OperandLoader:
    """How a block brings the panels of one operand to its threads."""

    def __init__(
        self,
        kernel: Kernel,
        operand: _Operand,
        batch: Point,
        tile: SSAValue,
        lines: int,
        depth: int,
    ):
        """The block has the lines of `tile`, and a thread has `lines` of those."""
        e, width = kernel.e, _THREADS_ACROSS * lines
        self._operand, self._batch, self._lines, self._depth = operand, batch, lines, depth
        self._width, self.first = width, e("muli", tile, width)
        # The padding spreads a column over the banks, and keeps vectors aligned.
        buffer = kernel.shared(yielded(operand.body)[0].type, depth * (width + _VECTOR))
        self._panel = View(buffer, (width, depth), (1, width + _VECTOR))

        # Neighbouring threads fetch elements that are neighbours in memory.
        strides = all_fixed(max(operand.views, key=lambda view: fixed(view.footprint)).strides)
        line_stride, term_stride = strides[-1 - len(operand.terms)], strides[-1]
        self._places: list[tuple[SSAValue, SSAValue]] = []
        if 0 < line_stride < term_stride or not term_stride:
            term, line = unravel(e, kernel.thread, (THREADS // width, width))
            self._places += [(line, e("addi", term, n)) for n in range(0, depth, THREADS // width)]
        else:
            line, term = unravel(e, kernel.thread, (THREADS // depth, depth))
            self._places += [(e("addi", line, n), term) for n in range(0, width, THREADS // depth)]

    def fetch(self, e: Builder, done: SSAValue) -> list[SSAValue]:
        """This thread's share of the panel after `done` terms. Beyond the last term it is 0."""
        lines, terms = math.prod(self._operand.lines), math.prod(self._operand.terms)
        values: list[SSAValue] = []
        for line, term in self._places:
            line, term = e("addi", self.first, line), e("addi", done, term)
            # What an overhanging line holds is never used, so it repeats the last.
            line = e("minui", line, lines - 1) if lines % self._width else line
            inside = e("minui", term, terms - 1) if terms % self._depth else term
            value = self._operand.element(e, self._batch, line, inside)
            values.append(
                value if inside is term else e.select(e.compare("ult", term, terms), value, 0)
            )
        return values

    def store_shared(self, e: Builder, values: Carry) -> None:
        for value, place in zip(values, self._places, strict=True):
            store(e, value, self._panel, place)

    def own_lines(self, e: Builder, position: SSAValue) -> list[SSAValue]:
        """Within the tile, for a thread that is at `position` along this edge of the square."""
        vector = min(self._lines, _VECTOR)
        first = e("muli", position, vector)
        return [
            e("addi", first, n // vector * vector * _THREADS_ACROSS + n % vector)
            for n in range(self._lines)
        ]

    def factors(self, e: Builder, lines: Sequence[SSAValue], term: SSAValue) -> list[SSAValue]:
        return [load(e, self._panel, [line, term]) for line in lines]

    def exists(self, e: Builder, line: SSAValue) -> list[SSAValue]:
        lines = math.prod(self._operand.lines)
        return [e.compare("ult", line, lines)] if lines % self._width else []


def _multiply_add(e: Builder, x: SSAValue, y: SSAValue, total: SSAValue) -> SSAValue:
    if isinstance(total.type, IntegerType):
        return e("addi", e("muli", x, y), total)
    return e("math.fma", x, y, total)


def _sums(
    kernel: Kernel,
    loaders: tuple[_OperandLoader, _OperandLoader],
    lines: Sequence[Point],
    op: plan.ContractOp,
    tile: _Tile,
) -> Carry:
    """This thread's elements of the product, row by row."""
    (left, right), terms, count = loaders, fixed(op.loops.sizes[-1]), tile.rows * tile.columns
    zeros = [kernel.e.constant(0, op.accumulator)] * count

    def fetch(e: Builder, done: SSAValue) -> Carry:
        return [*left.fetch(e, done), *right.fetch(e, done)]

    def multiply(e: Builder, term: SSAValue, sums: Carry) -> Carry:
        pairs = product(left.factors(e, lines[0], term), right.factors(e, lines[1], term))
        return [_multiply_add(e, *pair, old) for pair, old in zip(pairs, sums, strict=True)]

    def part(e: Builder, start: SSAValue, length: int | SSAValue) -> Carry:
        def panel(e: Builder, done: SSAValue, carried: Carry) -> Carry:
            sums, fetched = carried[:count], carried[count:]
            share = tile.rows * tile.depth // _THREADS_ACROSS
            left.store_shared(e, fetched[:share])
            right.store_shared(e, fetched[share:])
            barrier(e)
            if terms <= tile.depth:
                return kernel.loop(e, terms, 1, multiply, sums)
            following = e("addi", done, tile.depth)
            more = e.compare("ult", following, length)
            fetched = e.when(more, lambda e: fetch(e, e("addi", start, following)), fetched)
            sums = kernel.loop(e, tile.depth, 1, multiply, sums)
            barrier(e)
            return [*sums, *fetched]

        return kernel.loop(e, length, tile.depth, panel, [*zeros, *fetch(e, start)])[:count]

    def add_part(e: Builder, start: SSAValue, totals: Carry) -> Carry:
        sums = part(e, start, e("minui", e("subi", terms, start), _LONGEST_SUM))
        return [add(e, *pair) for pair in zip(totals, sums, strict=True)]

    if terms <= _LONGEST_SUM:
        return part(kernel.e, kernel.e.constant(0, kernel.integer), terms)
    return kernel.loop(kernel.e, terms, _LONGEST_SUM, add_part, zeros)


class _Output(NamedTuple):
    """An element of the product, and the conditions under which it lies within the result."""

    value: SSAValue
    at: Point
    exists: list[SSAValue]


def _finish(
    e: Builder, sums: Sequence[_Output], epilogue: Block, inputs: list[View], outputs: list[View]
) -> None:
    types = epilogue.arg_types[1:]
    blanks = [e.constant(0, type) for type in types]

    def fetch(sum: _Output) -> Carry:
        conditions = sum.exists if inputs else []
        return guarded(e, conditions, lambda e: [load(e, view, sum.at) for view in inputs], blanks)

    def write(e: Builder, sum: _Output, fetched: Carry) -> Carry:
        values = evaluate(epilogue, [sum.value, *fetched], e.add)
        for value, view in zip(values, outputs, strict=True):
            store(e, value, view, sum.at)
        return []

    # The loads go first, since LLVM cannot move one past a store that may alias it.
    for sum, fetched in [(sum, fetch(sum)) for sum in sums]:
        guarded(e, sum.exists, partial(write, sum=sum, fetched=fetched))


def _swapped(views: Sequence[View], first: int, second: int) -> list[View]:
    """With the axes from `second` on moved before those from `first` to `second`."""
    rank = len(views[0].shape) if views else 0
    return [v.permuted([*range(first), *range(second, rank), *range(first, second)]) for v in views]


def emit_product(kernel: Kernel, work: Work) -> Grid:
    e, op, views = kernel.e, cast(plan.ContractOp, work.op), iter(work.views)
    lhs, rhs, inputs, outputs = ([next(views) for _ in group] for group in op.groups)
    batch, down, across, terms = map(all_fixed, op.loops)
    a = _Operand(lhs, op.lhs_body.block, down, terms)
    b = _Operand(_swapped(rhs, len(batch), len(batch + terms)), op.rhs_body.block, across, terms)
    tile, strides, split = _choose_tile(op), all_fixed(outputs[0].strides), len(batch + down)
    if strides[-1] > strides[split - 1] > 0:  # threads that are neighbours should write neighbours
        a, b, tile = b, a, _Tile(tile.columns, tile.rows, tile.depth)
        inputs, outputs = (_swapped(each, len(batch), split) for each in (inputs, outputs))

    m, n = math.prod(a.lines), math.prod(b.lines)
    tiles = (
        *batch,
        ceil_div(m, _THREADS_ACROSS * tile.rows),
        ceil_div(n, _THREADS_ACROSS * tile.columns),
    )
    *matrix, tile_row, tile_column = unravel(e, kernel.block, tiles)
    left = _OperandLoader(kernel, a, matrix, tile_row, tile.rows, tile.depth)
    right = _OperandLoader(kernel, b, matrix, tile_column, tile.columns, tile.depth)
    y, x = unravel(e, kernel.thread, (_THREADS_ACROSS, _THREADS_ACROSS))
    rows, columns = left.own_lines(e, y), right.own_lines(e, x)
    totals = iter(_sums(kernel, (left, right), (rows, columns), op, tile))

    columns = [e("addi", right.first, column) for column in columns]
    for row in (e("addi", left.first, row) for row in rows):
        start, exists = [*matrix, *unravel(e, row, a.lines)], left.exists(e, row)
        sums = [
            _Output(next(totals), [*start, *unravel(e, at, b.lines)], exists + right.exists(e, at))
            for at in columns
        ]
        _finish(e, sums, op.epilogue.block, inputs, outputs)
    return Grid(math.prod(tiles), THREADS)
