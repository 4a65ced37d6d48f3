"""Follows axes through a reshape.

A reshape keeps the row-major order of elements, in which an axis is a size and a stride. Whether
it can be followed is a matter of which sizes divide which, and only `factors` asks that.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Factor(NamedTuple):
    """`size` positions of `axis`, which are `step` apart."""

    axis: int
    size: int
    step: int


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense tensor. An axis of size 1 has stride 0."""
    strides: list[int] = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride if size > 1 else 0)
        stride *= size
    return tuple(reversed(strides))


def coordinates(position: int, shape: Sequence[int]) -> list[int]:
    pairs = zip(shape, row_major(shape), strict=True)
    return [position // stride % size if stride else 0 for size, stride in pairs]


def factors(size: int, stride: int, shape: Sequence[int]) -> list[Factor] | None:
    """The axes of `shape` that `size` elements, `stride` apart, run along, outermost first.

    None if they pass from one axis to the next unevenly.
    """
    found: list[Factor] = []
    for axis, unit in reversed(list(enumerate(row_major(shape)))):
        end = unit * shape[axis]
        if size > 1 and 0 < stride < end:
            count = size if (size - 1) * stride < end else end // stride
            if stride % unit or (count < size and (end % stride or size % count)):
                return None
            found.insert(0, Factor(axis, count, stride // unit))
            size, stride = size // count, end
    return found


def regrouped(old: Sequence[int], new: Sequence[int]) -> list[list[Factor]] | None:
    """For each axis of `new`, the factors of the axes of `old` that it is made of."""
    found = [factors(size, stride, old) for size, stride in zip(new, row_major(new), strict=True)]
    return None if None in found else [group or [] for group in found]
