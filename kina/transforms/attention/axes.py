"""Follows a value back through broadcasts, transposes and reshapes, keeping track of its axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k

Emit = Callable[[k.TensorOp], SSAValue]


class Role(Enum):
    """What an axis counts. All the leading axes are one `BATCH`, in row-major order."""

    BATCH = auto()
    QUERY = auto()
    KEY = auto()
    FEATURE = auto()


class Digit(NamedTuple):
    """`position // unit % size`, of the position along `role`. Only `BATCH` has several digits."""

    role: Role
    size: int
    unit: int = 1


Axis = tuple[Digit, ...]
"""The digits that index an axis, most significant first. An axis of size 1 has none."""


def whole(role: Role, size: int) -> Axis:
    return (Digit(role, size),) if size > 1 else ()


class Placed(NamedTuple):
    """A value, and how attention's positions index each of its axes."""

    value: SSAValue
    axes: tuple[Axis, ...]

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def roles(self) -> set[Role]:
        return {digit.role for digit in self.digits}

    def beside(self, value: SSAValue) -> "Placed":
        """Another value of the same shape, such as an operand of an elementwise op."""
        return Placed(value, self.axes)

    def behind_views(self) -> "Placed":
        placed = self
        while (axes := _source_axes(placed)) is not None:
            view = placed.value.owner
            assert isinstance(view, k.TensorOp)
            placed = Placed(view.operands[0], axes)
        return placed

    def behind_casts(self, rounding: bool) -> "Placed":
        """Looks through views, and casts from a half type to F32. With `rounding`, to one too."""
        placed = self.behind_views()
        while isinstance(cast := placed.value.owner, k.CastOp):
            old, new = k.Tensor.of(cast.x).dtype, cast.type.dtype
            rounds = new.is_half and (old.is_half or old is k.DType.F32)
            if not ((old.is_half and new is k.DType.F32) or (rounding and rounds)):
                break
            placed = placed.beside(cast.x).behind_views()
        return placed

    def arranged(self, digits: Sequence[Digit], emit: Emit) -> SSAValue:
        """The value with an axis for each of `digits`, of size 1 where it does not vary."""
        own = [part for digit in self.digits for part in digits if _covers(digit, part)]
        value = reshape(self.value, [digit.size for digit in own], emit)
        order = [own.index(digit) for digit in digits if digit in own]
        if order != sorted(order):
            value = emit(k.TransposeOp(value, order))
        return reshape(value, [digit.size if digit in own else 1 for digit in digits], emit)


def reshape(value: SSAValue, shape: Sequence[int], emit: Emit) -> SSAValue:
    return value if k.Tensor.of(value).shape == tuple(shape) else emit(k.ReshapeOp(value, shape))


def batch_axes(shape: k.Shape) -> tuple[Axis, ...]:
    return tuple(
        (Digit(Role.BATCH, size, math.prod(shape[axis + 1 :])),) if size > 1 else ()
        for axis, size in enumerate(shape)
    )


def common_batch(values: Iterable[Placed]) -> list[Digit] | None:
    """The fewest digits of the batch that tell every value's apart, if there are such."""
    digits = [d for placed in values for d in placed.digits if d.role is Role.BATCH]
    cuts = sorted({cut for d in digits for cut in (d.unit, d.unit * d.size)}, reverse=True)
    if any(high % low for high, low in pairwise(cuts)):
        return None
    return [Digit(Role.BATCH, high // low, low) for high, low in pairwise(cuts)]


def _covers(digit: Digit, part: Digit) -> bool:
    return part.role is digit.role and digit.unit <= part.unit < digit.unit * digit.size


def _source_axes(placed: Placed) -> tuple[Axis, ...] | None:
    """The axes of the operand of the view that made `placed`, if one did and they can be told."""
    match view := placed.value.owner:
        case k.BroadcastOp():
            shape = k.Tensor.of(view.x).shape
            kept = placed.axes[len(placed.axes) - len(shape) :]
            return tuple(axis if size > 1 else () for axis, size in zip(kept, shape, strict=True))
        case k.TransposeOp():
            order = view.permutation.data
            return tuple(placed.axes[order.index(axis)] for axis in range(len(order)))
        case k.ReshapeOp():
            return _regrouped(placed.digits, k.Tensor.of(view.x).shape)
        case _:
            return None


def _regrouped(digits: Sequence[Digit], shape: k.Shape) -> tuple[Axis, ...] | None:
    left: list[Digit] = []
    for digit in digits:
        if left and left[-1].role is digit.role and left[-1].unit == digit.unit * digit.size:
            digit = digit._replace(size=left.pop().size * digit.size)
        left.append(digit)
    axes: list[Axis] = []
    for size in shape:
        axis: list[Digit] = []
        while size > 1:
            digit = left.pop(0)
            if size % digit.size:
                if digit.size % size or digit.role is not Role.BATCH:
                    return None
                left.insert(0, rest := digit._replace(size=digit.size // size))
                digit = Digit(Role.BATCH, size, rest.unit * rest.size)
            axis.append(digit)
            size //= digit.size
        axes.append(tuple(axis))
    return tuple(axes)
