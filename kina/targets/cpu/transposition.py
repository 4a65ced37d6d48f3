"""A copy whose two sides are contiguous along different axes, as squares turned in registers.

Each side has a *run*: axes along which it is contiguous. A square is a vector of each run. Short
axes join a run, so that `[o, i, 3, 3]` to `[3, 3, i, o]` is one matrix of `9 i` by `o`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import f32, f64, i32, i64
from xdsl.ir import Attribute, SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.plan import View
from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.symbolic import Size, is_fixed, maximum, product, typical
from kina.targets.cpu.lanes import linear
from kina.targets.cpu.small.elements import Cursor, digits_of, lanes_for
from kina.targets.cpu.tiling import tasks_for

_LEAST_RUN = 8
_LEAST_ELEMENTS = 1 << 15
"""Fewer stay in the first-level cache, where loading lane by lane will do."""
_LONG_RUN = 256
"""A run takes no more axes once it has this many elements."""
_BLOCK_READ, _BLOCK_WRITTEN = 512, 64
"""How much of each run one call covers."""
_PREFETCH_LINES = 4


class _Run(NamedTuple):
    sizes: tuple[int, ...]
    """Outermost first."""
    strides: tuple[int, ...]
    """On the other side."""

    @property
    def length(self) -> int:
        return typical(product(self.sizes))

    def offset(self, e: Builder, position: SSAValue) -> SSAValue:
        return linear(e, list(zip(digits_of(e, position, self.sizes), self.strides, strict=True)))


def _run_axes(views: Sequence[View]) -> tuple[list[int], list[int]]:
    """Of each side, outermost first. The shorter run chooses first."""
    shape, runs = views[0].shape, (list[int](), list[int]())
    free = [
        a for a, n in enumerate(shape) if n != 1 and is_fixed([n, *(v.strides[a] for v in views)])
    ]
    while True:
        lengths = [typical(product(shape[axis] for axis in run)) for run in runs]
        choices = [
            (length, side, axis)
            for side, length in enumerate(lengths)
            for axis in free
            if views[side].strides[axis] == length < _LONG_RUN
        ]
        if not choices:
            return runs
        _, side, axis = min(choices)
        runs[side].insert(0, axis)
        free.remove(axis)


class Transposition(NamedTuple):
    element: Attribute
    read: _Run
    written: _Run
    grid: list[View]
    """The source and the target. The last two axes count the blocks of each run."""
    tasks: Size

    @staticmethod
    def of(source: View, target: View) -> "Transposition | None":
        views, element = (source, target), plan.element_of(source.buffer)
        if element not in (f32, f64, i32, i64) or typical(source.size) < _LEAST_ELEMENTS:
            return None
        runs = _run_axes(views)
        read, written = (
            _Run(
                tuple(typical(other.shape[axis]) for axis in run),
                tuple(typical(other.strides[axis]) for axis in run),
            )
            for run, other in zip(runs, reversed(views), strict=True)
        )
        if min(read.length, written.length) < _LEAST_RUN:
            return None
        outer = [axis for axis in range(len(source.shape)) if axis not in runs[0] + runs[1]]
        outer.sort(key=lambda axis: -typical(source.strides[axis]))
        blocks = [(ceil_div(written.length, _BLOCK_WRITTEN), 0)]
        blocks += [(ceil_div(read.length, _BLOCK_READ), 0)]
        grid = [view.with_axes([*(view.axes[axis] for axis in outer), *blocks]) for view in views]
        return Transposition(element, read, written, grid, maximum(tasks_for(4 * source.size), 1))

    @property
    def key(self) -> Hashable:
        return self.element, self.read, self.written

    def define(self, vector_bytes: int, name: str) -> func.FuncOp:
        """It takes both addresses, and the number of its block of each run."""
        itemsize = plan.itemsize(self.grid[0].buffer)
        width, height = (min(vector_bytes // itemsize, n.length) for n in (self.read, self.written))

        def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            source, target = (Cursor(start, self.element) for start in arguments[:2])
            ahead = _PREFETCH_LINES * CACHE_LINE_BYTES // itemsize

            def band(e: Builder, row: SSAValue) -> None:
                offsets = (self.written.offset(e, e("addi", row, n)) for n in range(height))
                rows, start = [source.moved(e, at) for at in offsets], target.moved(e, row)

                def square(e: Builder, column: SSAValue) -> None:
                    places = [each.moved(e, column) for each in rows]
                    for place in places:
                        place.moved(e, ahead).prefetch(e, level=2)
                    vectors = [place.load_row(e, width, 1) for place in places]
                    for n, vector in enumerate(_transposed(e, vectors, width)):
                        place = start.moved(e, self.read.offset(e, e("addi", column, n)))
                        place.store_row(e, vector, height, 1)

                _for_vectors(e, self.read, arguments[3], _BLOCK_READ, width, square)

            _for_vectors(e, self.written, arguments[2], _BLOCK_WRITTEN, height, band)
            return []

        return define(name, [POINTER, POINTER, *[INDEX] * 4], body)


def _for_vectors(
    e: Builder,
    run: _Run,
    block: SSAValue,
    block_size: int,
    lanes: int,
    emit: Callable[[Builder, SSAValue], None],
) -> None:
    """The last vector ends with the run, and so may copy some elements again."""
    first = e("muli", block, block_size)

    def body(e: Builder, at: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
        emit(e, e("minui", e("addi", first, at), run.length - lanes))
        return []

    e.loop(e("minui", e("subi", run.length, first), block_size), body, step=lanes)


def _transposed(e: Builder, rows: Sequence[SSAValue], width: int) -> list[SSAValue]:
    """The columns. Each round swaps the corners of smaller squares, which suits every processor."""
    size, lanes = lanes_for(max(len(rows), width)), lanes_for(width)
    if lanes < size:
        rows = [e.shuffle(row, row, [lane % lanes for lane in range(size)]) for row in rows]
    square = [*rows, *[rows[-1]] * (size - len(rows))]
    for step in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + lane - step if lane & step else lane for lane in range(size)]
        high = [size + lane if lane & step else lane + step for lane in range(size)]
        square = [
            e.shuffle(square[n & ~step], square[n | step], high if n & step else low)
            for n in range(size)
        ]
    return square[:width]
