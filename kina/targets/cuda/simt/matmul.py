"""The kernel for a matrix product, with its epilogue.

A block makes one tile of the result, and each thread keeps a few rows and columns of that tile in
registers. Slabs of the operands pass through shared memory, and the next slab is fetched while this
one is multiplied. Sizes and strides are constants, so a transposed operand costs nothing.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.targets.cuda.simt.threads import (
    THREADS,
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
    store,
    unravel,
)

_SIDE = math.isqrt(THREADS)
"""The threads of a block stand in a square."""
_RUN = 4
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
    """The terms of each sum that one slab holds."""


def _choose_tile(result: View, terms: int) -> _Tile:
    *batch, m, n = result.shape
    # Doubles, and the second accumulators of a long sum, each take twice the registers.
    largest = 8 if plan.itemsize(result.buffer) == 4 and terms <= _LONGEST_SUM else 4

    def tile(side: int) -> _Tile:
        rows, columns = (min(side, next_power_of_two(ceil_div(size, _SIDE))) for size in (m, n))
        depth = min(64 // max(rows, columns, 2), next_power_of_two(terms))
        return _Tile(rows, columns, max(depth, _SIDE // min(rows, columns)))

    def blocks(tile: _Tile) -> int:
        return math.prod(batch) * ceil_div(m, _SIDE * tile.rows) * ceil_div(n, _SIDE * tile.columns)

    return next((t for t in (tile(largest), tile(4)) if blocks(t) >= _ENOUGH_BLOCKS), tile(2))


class _Side:
    """One operand as lines by terms, where a line is a row of the left or a column of the right."""

    def __init__(
        self, kernel: Kernel, view: View, batch: Point, tile: SSAValue, lines: int, depth: int
    ):
        """The block has the lines of `tile`, and a thread has `lines` of those."""
        e, width = kernel.e, _SIDE * lines
        self._view, self._batch, self._lines, self._depth = view, batch, lines, depth
        self._width, self.first = width, e("muli", tile, width)
        # The padding spreads a column over the banks, and keeps runs aligned.
        buffer = kernel.shared(plan.element_of(view.buffer), depth * (width + _RUN))
        self._slab = View(buffer, (width, depth), (1, width + _RUN))

        # Neighbouring threads fetch elements that are neighbours in memory.
        line_stride, term_stride = view.strides[-2:]
        self._places: list[tuple[SSAValue, SSAValue]] = []
        if 0 < line_stride < term_stride or not term_stride:
            term, line = unravel(e, kernel.thread, (THREADS // width, width))
            self._places += [(line, e("addi", term, n)) for n in range(0, depth, THREADS // width)]
        else:
            line, term = unravel(e, kernel.thread, (THREADS // depth, depth))
            self._places += [(e("addi", line, n), term) for n in range(0, width, THREADS // depth)]

    def fetch(self, e: Builder, done: SSAValue) -> list[SSAValue]:
        """This thread's share of the slab after `done` terms. Beyond the last term it is 0."""
        lines, terms = self._view.shape[-2:]
        values: list[SSAValue] = []
        for line, term in self._places:
            line, term = e("addi", self.first, line), e("addi", done, term)
            # What an overhanging line holds is never used, so it repeats the last.
            line = e("minui", line, lines - 1) if lines % self._width else line
            inside = e("minui", term, terms - 1) if terms % self._depth else term
            value = load(e, self._view, [*self._batch, line, inside])
            values.append(
                value if inside is term else e.select(e.compare("ult", term, terms), value, 0)
            )
        return values

    def publish(self, e: Builder, values: Carry) -> None:
        for value, place in zip(values, self._places, strict=True):
            store(e, value, self._slab, place)

    def own_lines(self, e: Builder, seat: SSAValue) -> list[SSAValue]:
        """Within the tile, for a thread that is at `seat` on this side of the square."""
        run = min(self._lines, _RUN)
        first = e("muli", seat, run)
        return [e("addi", first, n // run * run * _SIDE + n % run) for n in range(self._lines)]

    def factors(self, e: Builder, lines: Sequence[SSAValue], term: SSAValue) -> list[SSAValue]:
        return [load(e, self._slab, [line, term]) for line in lines]

    def exists(self, e: Builder, line: SSAValue) -> list[SSAValue]:
        lines = self._view.shape[-2]
        return [e.compare("ult", line, lines)] if lines % self._width else []


def _transposed(view: View) -> View:
    return view.permuted([*range(len(view.shape) - 2), -1, -2])


def _sums(
    kernel: Kernel, sides: tuple[_Side, _Side], lines: Sequence[Point], view: View, tile: _Tile
) -> Carry:
    """This thread's elements of the product, row by row."""
    (left, right), terms, count = sides, view.shape[-1], tile.rows * tile.columns
    zeros = [kernel.e.constant(0, plan.element_of(view.buffer))] * count

    def fetch(e: Builder, done: SSAValue) -> Carry:
        return [*left.fetch(e, done), *right.fetch(e, done)]

    def multiply(e: Builder, term: SSAValue, sums: Carry) -> Carry:
        pairs = product(left.factors(e, lines[0], term), right.factors(e, lines[1], term))
        return [e("math.fma", *pair, old) for pair, old in zip(pairs, sums, strict=True)]

    def part(e: Builder, start: SSAValue, length: int | SSAValue) -> Carry:
        def slab(e: Builder, done: SSAValue, carried: Carry) -> Carry:
            sums, fetched = carried[:count], carried[count:]
            share = tile.rows * tile.depth // _SIDE
            left.publish(e, fetched[:share])
            right.publish(e, fetched[share:])
            barrier(e)
            if terms <= tile.depth:
                return kernel.loop(e, terms, 1, multiply, sums)
            following = e("addi", done, tile.depth)
            more = e.compare("ult", following, length)
            fetched = e.when(more, lambda e: fetch(e, e("addi", start, following)), fetched)
            sums = kernel.loop(e, tile.depth, 1, multiply, sums)
            barrier(e)
            return [*sums, *fetched]

        return kernel.loop(e, length, tile.depth, slab, [*zeros, *fetch(e, start)])[:count]

    def add_part(e: Builder, start: SSAValue, totals: Carry) -> Carry:
        sums = part(e, start, e("minui", e("subi", terms, start), _LONGEST_SUM))
        return [e("addf", *pair) for pair in zip(totals, sums, strict=True)]

    if terms <= _LONGEST_SUM:
        return part(kernel.e, kernel.e.constant(0, kernel.integer), terms)
    return kernel.loop(kernel.e, terms, _LONGEST_SUM, add_part, zeros)


class _Output(NamedTuple):
    """An element of the product, and the conditions under which it lies within the result."""

    value: SSAValue
    at: Point
    exists: list[SSAValue]


def _finish(
    e: Builder, outputs: Sequence[_Output], result: View, epilogue: Work | None, keep: bool
) -> None:
    reads = epilogue.views[: epilogue.op.read_count] if epilogue else []
    others = [view for view in reads if view != result]
    blanks = [e.constant(0, plan.element_of(view.buffer)) for view in others]

    def fetch(output: _Output) -> Carry:
        conditions = output.exists if others else []
        return guarded(e, conditions, lambda e: [load(e, v, output.at) for v in others], blanks)

    def write(output: _Output, fetched: Carry) -> None:
        def body(e: Builder) -> Carry:
            if keep:
                store(e, output.value, result, output.at)
            if epilogue:
                elements = dict(zip(others, fetched, strict=True)) | {result: output.value}
                values = evaluate(e, epilogue, [elements[view] for view in reads])
                for value, view in zip(values, epilogue.views[len(reads) :], strict=True):
                    store(e, value, view, output.at)
            return []

        guarded(e, output.exists, body)

    # The loads go first, since LLVM cannot move one past a store that may alias it.
    for output, fetched in [(output, fetch(output)) for output in outputs]:
        write(output, fetched)


def emit_product(kernel: Kernel, works: Sequence[Work], keep: bool) -> Grid:
    """`works` are a product and perhaps its epilogue. `keep` asks for the product itself too."""
    e, views = kernel.e, [view for work in works for view in work.views]
    a, b, c, *rest = plan.coalesced(views, 0, len(views[0].shape) - 2)
    b = _transposed(b)
    if c.strides[-1] > c.strides[-2] > 0:  # threads that are neighbours should write neighbours
        a, b, c, rest = b, a, _transposed(c), [_transposed(view) for view in rest]
    epilogue = Work(works[1].op, rest) if rest else None

    tile = _choose_tile(c, a.shape[-1])
    *batch, m, n = c.shape
    tiles = (*batch, ceil_div(m, _SIDE * tile.rows), ceil_div(n, _SIDE * tile.columns))
    *matrix, down, across = unravel(e, kernel.block, tiles)
    left = _Side(kernel, a, matrix, down, tile.rows, tile.depth)
    right = _Side(kernel, b, matrix, across, tile.columns, tile.depth)
    y, x = unravel(e, kernel.thread, (_SIDE, _SIDE))
    rows, columns = left.own_lines(e, y), right.own_lines(e, x)
    sums = iter(_sums(kernel, (left, right), (rows, columns), a, tile))

    columns = [e("addi", right.first, column) for column in columns]
    for row in (e("addi", left.first, row) for row in rows):
        outputs = [
            _Output(next(sums), [*matrix, row, at], left.exists(e, row) + right.exists(e, at))
            for at in columns
        ]
        _finish(e, outputs, c, epilogue, keep)
    return Grid(math.prod(tiles), THREADS)
