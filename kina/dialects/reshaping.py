"""Follows axes through a reshape.

A reshape keeps the row-major order of elements, in which an axis is a size and a stride. Whether
it can be followed is a matter of which sizes divide which, and only `factors` asks that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kina.symbolic import Size, at_most, divides, less, long_division


class Factor(NamedTuple):
    """`size` positions of `axis`, which are `step` apart."""

    axis: int
    size: Size
    step: Size


def may_move(size: Size) -> bool:
    """Whether an axis needs a stride. One of a run-time size does, though that may be 0 or 1."""
    return not isinstance(size, int) or size > 1


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The strides of a dense tensor. An axis of size 1 has stride 0."""
    strides: list[Size] = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride if may_move(size) else 0)
        stride *= size
    return tuple(reversed(strides))


def row_and_column(position: Size, width: Size) -> tuple[Size, Size]:
    """Like `divmod`, but a run-time column is only not negative: it may pass the width."""
    if isinstance(position, int) and isinstance(width, int):
        return divmod(position, width)
    row, column = long_division(position, width)
    if at_most(0, column):
        return row, column
    return (row - 1, column + width) if at_most(0, column + width) else (0, position)


def coordinates(position: Size, shape: Sequence[Size]) -> list[Size]:
    """In a tensor with elements. Run-time ones are right where they turn out to be in range."""
    found: list[Size] = []
    for size in reversed(shape[1:]):
        position, column = row_and_column(position, size)
        found.append(column)
    return [position, *reversed(found)] if shape else []


def factors(size: Size, stride: Size, shape: Sequence[Size]) -> list[Factor] | None:
    """The axes of `shape` that `size` elements, `stride` apart, run along, outermost first.

    None unless they provably pass from one axis to the next evenly. They must lie within `shape`.
    """
    axes = [axis for axis, unit in enumerate(row_major(shape)) if unit]
    found: list[Factor] = []
    step = stride
    for axis in reversed(axes):
        length = shape[axis]
        if not may_move(size) or step == 0:
            break
        if axis == axes[0] or less((size - 1) * step, length) or divides(size * step, length):
            return [Factor(axis, size, step), *found]
        if divides(length, step):
            step //= length
        elif divides(step, length) and divides(count := length // step, size):
            found.insert(0, Factor(axis, count, step))
            size, step = size // count, 1
        else:
            return None
    return found


def regrouped(old: Sequence[Size], new: Sequence[Size]) -> list[list[Factor]] | None:
    """For each axis of `new`, the factors of the axes of `old` that it is made of."""
    found = [factors(size, stride, old) for size, stride in zip(new, row_major(new), strict=True)]
    return None if None in found else [group or [] for group in found]
