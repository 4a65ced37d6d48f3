"""How a direct product is cut up. The order of its sums never depends on the threads."""

import math
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import f64

from kina.dialects import plan
from kina.dialects.plan import ContractOp, View
from kina.dialects.reshaping import row_major
from kina.sizes import ceil_div
from kina.symbolic import fixed, is_fixed, product, typical
from kina.targets.cpu.gemm.tiling import Tiling
from kina.targets.cpu.small.elements import lanes_for
from kina.transforms.plan.estimates import bytes_of

_LEAST_STREAMED_BYTES = 1 << 19
"""Of a left operand that is not likely to be in the second-level cache."""
_MOST_PREFETCHED_BYTES = 1 << 12
"""For one tile. With more, it has work enough to hide its loads."""
_MOST_DEPTH = 512
"""Steps of k in a slab. It stays in the second-level cache, beside the one that is fetched."""
_MOST_ROWS = 8
"""In a tile. Each has its address in a register."""
_MOST_BLOCK_ROWS = 66
"""Whole tiles of six. Their sums wait on the stack from one slab to the next."""
_MOST_SHARED_WEIGHTS = 4
"""For each element of the other operand and of the result."""


class Registers(NamedTuple):
    """The vector registers of a processor."""

    bytes: int
    available: int

    @property
    def sums(self) -> int:
        """How many of them hold a tile."""
        return self.available * 3 // 4

    def lanes(self, op: ContractOp) -> int:
        return self.bytes // (8 if op.accumulator == f64 else 4)

    def panel_width(self, op: ContractOp) -> int:
        """Columns in a tile. A width that divides the last axis leaves no ragged panel."""
        lanes, columns = self.lanes(op), fixed(op.loops.columns[-1])
        widest = self.sums // Tiling.rows * lanes
        even = [width for width in range(widest, lanes, -lanes) if columns % width == 0]
        best = min(even, key=lambda n: self._time(op, n, self.tile_height(op, n)), default=widest)
        return min(best, columns)

    def fold(self, op: ContractOp, width: int) -> int:
        """How many steps of k share a vector."""
        slabs, (left, right, *_) = Slabs.of(op), op.over_all_loops()
        if left.strides[-1] != 1 or not is_fixed([right.strides[-1]]):
            return 1
        room = max(self.lanes(op) // lanes_for(width), 1)
        is_cut = slabs.axis == len(slabs.sizes) - 1
        return math.gcd(room, slabs.sizes[-1], slabs.step if is_cut else 0)

    def tile_height(self, op: ContractOp, width: int) -> int:
        """One that wastes few rows at the end."""
        lanes, rows = self.lanes(op), op.loops.sizes[1]
        # Where steps of k share a vector, each row's elements wait in a register of their own.
        registers_of_row = 2 if self.fold(op, width) > 1 else ceil_div(width, lanes)
        most = min(self.sums // registers_of_row, _MOST_ROWS)
        if not isinstance(rows, int):
            return most
        return min(most, most - 1, key=partial(self._time, op, width))

    def _time(self, op: ContractOp, width: int, height: int) -> float:
        """For each column. A step of a tile costs about one multiply-add more than it has."""
        vectors = ceil_div(width, self.lanes(op))
        return ceil_div(typical(op.loops.sizes[1]), height) * (height + 1 / vectors)


class Slabs(NamedTuple):
    """Each has `step` positions of one axis of k, or what is left, and all of the later axes."""

    sizes: tuple[int, ...]
    axis: int
    step: int

    @staticmethod
    def of(op: ContractOp) -> "Slabs":
        sizes = tuple(map(fixed, op.loops.reduction))
        axis, inner = len(sizes) - 1, 1
        while axis and inner * sizes[axis] <= _MOST_DEPTH:
            axis, inner = axis - 1, inner * sizes[axis]
        pieces = ceil_div(sizes[axis], _MOST_DEPTH // inner)
        return Slabs(sizes, axis, ceil_div(sizes[axis], pieces))

    @property
    def counts(self) -> tuple[int, ...]:
        """How many there are along each axis, up to the one that they cut."""
        return (*self.sizes[: self.axis], ceil_div(self.sizes[self.axis], self.step))

    @property
    def depth(self) -> int:
        return self.step * fixed(product(self.sizes[self.axis + 1 :]))


def _shares_rows(op: ContractOp) -> bool:
    """Whether threads divide the rows, and each reads all the weights, or else the columns.

    Rows are better unless the weights are far larger: a thread has made its rows itself, in the
    step before, and will read their results in the next.
    """
    images = typical(op.lhs[0].footprint) + typical(op.outputs[0].size)
    return typical(op.rhs[0].footprint) <= _MOST_SHARED_WEIGHTS * images


class Blocking(NamedTuple):
    width: int
    """Columns in a panel."""
    height: int
    """Rows in a tile."""
    tiles: int
    """In a block."""
    slabs: Slabs
    fold: int

    @staticmethod
    def of(op: ContractOp, registers: Registers) -> "Blocking":
        width, rows = registers.panel_width(op), op.loops.sizes[1]
        height = registers.tile_height(op, width)
        tiles = _MOST_BLOCK_ROWS // height
        if isinstance(rows, int):
            count = ceil_div(rows, height)
            blocks = ceil_div(count, tiles)
            tiles = ceil_div(count, blocks + (blocks % 2 if _shares_rows(op) else 0))
        return Blocking(width, height, tiles, Slabs.of(op), registers.fold(op, width))

    @property
    def rows(self) -> int:
        """In a block."""
        return self.height * self.tiles


def _shares_of_next_block(
    op: ContractOp, blocking: Blocking, left: View, first_inner_axis: int
) -> tuple[View, int]:
    """The tiles of one block fetch the next one's pixels between them, in address order."""
    (whole,), row_axes = op.lhs, sum(op.ranks.data[:2])
    pixel, calls = whole.strides[row_axes - 1], left.shape[first_inner_axis:]
    is_streamed = whole.strides[-1] == 1 and typical(bytes_of(whole)) >= _LEAST_STREAMED_BYTES
    if not is_streamed or not is_fixed((pixel, *calls)) or not _shares_rows(op):
        return left, 0
    share = ceil_div(blocking.height * fixed(pixel), fixed(product(calls)))
    if share * plan.itemsize(whole.buffer) > _MOST_PREFETCHED_BYTES:
        return left, 0
    steps = (by * share * blocking.tiles for by in row_major(calls))
    shares = zip(calls, steps, strict=True)
    # Only the last line of taps is new.
    last_line = whole.extent(row_axes) - 1
    moved = left._replace(offset=left.offset + last_line)
    return moved.with_axes([*left.axes[:first_inner_axis], *shares]), share


class Grid(NamedTuple):
    """A call of the kernel covers one point."""

    operands: list[View]
    """The views of the op, and then where each call starts to prefetch. They do not move with the
    blocks, whose rows the kernel finds itself."""
    counted: tuple[int, int]
    """The axes of the blocks and of the panels."""
    prefetched: int
    """Elements of the next block's left operand, for each tile."""

    @staticmethod
    def of(op: ContractOp, blocking: Blocking) -> "Grid":
        batch_rank, row_rank, column_rank, _ = op.ranks.data
        first, last = batch_rank + row_rank, batch_rank + row_rank + column_rank - 1
        blocks = (op.loops.sizes[1] + blocking.rows - 1) // blocking.rows
        panels = ceil_div(fixed(op.loops.columns[-1]), blocking.width)

        def over_grid(view: View) -> View:
            axes, panel = view.axes, (panels, view.strides[last] * blocking.width)
            return view.with_axes([(blocks, 0), *axes[:batch_rank], *axes[first:last], panel])

        views = [over_grid(view) for view in op.over_all_loops()]
        block, *others = range(len(views[0].shape))
        # The groups of a convolution share its rows, and so their cache lines.
        row_stride = typical(op.outputs[0].strides[first - 1])
        outer = [a for a in others[:batch_rank] if typical(views[-1].strides[a]) > row_stride]
        inner = [axis for axis in others if axis not in outer]
        order = [*outer, block, *inner] if _shares_rows(op) else [*outer, *inner, block]
        views, at = [view.permuted(order) for view in views], order.index(block)
        wanted, share = _shares_of_next_block(op, blocking, views[0], at + 1)
        return Grid([*views, wanted], (at, order.index(others[-1])), share)
