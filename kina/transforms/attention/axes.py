"""Follows a value back through broadcasts, transposes and reshapes, keeping track of its axes."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.dialects.reshaping import Factor, regrouped, row_major
from kina.symbolic import Size, divides
from kina.transforms.editing import inverse_permutation
from kina.transforms.labelled import Labelled
from kina.transforms.terms import Term, Terms


class Role(Enum):
    """What an axis counts. All the leading axes are one `BATCH`, in row-major order."""

    BATCH = auto()
    QUERY = auto()
    KEY = auto()
    FEATURE = auto()


class Digit(NamedTuple):
    """`position // unit % size`, of the position along `role`. Only `BATCH` has several digits."""

    role: Role
    size: Size
    unit: Size = 1

    @property
    def span(self) -> Size:
        """The unit of the digit above."""
        return self.unit * self.size


Axis = tuple[Digit, ...]
"""The digits that index an axis, most significant first. An axis of size 1 has none."""


def whole(role: Role, size: Size) -> Axis:
    return (Digit(role, size),) if size != 1 else ()


class Indexed(NamedTuple):
    """A value, and how attention's positions index each of its axes."""

    value: SSAValue
    axes: tuple[Axis, ...]

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def roles(self) -> set[Role]:
        return {digit.role for digit in self.digits}

    def beside(self, value: SSAValue) -> "Indexed":
        """Another value of the same shape, such as an operand of an elementwise op."""
        return Indexed(value, self.axes)

    def behind_views(self) -> "Indexed":
        indexed = self
        while (axes := _source_axes(indexed)) is not None:
            view = indexed.value.owner
            assert isinstance(view, k.TensorOp)
            indexed = Indexed(view.operands[0], axes)
        return indexed

    def behind_casts(self, rounding: bool) -> "Indexed":
        """Looks through views, and casts from a half type to F32. With `rounding`, to one too."""
        indexed = self.behind_views()
        while isinstance(cast := indexed.value.owner, k.CastOp):
            old, new = k.Tensor.of(cast.x).dtype, cast.type.dtype
            rounds = new.is_half and (old.is_half or old is k.DType.F32)
            if not ((old.is_half and new is k.DType.F32) or (rounding and rounds)):
                break
            indexed = indexed.beside(cast.x).behind_views()
        return indexed

    def arranged(self, digits: Sequence[Digit], emit: Terms) -> Term:
        """The value with an axis for each of `digits`, of size 1 where it does not vary."""
        own = [part for digit in self.digits for part in digits if _covers(digit, part)]
        return Labelled.of(emit.term(self.value), own).arranged([[digit] for digit in digits])


def batch_axes(shape: k.Shape) -> tuple[Axis, ...]:
    axes = zip(shape, row_major(shape), strict=True)
    return tuple((Digit(Role.BATCH, size, unit),) if size != 1 else () for size, unit in axes)


def common_batch(values: Iterable[Indexed], size: Size) -> list[Digit] | None:
    """The fewest digits of a batch of `size` that tell every value's apart, if there are such."""
    shape = (size,)
    for digit in (d for indexed in values for d in indexed.digits if d.role is Role.BATCH):
        if not divides(digit.span, size):
            return None
        groups = regrouped(shape, (size // digit.span, digit.size, digit.unit))
        if groups is None:
            return None
        shape = tuple(factor.size for group in groups for factor in group)
    return [digit for axis in batch_axes(shape) for digit in axis]


def _covers(digit: Digit, part: Digit) -> bool:
    is_above = divides(digit.unit, part.unit)
    return part.role is digit.role and is_above and divides(part.span, digit.span)


def _source_axes(indexed: Indexed) -> tuple[Axis, ...] | None:
    """The axes of the operand of the view that made `indexed`, if they can be followed."""
    match view := indexed.value.owner:
        case k.BroadcastOp():
            shape = k.Tensor.of(view.x).shape
            kept = indexed.axes[len(indexed.axes) - len(shape) :]
            return tuple(axis if size != 1 else () for axis, size in zip(kept, shape, strict=True))
        case k.TransposeOp():
            return tuple(indexed.axes[axis] for axis in inverse_permutation(view))
        case k.ReshapeOp():
            return _regrouped(indexed.digits, k.Tensor.of(view.x).shape)
        case _:
            return None


def _regrouped(digits: Sequence[Digit], shape: k.Shape) -> tuple[Axis, ...] | None:
    merged: list[Digit] = []
    for digit in digits:
        if merged and merged[-1].role is digit.role and merged[-1].unit == digit.span:
            digit = digit._replace(size=merged.pop().size * digit.size)
        merged.append(digit)
    if (groups := regrouped([digit.size for digit in merged], shape)) is None:
        return None

    def part(digit: Digit, factor: Factor) -> Digit:
        return Digit(digit.role, factor.size, digit.unit * factor.step)

    axes = tuple(tuple(part(merged[f.axis], f) for f in group) for group in groups)
    is_whole = (digit.role is Role.BATCH or digit in merged for axis in axes for digit in axis)
    return axes if all(is_whole) else None
