"""The kernel of a direct product, for one block of rows and one panel of columns.

Each row of a tile has an address of its own, so a tile runs on from one line of an image to the
next. The left operand is read where it is. The epilogue runs on each tile as its last slab ends.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define, vector_of
from kina.dialects.plan import ContractOp
from kina.dialects.plan.scalars import body_key
from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.symbolic import Polynomial, Size, fixed, maximum, product, typical
from kina.targets.cpu.direct.blocking import Blocking, Grid, Registers
from kina.targets.cpu.direct.packing import CACHED_BYTES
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
        )
        self._key, self.sizes = without_run_time_sizes([self._structure])
        """The run-time sizes that the kernel takes."""

    @property
    def tasks(self) -> Size:
        return maximum(tasks_for(product(self._op.loops.sizes) // 4), 1)

    @property
    def _elements(self) -> list[Attribute]:
        return [plan.element_of(view.buffer) for view in self._op.views]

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


def _next_digits(
    e: Builder, digits: Sequence[SSAValue], sizes: Sequence[SSAValue | int]
) -> list[SSAValue]:
    """Those of the next number, with no division."""
    following, carry = list[SSAValue](), e.constant(1)
    for digit, size in zip(digits[:0:-1], sizes[:0:-1], strict=True):
        wraps = e.compare("eq", raised := e("addi", digit, carry), size)
        following.append(e.select(wraps, 0, raised))
        carry = e.select(wraps, 1, 0)
    return [e("addi", digits[0], carry), *reversed(following)]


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
        self._op, self._structure, self._starts, self._sizes = op, structure, starts, sizes
        self._blocking = blocking = structure.blocking
        self._slab_count = fixed(product(blocking.slabs.counts))
        self._pitch = ceil_div(blocking.width, structure.lanes) * structure.lanes
        held = blocking.rows if self._slab_count > 1 else blocking.height
        self._sums = _on_stack(e, op.accumulator, held * self._pitch)
        moving = dict.fromkeys(view.rows for view in structure.views if any(view.rows))
        self._offsets = {strides: _on_stack(e, i64, blocking.rows) for strides in moving}
        """Where each row of the block is, in the views that have those strides."""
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
        sizes = [self._size(size) for size in self._structure.rows]

        def find(e: Builder, row: SSAValue, digits: Sequence[SSAValue]) -> list[SSAValue]:
            for strides, table in self._offsets.items():
                offset = e.convert("index_cast", self._offset(e, digits, strides), i64)
                table.moved(e, row).store(e, offset)
            return _next_digits(e, digits, sizes)

        e.loop(self._rows, find, digits_of(e, first, sizes))

    def _row_of(self, e: Builder, view: int, row: SSAValue) -> Cursor:
        if not (table := self._offsets.get(self._structure.views[view].rows)):
            return self._starts[view]
        offset = e.convert("index_cast", table.moved(e, row).load(e), INDEX)
        return self._starts[view].moved(e, offset)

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
        sums = self._multiply(e, slab, first, chunks)
        if self._slab_count > 1:
            sums = e.when(e.compare("ne", slab, 0), add_earlier, sums)
        for (at, _), total in zip(parts, sums, strict=True):
            held.moved(e, at).store(e, total)
        e.when(is_last, lambda e: e.loop(count, finish))

    def _left_rows(self, e: Builder, first: SSAValue) -> list[Cursor]:
        """Of a tile. Those past the block's end repeat its last."""
        (left,), (batch_rank, row_rank, *_) = self._op.lhs, self._op.ranks.data
        (lines,) = plan.coalesced([left.with_axes(left.axes[batch_rank:][:row_rank])])
        height, (length, stride) = self._blocking.height, lines.axes[-1]
        if isinstance(stride, int) and isinstance(length, int) and length % height == 0:
            start = self._row_of(e, 0, first)  # a tile within one line needs just one address
            return [start.moved(e, row * stride) for row in range(height)]
        last = e("subi", self._rows, 1)
        rows = (e("minui", e("addi", first, row), last) for row in range(height))
        return [self._row_of(e, 0, row) for row in rows]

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

        def step(e: Builder, at: Sequence[SSAValue], sums: Sequence[SSAValue]) -> list[SSAValue]:
            a_column = self._offset(e, at, left.depth[slabs.axis :])
            b_row = b.moved(e, self._offset(e, at, right.depth[slabs.axis :]))
            if self._structure.streams_right:
                paces = [fixed(stride) // width * pace for stride in right.depth[slabs.axis :]]
                wanted.moved(e, self._offset(e, at, paces)).prefetch(e, level=2)
            b_chunks = [b_row.moved(e, c.start).load_row(e, len(c), 1) for c in chunks]
            updated: list[SSAValue] = []
            for a_row in a_rows:
                a = a_row.moved(e, a_column).load(e)
                for chunk, b_chunk in zip(chunks, b_chunks, strict=True):
                    old = sums[len(updated)]
                    updated.append(e("vector.fma", as_row(e, a, len(chunk)), b_chunk, old))
            return updated

        lengths = [length, *slabs.sizes[slabs.axis + 1 :]]
        is_unrolled = len(lengths) > 1 and slabs.sizes[-1] * len(chunks) <= _MOST_UNROLLED_LOADS

        def loops(e: Builder, at: list[SSAValue], sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if len(at) == len(lengths):
                return step(e, at, sums)
            if len(at) == len(lengths) - 1 and is_unrolled:
                for k in range(slabs.sizes[-1]):
                    sums = step(e, [*at, e.constant(k)], sums)
                return sums
            return e.loop(lengths[len(at)], lambda e, k, sums: loops(e, [*at, k], sums), sums)

        types = [vector_of(self._op.accumulator, lanes_for(len(chunk))) for chunk in chunks]
        return loops(e, [], [e.constant(0, type) for type in types * height])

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
