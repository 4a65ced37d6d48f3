"""The kernel of a direct product, for one block of rows and one panel of columns.

Each row of a tile has an address of its own, so a tile runs on from one line of an image to the
next. The left operand is read where it is. The epilogue runs on each tile as its last slab ends.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Attribute, SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define, vector_of
from kina.dialects.plan import ContractOp
from kina.dialects.plan.scalars import body_key
from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.symbolic import Size, fixed, maximum, product, typical
from kina.targets.cpu.direct.blocking import Blocking, Grid, Registers
from kina.targets.cpu.direct.folding import load_left, load_right, unfolded
from kina.targets.cpu.direct.packing import CACHED_BYTES
from kina.targets.cpu.direct.rows import BlockRows, KernelSizes
from kina.targets.cpu.small.elements import (
    Cursor,
    as_row,
    chunks_of,
    digits_of,
    evaluate_rows,
    lanes_for,
    on_stack,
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
    """Their product, which the kernel takes as one more size."""
    columns: int
    lanes: int
    views: tuple[_Strides, ...]
    input_count: int
    streams_right: bool
    """Whether the right operand is large, and lies in the order in which it is read."""
    prefetched: int
    """As in `Grid`."""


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
        return [plan.element_of(view.buffer) for view in self.grid.operands]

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
            known = KernelSizes(dict(zip(self.sizes, sizes, strict=True)))
            _Block(e, self._op, self._structure, starts, known, block).emit(e, panel)
            return []

        types = [INDEX if element == INDEX else POINTER for element in elements]
        return define(name, [*types, *[INDEX] * (len(self.sizes) + 4)], body)


class _Block:
    """Emits the kernel's body. `starts` are those of `Grid.operands`."""

    def __init__(
        self,
        e: Builder,
        op: ContractOp,
        structure: _Structure,
        starts: Sequence[Cursor],
        sizes: KernelSizes,
        block: SSAValue,
    ):
        self._op, self._structure, self._sizes = op, structure, sizes
        *self._starts, self._next_block = starts
        self._blocking = blocking = structure.blocking
        self._slab_count = fixed(product(blocking.slabs.counts))
        self._pitch = ceil_div(blocking.width, structure.lanes) * structure.lanes
        held = blocking.rows if self._slab_count > 1 else blocking.height
        self._sums = on_stack(e, op.accumulator, held * self._pitch)
        strides = [view.rows for view in structure.views]
        self._rows = BlockRows(e, blocking, structure.rows, strides, sizes, block)

    def _row_of(self, e: Builder, view: int, row: SSAValue) -> Cursor:
        return self._rows.at(e, self._starts[view], self._structure.views[view].rows, row)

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

            return [*e.loop(self._rows.count, tile, step=self._blocking.height)]

        return [*e.loop(self._slab_count, slab)]

    def _tile(self, e: Builder, slab: SSAValue, first: SSAValue, chunks: Sequence[range]) -> None:
        height, pitch = self._blocking.height, self._pitch
        count = e("minui", e("subi", self._rows.count, first), height)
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
        if self._structure.prefetched:
            e.when(is_last, lambda e: self._prefetch_next_block(e, first))
        sums = self._multiply(e, slab, first, chunks)
        if self._slab_count > 1:
            sums = e.when(e.compare("ne", slab, 0), add_earlier, sums)
        for (at, _), total in zip(parts, sums, strict=True):
            held.moved(e, at).store(e, total)
        e.when(is_last, lambda e: e.loop(count, finish))

    def _multiply(
        self, e: Builder, slab: SSAValue, first: SSAValue, chunks: Sequence[range]
    ) -> Sequence[SSAValue]:
        """The sums of one slab."""
        width, height, tiles, slabs, fold = self._blocking
        left, right, *_ = self._structure.views
        *outer, piece = digits_of(e, slab, slabs.counts)
        start = [*outer, e("muli", piece, slabs.step)]
        length = e("minui", e("subi", slabs.sizes[slabs.axis], start[-1]), slabs.step)
        column = self._sizes.offset(e, start, left.depth)
        a_rows = self._rows.of_left_tile(e, self._starts[0].moved(e, column), first)
        b = self._starts[1].moved(e, self._sizes.offset(e, start, right.depth))
        # Each tile fetches its share of the slab that comes next.
        pace = ceil_div(width, tiles)
        share = e("muli", e("divui", first, height), pace * slabs.depth)
        wanted = b.moved(e, e("addi", share, slabs.depth * width))

        def step(e: Builder, at: Sequence[SSAValue], sums: Sequence[SSAValue]) -> list[SSAValue]:
            a_column = self._sizes.offset(e, at, left.depth[slabs.axis :])
            b_row = b.moved(e, self._sizes.offset(e, at, right.depth[slabs.axis :]))
            if self._structure.streams_right:
                paces = [fixed(stride) // width * pace for stride in right.depth[slabs.axis :]]
                wanted.moved(e, self._sizes.offset(e, at, paces)).prefetch(e, level=2)
            b_chunks = [
                load_right(e, b_row.moved(e, c.start), len(c), fold, right.depth[-1])
                for c in chunks
            ]
            updated: list[SSAValue] = []
            for a_row in a_rows:
                for chunk, b_chunk in zip(chunks, b_chunks, strict=True):
                    a = load_left(e, a_row.moved(e, a_column), len(chunk), fold)
                    updated.append(e("vector.fma", a, b_chunk, sums[len(updated)]))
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

        types = [vector_of(self._op.accumulator, lanes_for(len(chunk)) * fold) for chunk in chunks]
        sums = loops(e, [], [e.constant(0, type) for type in types * height])
        return [unfolded(e, total, fold) for total in sums]

    def _prefetch_next_block(self, e: Builder, first: SSAValue) -> list[SSAValue]:
        """The share of the tile that starts at row `first`."""
        share, left = self._structure.prefetched, self._structure.views[0]
        last = self._rows.at(e, self._next_block, left.rows, e("subi", self._rows.count, 1))
        start = last.moved(e, e("muli", e("divui", first, self._blocking.height), share))
        for at in range(0, share, CACHE_LINE_BYTES // plan.itemsize(self._op.lhs[0].buffer)):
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
