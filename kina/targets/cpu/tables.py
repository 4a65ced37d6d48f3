"""The tables of `support/launch.c`, and what the CPU's other tables share."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.plan import View
from kina.sizes import CACHE_LINE_BYTES
from kina.symbolic import Size


class Dtype(IntEnum):
    """The types of element that C reads or writes."""

    F32, F16, BF16, F64, I32, I64 = range(6)

    @staticmethod
    def of(view: View) -> "Dtype":
        return Dtype[str(plan.element_of(view.buffer)).upper()]


class SizeOf(IntEnum):
    """In bytes."""

    CACHE_LINE = CACHE_LINE_BYTES
    LEAST_SHARED_COPY = 1 << 17
    """A smaller copy does not repay waking other threads."""


class Slot(IntEnum):
    """Those that are not in the array of slots."""

    NULL = -1
    TEMPORARY = -2
    """A kernel's first temporary. Its others count down from here."""


class LaunchOperand(NamedTuple):
    start: Place
    strides: Sequence[Size]
    """In bytes, for each axis of the grid."""

    @staticmethod
    def of(start: Place, view: View, rank: int) -> "LaunchOperand":
        itemsize = plan.itemsize(view.buffer)
        return LaunchOperand(start, [stride * itemsize for stride in view.strides[:rank]])

    @staticmethod
    def holding(size: Size, rank: int) -> "LaunchOperand":
        """A kernel is told a run-time size as a position that never moves."""
        return LaunchOperand(Place(Slot.NULL, size), [0] * rank)

    @staticmethod
    def counting(axis: int, rank: int) -> "LaunchOperand":
        """The position along one axis of the grid."""
        return LaunchOperand(Place(Slot.NULL), [int(each == axis) for each in range(rank)])


class LaunchTable(NamedTuple):
    grid: Sequence[Size]
    operands: Sequence[LaunchOperand]
    tile: Size = 1
    """How much of the grid's last axis one call of the kernel covers."""
    band: Size = 1
    """The same for the axis before it."""
    tasks: Size = 1
    temporary_bytes: Sequence[Size] = ()
