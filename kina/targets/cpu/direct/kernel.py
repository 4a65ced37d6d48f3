"""The kernel of a direct product, for one block of rows and one panel of columns.

Each row of a tile has an address of its own, so a tile runs on from one line of an image to the
next. The left operand is read where it is. The epilogue runs on each tile as its last slab ends.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define, lanes_of, vector_of
from kina.dialects.plan import ContractOp
from kina.dialects.plan.scalars import body_key
from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.symbolic import Polynomial, Size, fixed, maximum, product, typical
from kina.targets.cpu.direct.blocking import Blocking, Grid, Registers
from kina.targets.cpu.direct.packing import CACHED_BYTES
from kina.targets.cpu.lanes import Lanes
from kina.targets.cpu.small.elements import (
    Cursor,
    as_row,
    chunks_of,
    digits_of,
    evaluate_rows,
    lanes_for,
)
from kina.targets.cpu.tile_loops import without_run_time_sizes
from kina.targets.cpu.tiling import tasks_for
from kina.transforms.plan.estimates import bytes_of

_MOST_PREFETCHED_LINES = 64
"""Of the next block, for one tile. With more, it has work enough to hide their loads."""
_ROWS_AT_ONCE = 4
_MOST_UNROLLED_LOADS = 16
"""Of the right operand. A last loop of k that short, as in a narrow group, is written out."""


class _Strides(NamedTuple):
    """Of one view, for each of the kernel's loops."""

    rows: tuple[Size, ...]
    column: int
    depth: tuple[Size, ...]


class _Structure(NamedTuple):
    """All that the code depends on, but for its types and its epilogue."""

    blocking: Blocking
    rows: tuple[Size, ...]
    row_count: Size
    columns: int
    lanes: int
    views: tuple[_Strides, ...]
    input_count: int
    streams_right: bool
    """Whether the right operand is large, and lies in the order in which it is read."""
    prefetched: int


