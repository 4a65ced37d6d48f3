"""Arithmetic on run-time sizes: when it gives a size, and when a condition can be a requirement.

A fixed build computes with exact integers and with doubles. A size is made only where the two are
sure to agree, so `floor(n / 49 * 49)`, which is 0 for `n = 1`, stays a formula.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kina import symbolic
from kina.dialects import kina as k
from kina.dialects.kina.types import INTEGERS
from kina.frontend.elaborate.requirements import Requirements
from kina.frontend.elaborate.values import Formula, Operand
from kina.frontend.stack import recursive
from kina.symbolic import Polynomial, Size

Op = type[k.UniformOp]

ROUNDINGS = (k.FloorOp, k.CeilOp, k.RoundOp)
_KEEP_INTEGERS = (
    k.NegOp, k.AbsOp, k.SignOp, k.AddOp, k.SubOp, k.MulOp, k.RemOp, k.MaximumOp, k.MinimumOp,
)  # fmt: skip

_HIGHEST_POWER = 16
_FINEST_DENOMINATOR = 2**10
"""Fractions this coarse are exact in a double, and far apart beside its rounding errors."""


def magnitude(facts: Requirements, a: Size) -> Size:
    return facts.maximum(a, -a)


def floor_divide(facts: Requirements, a: Size, b: Size) -> Size:
    if facts.simplifies(b):
        return a // b
    return -a // -b if facts.holds(-b) else (a * b) // (b * b)


def remainder(facts: Requirements, a: Size, b: Size) -> Size:
    """It has the sign of `a`."""
    divisor = magnitude(facts, b)
    return facts.maximum(a, 0) % divisor - facts.maximum(-a, 0) % divisor


def on_sizes(facts: Requirements, op: Op, operands: Sequence[Size]) -> Size | None:
    """The result of `op`, if it is a size for every value of the operands."""
    match op, *operands:
        case k.FloorOp | k.CeilOp | k.RoundOp, a:
            return a
        case k.NegOp, a:
            return -a
        case k.AbsOp, a:
            return magnitude(facts, a)
        case k.SignOp, a:
            return facts.maximum(facts.minimum(a, 1), -1)
        case k.AddOp, a, b:
            return a + b
        case k.SubOp, a, b:
            return a - b
        case k.MulOp, a, b:
            return a * b
        case k.DivOp, a, b:
            quotient = floor_divide(facts, a, b)
            is_exact = facts.holds(a - quotient * b) and facts.holds(quotient * b - a)
            return quotient if is_exact else None
        case k.RemOp, a, b:
            return remainder(facts, a, b)
        case k.MaximumOp, a, b:
            return facts.maximum(a, b)
        case k.MinimumOp, a, b:
            return facts.minimum(a, b)
        case k.PowOp, a, int(b) if 0 <= b <= _HIGHEST_POWER:
            return symbolic.product([a] * b)
        case k.ShiftLeftOp, a, int(b) if b < 63:
            return a * (1 << b)
        case k.ShiftRightOp, a, int(b):
            return a // (1 << min(b, 62))
        case (k.BitAndOp, a, int(b)) | (k.BitAndOp, int(b), a) if b >= 0 and b & (b + 1) == 0:
            return a % (b + 1) if b < 2**62 else None
        case _:
            return None


@recursive
def as_size(
    facts: Requirements, number: Operand, require_zero: Callable[[Size], None]
) -> Size | None:
    """`number` as a size, which it is only if each of its divisions is exact."""
    if not isinstance(number, Formula):
        return None if isinstance(number, float | bool) else number
    operands: list[Size] = []
    for operand in number.operands:
        if number.op in ROUNDINGS or (size := as_size(facts, operand, require_zero)) is None:
            return None
        operands.append(size)
    if number.op is not k.DivOp:
        return on_sizes(facts, number.op, operands)
    a, b = operands
    quotient = floor_divide(facts, a, b)
    require_zero(a - quotient * b)
    return quotient


@recursive
def is_integer(number: Operand, *, if_exact: bool = False) -> bool:
    """Whether a fixed build has an integer here: always, or else `if_exact` are its divisions."""
    if not isinstance(number, Formula):
        return not isinstance(number, float | bool)
    if number.op in ROUNDINGS or number.op.DTYPES == INTEGERS:
        return True
    keeps = number.op in _KEEP_INTEGERS or (if_exact and number.op is k.DivOp)
    return keeps and all(is_integer(operand, if_exact=if_exact) for operand in number.operands)


class Fraction(NamedTuple):
    numerator: Size
    denominator: Size
    """Positive."""
    is_exact: bool
    """Otherwise the double is rounded, too little to pass an exact fraction."""


@recursive
def as_fraction(facts: Requirements, number: Operand) -> Fraction | None:
    if isinstance(number, float):
        if not math.isfinite(number):
            return None
        top, bottom = number.as_integer_ratio()
        return Fraction(top, bottom, True) if bottom <= _FINEST_DENOMINATOR else None
    if not isinstance(number, Formula):
        return Fraction(number, 1, True)
    match number.op, *(as_fraction(facts, operand) for operand in number.operands):
        case k.NegOp, Fraction(a, b, is_exact):
            return Fraction(-a, b, is_exact)
        case k.AddOp | k.SubOp, Fraction(a, b, left), Fraction(c, d, right) if left or right:
            c = c if number.op is k.AddOp else -c
            return _fraction(facts, a * d + c * b, b * d, left and right)
        case k.MulOp, Fraction(a, b, True), Fraction(c, d, True):
            return _fraction(facts, a * c, b * d, True)
        case k.DivOp, Fraction(a, b, True), Fraction(c, d, True):
            return _fraction(facts, a * d, b * c, True)
        case _:
            return None


def _fraction(facts: Requirements, top: Size, bottom: Size, is_exact: bool) -> Fraction:
    if not facts.simplifies(bottom):
        top, bottom = (-top, -bottom) if facts.holds(-bottom) else (top * bottom, bottom * bottom)
    is_binary = isinstance(bottom, int) and bottom > 0 and _FINEST_DENOMINATOR % bottom == 0
    return Fraction(top, bottom, is_exact and is_binary)


def rounded(facts: Requirements, op: Op, number: Operand) -> Size | None:
    """The `floor` or the `ceil` of a fraction."""
    if op not in (k.FloorOp, k.CeilOp) or (fraction := as_fraction(facts, number)) is None:
        return None
    top, bottom, _ = fraction
    return (top if op is k.FloorOp else top + bottom - 1) // bottom


def _difference(facts: Requirements, a: Operand, b: Operand) -> Size | None:
    """A size with the sign of `a - b`."""
    if isinstance(a, Polynomial) and isinstance(b, float) and not math.isnan(b):
        return int(-math.copysign(1, b)) if math.isinf(b) else 2 * a - math.floor(b) - math.ceil(b)
    if isinstance(a, float) and isinstance(b, Polynomial):
        return None if (opposite := _difference(facts, b, a)) is None else -opposite
    left, right = as_fraction(facts, a), as_fraction(facts, b)
    if not left or not right or not (left.is_exact or right.is_exact):
        return None
    return left.numerator * right.denominator - right.numerator * left.denominator


@recursive
def margin_of(facts: Requirements, condition: Operand) -> Size | None:
    """A size that is 0 or more just when `condition` holds, if there is one."""
    if not isinstance(condition, Formula):
        return 0 if condition else -1
    op, operands = condition.op, condition.operands
    if issubclass(op, k.ComparisonOp):
        if (difference := _difference(facts, *operands)) is None:
            return None
        equal = symbolic.minimum(difference, -difference)
        margins: dict[Op, Size] = {
            k.GeOp: difference,
            k.GtOp: difference - 1,
            k.LeOp: -difference,
            k.LtOp: -difference - 1,
            k.EqOp: equal,
            k.NeOp: -equal - 1,
        }
        return margins[op]
    match op, *(margin_of(facts, operand) for operand in operands):
        case k.NotOp, int() | Polynomial() as a:
            return -a - 1
        case _, int() | Polynomial() as a, int() | Polynomial() as b:
            return symbolic.minimum(a, b) if op is k.AndOp else symbolic.maximum(a, b)
        case _:
            return None


def zeros_of(facts: Requirements, condition: Operand) -> Iterator[Size]:
    """The sizes that are 0 if `condition` holds."""
    pending = [(condition, True)]
    while pending:
        part, holds = pending.pop()
        if not isinstance(part, Formula):
            continue
        if part.op is k.NotOp:
            pending.append((part.operands[0], not holds))
        elif part.op is (k.AndOp if holds else k.OrOp):
            pending += [(operand, holds) for operand in reversed(part.operands)]
        elif part.op is (k.EqOp if holds else k.NeOp):
            yield _difference(facts, *part.operands) or 0
