"""Loads and stores tiles of the plan's views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.plan import View
from kina.symbolic import Size, all_fixed, fixed
from kina.targets.cuda.operands import device_offsets, start_of
from kina.targets.cuda.tile.builder import TileBuilder, element_of

LONGEST_AXIS = 1 << 30
"""Positions count in 32 bits. The margin is for tiles that overhang."""


class Positions(NamedTuple):
    """Positions along `rank` axes of a view, which count as one axis in row-major order."""

    rank: int
    numbers: SSAValue
    """A scalar, or a tile that varies along one of its own axes."""
    mask: SSAValue | None = None
    """Which of them exist, unless all do."""


def positions(
    b: TileBuilder,
    shape: Sequence[Size],
    first: SSAValue | int,
    count: int,
    axis: int,
    rank: int = 2,
) -> Positions:
    """`count` of them from `first`, a multiple of that, along `axis` of a tile of that rank."""
    index, size = b("addi", b.range(count, axis, rank), first), math.prod(all_fixed(shape))
    return Positions(len(shape), index, b.compare("slt", index, size) if size % count else None)


def merged_axes(view: View, first: int, last: int) -> list[tuple[int, int]]:
    """The sizes and strides of as few axes as will do for those in `[first, last)`."""
    (merged,) = plan.coalesced([view.with_axes(view.axes[first:last])])
    return [(fixed(size), fixed(stride)) for size, stride in merged.axes]


def _offset(
    b: TileBuilder, axes: Sequence[tuple[int, int]], index: SSAValue, is_wide: bool
) -> SSAValue | None:
    total, unit = None, 1
    for number, (size, stride) in reversed(list(enumerate(axes))):
        if stride:
            along = b("divsi", index, unit)
            along = b("remsi", along, size) if number else along
            term = b("muli", b.resize(along, i64 if is_wide else i32), stride)
            total = term if total is None else b("addi", total, term)
        unit *= size
    return total


def _offsets(
    b: TileBuilder, view: View, at: Sequence[Positions]
) -> list[tuple[SSAValue, SSAValue | None]]:
    """An offset and a mask for each of `at` along which the view moves."""
    found: list[tuple[SSAValue, SSAValue | None]] = []
    first, is_wide = 0, fixed(view.offset * plan.is_positions(view.buffer) + view.extent()) >= 2**31
    for rank, index, mask in at:
        if offset := _offset(b, merged_axes(view, first, first + rank), index, is_wide):
            found.append((offset, mask))
        first += rank
    return found


class Memory:
    """The parameters of a kernel, by the addresses that they stand for."""

    def __init__(self, parameters: dict[View, SSAValue]):
        self._parameters = parameters

    def start(self, b: TileBuilder, view: View) -> SSAValue:
        """A pointer to the first element of `view`."""
        pointer = self._parameters[start_of(view)]
        for source, stride in device_offsets(view):
            pointer = b.advance(pointer, b("muli", self._index(b, source), stride))
        return pointer

    def _pointers(
        self, b: TileBuilder, view: View, at: Sequence[Positions]
    ) -> tuple[SSAValue, SSAValue | None]:
        pointer, offsets = self.start(b, view), _offsets(b, view, at)
        for offset, _ in offsets:
            pointer = b.advance(pointer, offset)
        return pointer, b.both(*(mask for _, mask in offsets))

    def load(self, b: TileBuilder, view: View, at: Sequence[Positions]) -> SSAValue:
        """It has size 1 along what `view` repeats, and may hold anything where no position is."""
        if not plan.is_positions(view.buffer):
            return b.load(*self._pointers(b, view, at))
        total = b.constant(fixed(view.offset), i64)
        for term, _ in _offsets(b, view, at):
            total = b("addi", total, b.resize(term, i64))
        return total

    def load_to_update(self, b: TileBuilder, view: View, at: Sequence[Positions]) -> SSAValue:
        """Reads only what `store` would write, since other blocks may be writing the rest."""
        pointer, _ = self._pointers(b, view, at)
        return b.load(pointer, b.both(*(each.mask for each in at)))

    def _index(self, b: TileBuilder, source: View) -> SSAValue:
        return b.once(source, lambda: as_unsigned(b, b.load(self.start(b, source))))

    def store(self, b: TileBuilder, view: View, at: Sequence[Positions], value: SSAValue) -> None:
        pointer, _ = self._pointers(b, view, at)
        b.store(pointer, value, b.both(*(each.mask for each in at)))

    def gather(
        self, b: TileBuilder, table: View, indices: Sequence[SSAValue], mask: SSAValue | None
    ) -> SSAValue:
        pointer = self.start(b, table)
        for index, stride in zip(indices, all_fixed(table.strides), strict=True):
            pointer = b.advance(pointer, b("muli", index, stride)) if stride else pointer
        return b.load(pointer, mask)


def as_unsigned(b: TileBuilder, index: SSAValue) -> SSAValue:
    """A checked index of any integer type, as an `i64`."""
    return index if element_of(index) == i64 else b.convert("extui", index, i64)
