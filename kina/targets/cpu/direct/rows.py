"""Where the rows of one block are. A row is a pixel, so a block runs over several lines."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from kina.dialects.builder import INDEX, Builder
from kina.symbolic import Polynomial, Size, product
from kina.targets.cpu.direct.blocking import Blocking
from kina.targets.cpu.lanes import Lanes, linear
from kina.targets.cpu.small.elements import Cursor, digits_of, lanes_for, on_stack

_AT_ONCE = 4
"""Offsets in one store."""

Strides = tuple[Size, ...]


class KernelSizes(NamedTuple):
    arguments: Mapping[Polynomial, SSAValue]

    def value(self, size: Size) -> SSAValue | int:
        return size if isinstance(size, int) else self.arguments[size]

    def offset(self, e: Builder, digits: Sequence[SSAValue], strides: Sequence[Size]) -> SSAValue:
        return linear(e, list(zip(digits, map(self.value, strides), strict=False)))


class BlockRows:
    """A table of offsets for each of `strides`. The first are the left operand's."""

    def __init__(
        self,
        e: Builder,
        blocking: Blocking,
        shape: Sequence[Size],
        strides: Sequence[Strides],
        sizes: KernelSizes,
        block: SSAValue,
    ):
        self._shape, self._sizes = shape, sizes
        self._left, self._height = strides[0], blocking.height
        room = blocking.rows + max(lanes_for(blocking.height), _AT_ONCE)
        self._tables = {
            each: on_stack(e, i64, room) for each in dict.fromkeys(strides) if any(each)
        }
        first = e("muli", block, blocking.rows)
        self.count = e("minui", e("subi", sizes.value(product(shape)), first), blocking.rows)
        self._fill_tables(e, first)
        if table := self._tables.get(self._left):  # a last tile repeats the last row
            last = table.moved(e, e("subi", self.count, 1)).load(e)
            table.moved(e, self.count).store(e, e.splat(last, lanes_for(blocking.height)))

    def _fill_tables(self, e: Builder, first: SSAValue) -> None:
        """A line of the image at a time. A store may pass its end, and the next corrects that."""
        shape = [self._sizes.value(size) for size in self._shape]

        def line(e: Builder, done: Sequence[SSAValue]) -> list[SSAValue]:
            digits = digits_of(e, e("addi", first, done[0]), shape)
            length = e("minui", e("subi", shape[-1], digits[-1]), e("subi", self.count, done[0]))

            def store(e: Builder, row: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
                at = [*digits[:-1], e("addi", digits[-1], row)]
                for strides, table in self._tables.items():
                    steps = Lanes(e, _AT_ONCE, None).counting(self._sizes.value(strides[-1]))
                    start = e.splat(self._sizes.offset(e, at, strides), _AT_ONCE)
                    offsets = e.convert("index_cast", e("addi", start, steps), i64)
                    table.moved(e, e("addi", done[0], row)).store(e, offsets)
                return []

            e.loop(length, store, step=_AT_ONCE)
            return [e("addi", done[0], length)]

        e.while_(lambda e, done: e.compare("ult", done[0], self.count), line, [e.constant(0)])

    def at(self, e: Builder, start: Cursor, strides: Strides, row: SSAValue) -> Cursor:
        if not (table := self._tables.get(strides)):
            return start
        return start.moved(e, e.convert("index_cast", table.moved(e, row).load(e), INDEX))

    def of_left_tile(self, e: Builder, start: Cursor, first: SSAValue) -> list[Cursor]:
        """If no tile passes the end of a line, one address serves all of its rows."""
        length, stride, rows = 1, self._left[-1], range(self._height)
        for size, step in zip(self._shape[::-1], self._left[::-1], strict=True):
            if not (isinstance(size, int) and isinstance(stride, int) and step == stride * length):
                break
            if (length := length * size) % self._height == 0:
                return [self.at(e, start, self._left, first).moved(e, n * stride) for n in rows]
        return [self.at(e, start, self._left, e("addi", first, n)) for n in rows]