class DirectProduct:
    def __init__(self, op: ContractOp, registers: Registers):
        self._op, loops, blocking = op, op.loops, Blocking.of(op, registers)
        self.grid = Grid.of(op, blocking)
        first, depth = len(loops.batch), sum(op.ranks.data[:3])
        views = tuple(
            _Strides(by[first:][: len(loops.rows)], fixed(by[depth - 1]), by[depth:])
            for by in (view.strides for view in op.over_all_loops())
        )
        (right,), columns = op.rhs, fixed(loops.columns[-1])
        panel = right.with_axes([*right.axes[first:][: len(loops.reduction)], right.axes[-1]])
        is_packed = panel.is_dense and columns == blocking.width
        self._structure = _Structure(
            blocking,
            loops.rows,
            loops.sizes[1],
            columns,
            registers.lanes(op),
            views,
            len(op.inputs),
            is_packed and typical(bytes_of(right)) > CACHED_BYTES,
            self.grid.prefetched,
        )
        self._key, self.sizes = without_run_time_sizes([self._structure])
        """The run-time sizes that the kernel takes."""

    @property
    def tasks(self) -> Size:
        return maximum(tasks_for(product(self._op.loops.sizes) // 4), 1)

    @property
    def _elements(self) -> list[Attribute]:
        return [plan.element_of(view.buffer) for view in self.grid.views]

    @property
    def key(self) -> Hashable:
        """Equal for products that one kernel serves."""
        return (self._key, *self._elements, body_key(self._op.epilogue.block))

    def define(self, name: str) -> func.FuncOp:
        """It takes each view's address, the numbers of its block and panel, and then `sizes`."""
        elements = self._elements

        def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            block, panel, *sizes = arguments[len(elements) : -2]
            starts = list(map(Cursor, arguments, elements))
            known = dict(zip(self.sizes, sizes, strict=True))
            _Block(e, self._op, self._structure, starts, known, block).emit(e, panel)
            return []

        types = [INDEX if element == INDEX else POINTER for element in elements]
        return define(name, [*types, *[INDEX] * (len(self.sizes) + 4)], body)


def _interleaved(e: Builder, rows: Sequence[SSAValue]) -> SSAValue:
    """The first element of each, then the second of each, and so on."""
    joined, lanes = e.concatenate(rows), cast(int, lanes_of(rows[0].type))
    order = [row * lanes + lane for lane in range(lanes) for row in range(len(rows))]
    return e.shuffle(joined, joined, order) if rows[1:] else joined


def _added_in_runs(e: Builder, x: SSAValue, run: int) -> SSAValue:
    """The sum of each `run` neighbouring lanes."""
    for _ in range(run.bit_length() - 1):
        lanes = range(cast(int, lanes_of(x.type)))
        x = e("addf", e.shuffle(x, x, lanes[::2]), e.shuffle(x, x, lanes[1::2]))
    return x


def _on_stack(e: Builder, element: Attribute, count: int) -> Cursor:
    array = llvm.AllocaOp(e.constant(count, i64), element, alignment=CACHE_LINE_BYTES)
    return Cursor(e.add(array).res, element)


class _Block:
    """Emits the kernel's body. The views are the two operands, the inputs and the outputs."""

    def __init__(
        self,
        e: Builder,
        op: ContractOp,
        structure: _Structure,
        starts: Sequence[Cursor],
        sizes: dict[Polynomial, SSAValue],
        block: SSAValue,
    ):
        self._op, self._structure, self._sizes = op, structure, sizes
        *self._starts, self._wanted = starts
        self._blocking = blocking = structure.blocking
        self._slab_count = fixed(product(blocking.slabs.counts))
        self._pitch = ceil_div(blocking.width, structure.lanes) * structure.lanes
        held = blocking.rows if self._slab_count > 1 else blocking.height
        self._sums = _on_stack(e, op.accumulator, held * self._pitch)
        moving = dict.fromkeys(view.rows for view in structure.views if any(view.rows))
        room = blocking.rows + max(lanes_for(blocking.height), _ROWS_AT_ONCE)
        self._offsets = {strides: _on_stack(e, i64, room) for strides in moving}
        """Where each row of the block is, in the views that have those strides. Past its end, the
        left operand repeats its last row."""
        first = e("muli", block, blocking.rows)
        self._rows = e("minui", e("subi", self._size(structure.row_count), first), blocking.rows)
        self._find_rows(e, first)

    def _size(self, size: Size) -> SSAValue | int:
        return size if isinstance(size, int) else self._sizes[size]

    def _offset(self, e: Builder, digits: Sequence[SSAValue], strides: Sequence[Size]) -> SSAValue:
        total = e.constant(0)
        for digit, stride in zip(digits, strides, strict=False):
            total = e("addi", total, e("muli", digit, self._size(stride))) if stride else total
        return total

    def _find_rows(self, e: Builder, first: SSAValue) -> None:
        """A line of the image at a time. A store may pass its end, and the next corrects that."""
        sizes = [self._size(size) for size in self._structure.rows]

        def line(e: Builder, done: Sequence[SSAValue]) -> list[SSAValue]:
            digits = digits_of(e, e("addi", first, done[0]), sizes)
            length = e("minui", e("subi", sizes[-1], digits[-1]), e("subi", self._rows, done[0]))

            def store(e: Builder, row: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
                at = [*digits[:-1], e("addi", digits[-1], row)]
                for strides, table in self._offsets.items():
                    steps = Lanes(e, _ROWS_AT_ONCE, None).counting(self._size(strides[-1]))
                    start = e.splat(self._offset(e, at, strides), _ROWS_AT_ONCE)
                    offsets = e.convert("index_cast", e("addi", start, steps), i64)
                    table.moved(e, e("addi", done[0], row)).store(e, offsets)
                return []

            e.loop(length, store, step=_ROWS_AT_ONCE)
            return [e("addi", done[0], length)]

        e.while_(lambda e, done: e.compare("ult", done[0], self._rows), line, [e.constant(0)])
        if table := self._offsets.get(self._structure.views[0].rows):
            last = table.moved(e, e("subi", self._rows, 1)).load(e)
            table.moved(e, self._rows).store(e, e.splat(last, lanes_for(self._blocking.height)))

    def _row_of(self, e: Builder, view: int, row: SSAValue, start: Cursor | None = None) -> Cursor:
        start = start or self._starts[view]
        if not (table := self._offsets.get(self._structure.views[view].rows)):
            return start
        offset = e.convert("index_cast", table.moved(e, row).load(e), INDEX)
        return start.moved(e, offset)

    def emit(self, e: Builder, panel: SSAValue) -> None:
        width = self._blocking.width
        whole, rest = divmod(self._structure.columns, width)
        if not rest:
            self._panel(e, width)
            return
        e.when(e.compare("ne", panel, whole), lambda e: self._panel(e, width))
        e.when(e.compare("eq", panel, whole), lambda e: self._panel(e, rest))

    def _panel(self, e: Builder, width: int) -> list[SSAValue]:
        chunks = chunks_of(range(width), self._structure.lanes)

        def slab(e: Builder, number: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
            def tile(e: Builder, first: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
                self._tile(e, number, first, chunks)
                return []

            return [*e.loop(self._rows, tile, step=self._blocking.height)]

        return [*e.loop(self._slab_count, slab)]

    def _tile(self, e: Builder, slab: SSAValue, first: SSAValue, chunks: Sequence[range]) -> None:
        height, pitch = self._blocking.height, self._pitch
        count = e("minui", e("subi", self._rows, first), height)
        held = self._sums.moved(e, e("muli", first, pitch)) if self._slab_count > 1 else self._sums
        parts = [
            (row * pitch + c.start, lanes_for(len(c))) for row in range(height) for c in chunks
        ]

        def prefetch(e: Builder, row: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
            self._prefetch_row(e, e("addi", first, row), chunks[-1].stop)
            return []

        def add_earlier(e: Builder) -> list[SSAValue]:
            earlier = (held.moved(e, at).load_row(e, lanes, 1) for at, lanes in parts)
            return [e("addf", *pair) for pair in zip(earlier, sums, strict=True)]

        def finish(e: Builder, row: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
            self._finish_row(e, held.moved(e, e("muli", row, pitch)), e("addi", first, row), chunks)
            return []

        is_last = e.compare("eq", slab, self._slab_count - 1)
        e.when(is_last, lambda e: e.loop(count, prefetch))
        e.when(is_last, lambda e: self._prefetch_next_block(e, first))
        sums = self._multiply(e, slab, first, chunks)
        if self._slab_count > 1:
            sums = e.when(e.compare("ne", slab, 0), add_earlier, sums)
        for (at, _), total in zip(parts, sums, strict=True):
            held.moved(e, at).store(e, total)
        e.when(is_last, lambda e: e.loop(count, finish))

    def _left_rows(self, e: Builder, first: SSAValue) -> list[Cursor]:
        """Of a tile."""
        (left,), (batch_rank, row_rank, *_) = self._op.lhs, self._op.ranks.data
        (lines,) = plan.coalesced([left.with_axes(left.axes[batch_rank:][:row_rank])])
        height, (length, stride) = self._blocking.height, lines.axes[-1]
        if isinstance(stride, int) and isinstance(length, int) and length % height == 0:
            start = self._row_of(e, 0, first)  # a tile within one line needs just one address
            return [start.moved(e, row * stride) for row in range(height)]
        return [self._row_of(e, 0, e("addi", first, row)) for row in range(height)]

    def _multiply(
        self, e: Builder, slab: SSAValue, first: SSAValue, chunks: Sequence[range]
    ) -> Sequence[SSAValue]:
        """The sums of one slab."""
        (width, height, tiles, slabs), (left, right, *_) = self._blocking, self._structure.views
        *outer, piece = digits_of(e, slab, slabs.counts)
        start = [*outer, e("muli", piece, slabs.step)]
        length = e("minui", e("subi", slabs.sizes[slabs.axis], start[-1]), slabs.step)
        column = self._offset(e, start, left.depth)
        a_rows = [row.moved(e, column) for row in self._left_rows(e, first)]
        b = self._starts[1].moved(e, self._offset(e, start, right.depth))
        # Each tile fetches its share of the slab that comes next.
        pace = ceil_div(width, tiles)
        share = e("muli", e("divui", first, height), pace * slabs.depth)
        wanted = b.moved(e, e("addi", share, slabs.depth * width))

        fold, widths = self._fold(chunks), [lanes_for(len(chunk)) for chunk in chunks]

        def step(e: Builder, at: Sequence[SSAValue], sums: Sequence[SSAValue]) -> list[SSAValue]:
            a_column = self._offset(e, at, left.depth[slabs.axis :])
            b_row = b.moved(e, self._offset(e, at, right.depth[slabs.axis :]))
            if self._structure.streams_right:
                paces = [fixed(stride) // width * pace for stride in right.depth[slabs.axis :]]
                wanted.moved(e, self._offset(e, at, paces)).prefetch(e, level=2)
            b_rows = [b_row.moved(e, k and k * fixed(right.depth[-1])) for k in range(fold)]
            b_chunks = [
                _interleaved(e, [row.moved(e, c.start).load_row(e, len(c), 1) for row in b_rows])
                for c in chunks
            ]
            updated: list[SSAValue] = []
            for a_row in a_rows:
                a = a_row.moved(e, a_column).load_row(e, fold, int(fold > 1))
                for lanes, b_chunk in zip(widths, b_chunks, strict=True):
                    repeated = e.shuffle(a, a, [*range(fold)] * lanes) if fold > 1 else a
                    old = sums[len(updated)]
                    updated.append(e("vector.fma", as_row(e, repeated, lanes), b_chunk, old))
            return updated

        lengths = [length, *slabs.sizes[slabs.axis + 1 :]]
        is_unrolled = len(lengths) > 1 and slabs.sizes[-1] * len(chunks) <= _MOST_UNROLLED_LOADS

        def loops(e: Builder, at: list[SSAValue], sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if len(at) == len(lengths):
                return step(e, at, sums)
            if len(at) == len(lengths) - 1 and is_unrolled:
                for k in range(0, slabs.sizes[-1], fold):
                    sums = step(e, [*at, e.constant(k)], sums)
                return sums
            by = fold if len(at) == len(lengths) - 1 else 1
            return e.loop(lengths[len(at)], lambda e, k, sums: loops(e, [*at, k], sums), sums, by)

        types = [vector_of(self._op.accumulator, lanes * fold) for lanes in widths]
        sums = loops(e, [], [e.constant(0, type) for type in types * height])
        return [_added_in_runs(e, total, fold) for total in sums]

    def _fold(self, chunks: Sequence[range]) -> int:
        """How many steps of k share a vector, if a panel fills half of one or less."""
        slabs, (left, right, *_) = self._blocking.slabs, self._structure.views
        if left.depth[-1] != 1 or not isinstance(right.depth[-1], int):
            return 1
        room = max(self._structure.lanes // lanes_for(chunks[-1].stop), 1)
        is_cut = slabs.axis == len(slabs.sizes) - 1
        return math.gcd(room, slabs.sizes[-1], slabs.step if is_cut else 0)

    def _prefetch_next_block(self, e: Builder, first: SSAValue) -> list[SSAValue]:
        """The share of the tile that starts at row `first`."""
        line = CACHE_LINE_BYTES // plan.itemsize(self._op.lhs[0].buffer)
        height, tiles = self._blocking.height, self._blocking.tiles
        share = ceil_div(self._structure.prefetched, tiles)
        if 0 < share <= _MOST_PREFETCHED_LINES * line:
            last = self._row_of(e, 0, e("subi", self._rows, 1), self._wanted)
            start = last.moved(e, e("muli", e("divui", first, height), share))
            for at in range(0, share, line):
                start.moved(e, at).prefetch(e, level=2)
        return []

    def _prefetch_row(self, e: Builder, row: SSAValue, width: int) -> None:
        """What the epilogue will read and write, so that it arrives during the sums."""
        for number, view in enumerate(self._op.views[2:], 2):
            by = self._structure.views[number]
            if by.column and any(by.rows) and not plan.is_positions(view.buffer):
                start, is_write = self._row_of(e, number, row), number >= self._op.read_count
                for column in range(0, width, CACHE_LINE_BYTES // plan.itemsize(view.buffer)):
                    start.moved(e, column).prefetch(e, 1, is_write)

    def _finish_row(self, e: Builder, sums: Cursor, row: SSAValue, chunks: Sequence[range]) -> None:
        count, strides = self._structure.input_count, [v.column for v in self._structure.views[2:]]
        starts = [self._row_of(e, view, row) for view in range(2, len(self._starts))]
        for chunk in chunks:
            places = [
                (start.moved(e, chunk.start * stride), stride)
                for start, stride in zip(starts, strides, strict=True)
            ]
            total = sums.moved(e, chunk.start).load_row(e, lanes_for(len(chunk)), 1)
            inputs = [place.load_row(e, len(chunk), stride) for place, stride in places[:count]]
            results = evaluate_rows(e, self._op.epilogue.block, [total, *inputs])
            for (place, stride), result in zip(places[count:], results, strict=True):
                place.store_row(e, as_row(e, result, len(chunk)), len(chunk), stride)
