"""Recognises a softmax over the keys, in the ways that people write one.

It must subtract the row's maximum. One that does not can overflow, and so means something else.
"""

import math
from typing import NamedTuple

from kina.dialects import kina as k
from kina.symbolic import product
from kina.transforms.attention.axes import Indexed, Role


class Softmax(NamedTuple):
    scores: Indexed
    zero_if_masked: bool


def _source(indexed: Indexed) -> Indexed:
    return indexed.behind_casts(rounding=True)


def _operands(indexed: Indexed, kind: type[k.ElementwiseOp]) -> list[Indexed]:
    """The operands of the op that made `indexed`, or none if it is of another kind."""
    op = indexed.value.owner
    return [_source(indexed.beside(x)) for x in op.operands] if isinstance(op, kind) else []


def quotient(indexed: Indexed) -> tuple[Indexed, Indexed] | None:
    """The `a` and `b` of `a / b`, `a * (1 / b)` or `(1 / b) * a`."""
    indexed = _source(indexed)
    if operands := _operands(indexed, k.DivOp):
        return operands[0], operands[1]
    factors = _operands(indexed, k.MulOp)
    for numerator, reciprocal in zip(factors, reversed(factors), strict=True):
        if (operands := _operands(reciprocal, k.DivOp)) and k.number_of(operands[0].value) == 1:
            return numerator, operands[1]
    return None


def _reduces(statistic: Indexed, kind: type[k.ReduceOp], rows: Indexed) -> bool:
    """Whether `statistic` is that reduction of `rows` over the keys, with each row in its place."""
    op = statistic.value.owner
    if not isinstance(op, kind) or len(op.axes.data) != 1:
        return False
    (axis,), keys = op.axes.data, tuple(d for d in rows.digits if d.role is Role.KEY)
    if k.Tensor.of(op.x).shape[axis] != product(digit.size for digit in keys):
        return False
    reduced = _source(Indexed(op.x, (*statistic.axes[:axis], keys, *statistic.axes[axis:])))
    return rows in (reduced, _unfrozen(reduced) if kind is k.MaxOp else reduced)


def _unfrozen(peak: Indexed) -> Indexed:
    """The shift changes no softmax, so it does not matter whether it has a gradient."""
    while inner := _operands(peak, k.StopGradientOp):
        peak = inner[0]
    return peak


def _unguarded(statistic: Indexed, if_masked: float) -> tuple[Indexed, bool]:
    """The `x` of `where(x == if_masked, c, x)`, and whether there was such a guard."""
    if parts := _operands(statistic, k.WhereOp):
        condition, on_true, on_false = parts
        for kind, stand_in, x in (k.EqOp, on_true, on_false), (k.NeOp, on_false, on_true):
            operands, number = _operands(condition, kind), k.number_of(stand_in.value)
            others = [k.number_of(operand.value) for operand in operands if operand != x]
            harmless = number is not None and math.isfinite(number) and number != if_masked
            if others == [if_masked] and harmless:
                return x, True
    return statistic, False


def _shifted(difference: Indexed) -> Softmax | None:
    """Matches `scores - max(scores)`."""
    if not (operands := _operands(difference, k.SubOp)):
        return None
    scores, peak = operands
    peak, guarded = _unguarded(_unfrozen(peak), -math.inf)
    return Softmax(scores, guarded) if _reduces(_unfrozen(peak), k.MaxOp, scores) else None


def of_quotient(exponentials: Indexed, total: Indexed) -> Softmax | None:
    """Matches `exp(shifted)` over its sum."""
    exponentials = _source(exponentials)
    total, guarded = _unguarded(total, 0)
    powers = _operands(exponentials, k.ExpOp)
    if not powers or not _reduces(total, k.SumOp, exponentials):
        return None
    found = _shifted(powers[0])
    return found and Softmax(found.scores, found.zero_if_masked and guarded)


def _of_logarithm(weights: Indexed) -> Softmax | None:
    """Matches `exp(shifted - log(sum(exp(shifted))))`."""
    powers = _operands(_source(weights), k.ExpOp)
    operands = powers and _operands(powers[0], k.SubOp)
    totals = operands and _operands(operands[1], k.LogOp)
    if not totals or not isinstance(total := totals[0].value.owner, k.SumOp):
        return None
    exponentials = operands[0].beside(total.x)
    if k.Tensor.of(total.x).shape != k.Tensor.of(operands[0].value).shape:
        return None
    if _operands(exponentials, k.ExpOp) != [operands[0]]:
        return None
    return of_quotient(exponentials, totals[0])


def of_weights(weights: Indexed) -> Softmax | None:
    parts = quotient(weights)
    return of_quotient(*parts) if parts else _of_logarithm(weights)
