"""Recognises a softmax over the keys, in the ways that people write one.

It must subtract the row's maximum. One that does not can overflow, and so means something else.
"""

import math
from typing import NamedTuple

from kina.dialects import kina as k
from kina.transforms.attention.axes import Placed, Role


class Softmax(NamedTuple):
    scores: Placed
    zero_if_masked: bool


def _source(placed: Placed) -> Placed:
    return placed.behind_casts(rounding=True)


def _operands(placed: Placed, kind: type[k.ElementwiseOp]) -> list[Placed]:
    """The operands of the op that made `placed`, or none if it is of another kind."""
    op = placed.value.owner
    return [_source(placed.beside(x)) for x in op.operands] if isinstance(op, kind) else []


def quotient(placed: Placed) -> tuple[Placed, Placed] | None:
    """The `a` and `b` of `a / b`, `a * (1 / b)` or `(1 / b) * a`."""
    placed = _source(placed)
    if sides := _operands(placed, k.DivOp):
        return sides[0], sides[1]
    factors = _operands(placed, k.MulOp)
    for numerator, reciprocal in zip(factors, reversed(factors), strict=True):
        if (sides := _operands(reciprocal, k.DivOp)) and k.number_of(sides[0].value) == 1:
            return numerator, sides[1]
    return None


def _reduces(statistic: Placed, kind: type[k.ReduceOp], rows: Placed) -> bool:
    """Whether `statistic` is that reduction of `rows` over the keys, with each row in its place."""
    op = statistic.value.owner
    if not isinstance(op, kind) or len(op.axes.data) != 1:
        return False
    (axis,), keys = op.axes.data, tuple(d for d in rows.digits if d.role is Role.KEY)
    if k.Tensor.of(op.x).shape[axis] != math.prod(digit.size for digit in keys):
        return False
    reduced = _source(Placed(op.x, (*statistic.axes[:axis], keys, *statistic.axes[axis:])))
    return rows in (reduced, _unfrozen(reduced) if kind is k.MaxOp else reduced)


def _unfrozen(peak: Placed) -> Placed:
    """The shift changes no softmax, so it does not matter whether it has a gradient."""
    while inner := _operands(peak, k.StopGradientOp):
        peak = inner[0]
    return peak


def _unguarded(statistic: Placed, if_masked: float) -> tuple[Placed, bool]:
    """The `x` of `where(x == if_masked, c, x)`, and whether there was such a guard."""
    if parts := _operands(statistic, k.WhereOp):
        condition, on_true, on_false = parts
        for kind, stand_in, x in (k.EqOp, on_true, on_false), (k.NeOp, on_false, on_true):
            sides, number = _operands(condition, kind), k.number_of(stand_in.value)
            others = [k.number_of(side.value) for side in sides if side != x]
            harmless = number is not None and math.isfinite(number) and number != if_masked
            if others == [if_masked] and harmless:
                return x, True
    return statistic, False


def _shifted(difference: Placed) -> Softmax | None:
    """Matches `scores - max(scores)`."""
    if not (sides := _operands(difference, k.SubOp)):
        return None
    scores, peak = sides
    peak, guarded = _unguarded(_unfrozen(peak), -math.inf)
    return Softmax(scores, guarded) if _reduces(_unfrozen(peak), k.MaxOp, scores) else None


def of_quotient(exponentials: Placed, total: Placed) -> Softmax | None:
    """Matches `exp(shifted)` over its sum."""
    exponentials = _source(exponentials)
    total, guarded = _unguarded(total, 0)
    powers = _operands(exponentials, k.ExpOp)
    if not powers or not _reduces(total, k.SumOp, exponentials):
        return None
    found = _shifted(powers[0])
    return found and Softmax(found.scores, found.zero_if_masked and guarded)


def _of_logarithm(weights: Placed) -> Softmax | None:
    """Matches `exp(shifted - log(sum(exp(shifted))))`."""
    powers = _operands(_source(weights), k.ExpOp)
    sides = powers and _operands(powers[0], k.SubOp)
    totals = sides and _operands(sides[1], k.LogOp)
    if not totals or not isinstance(total := totals[0].value.owner, k.SumOp):
        return None
    exponentials = sides[0].beside(total.x)
    if k.Tensor.of(total.x).shape != k.Tensor.of(sides[0].value).shape:
        return None
    if _operands(exponentials, k.ExpOp) != [sides[0]]:
        return None
    return of_quotient(exponentials, totals[0])


def of_weights(weights: Placed) -> Softmax | None:
    parts = quotient(weights)
    return of_quotient(*parts) if parts else _of_logarithm(weights)
