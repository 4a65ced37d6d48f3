"""The derivatives of the ops that are not linear.

A rule scales `t` by the derivative of the result `y` in one operand. That is the same step in both
modes: `t` is the operand's tangent going forward, and the result's cotangent going back.

A rule that has several factors applies them in an order in which no partial product overflows
unless the whole does. `tests/hard/test_derivative_errors.py` measures each rule, to second order.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.transforms.ad.digamma import digamma
from kina.transforms.ad.sums import wide
from kina.transforms.terms import Term, where

Unary = Callable[[Term, Term, Term], Term]
Binary = Callable[[Term, Term, Term, Term], Term]

FLAT = (k.FloorOp, k.CeilOp, k.RoundOp, k.SignOp, k.StopGradientOp)
"""Ops whose derivative is 0 everywhere."""


def _is_regular(x: Term) -> Term:
    """Where `x` is neither 0, infinite nor NaN."""
    return x.apply(k.NeOp, 0).apply(k.AndOp, x.apply(k.AbsOp).apply(k.LtOp, math.inf))


def _pow_in_base(t: Term, y: Term, a: Term, b: Term) -> Term:
    # Below 1/2, `b - 1` is rounded and the power magnifies that, so `y / a` stands in for it.
    if b.number in (0, 1):
        return t if b.number else t.like(0)
    if b.number is not None and b.number >= 0.5:
        return t * ((a if b.number == 2 else a.apply(k.PowOp, b.number - 1)) * b)
    if b.number is not None and b.number < 0:
        return t * (y * b) / a
    divides = b.apply(k.LtOp, 0.5).apply(k.AndOp, _is_regular(a))
    # With b = 0 the derivative is 0 for any base, even where a ** -1 is not finite.
    base = where(divides.apply(k.OrOp, b.apply(k.NeOp, 0)), a, 1)
    scaled = t * (base.apply(k.PowOp, where(divides, b, b - 1)) * b)
    return where(divides, where(divides, scaled, 0) / where(divides, a, 1), scaled)


def _pow_in_exponent(t: Term, y: Term, a: Term, b: Term) -> Term:
    flat = a.equals(0).apply(k.OrOp, y.equals(0).apply(k.AndOp, a.equals(math.inf)))
    return t * (where(flat, 0, y) * where(flat, 1, a).apply(k.LogOp))


def _over_squared_radius(t: Term, numerator: Term, other: Term) -> Term:
    """`t * numerator / (numerator^2 + other^2)`, which is 0 at the origin and at infinity."""
    size = numerator.apply(k.AbsOp).apply(k.MaximumOp, other.apply(k.AbsOp))
    flat = size.equals(0).apply(k.OrOp, size.equals(math.inf))
    # Any unit gives the same value, and in this one neither square overflows.
    unit = where(flat, 1, size).apply(k.StopGradientOp)
    u, v = where(flat, 0, numerator) / unit, where(flat, 1, other) / unit
    return t * (u / (u * u + v * v)) / unit


def _asin(t: Term, y: Term, x: Term) -> Term:
    # The factors do not cancel near 1, and the square has a derivative that does not near 0.
    is_small = x.apply(k.AbsOp).apply(k.LtOp, 0.5)
    return t / where(is_small, 1 - x * x, (1 - x) * (x + 1)).apply(k.SqrtOp)


def _atan(t: Term, y: Term, x: Term) -> Term:
    # Beyond 1 it is written in 1 / x, whose square cannot overflow.
    is_large = x.apply(k.AbsOp).apply(k.GtOp, 1)
    inverse = x.like(1) / where(is_large, x, 1)
    small = where(is_large, inverse, x)
    return t * (inverse / (small * small + 1)) * inverse


def _erf(t: Term, y: Term, x: Term) -> Term:
    # The bell is 0 long before 100, and beyond that its own derivative could be infinity times 0.
    x = where(x.apply(k.AbsOp).apply(k.GtOp, 100), 100, x)
    return t * ((-x * x).apply(k.ExpOp) * (2 / math.sqrt(math.pi)))


def _rem_in_divisor(t: Term, y: Term, a: Term, b: Term) -> Term:
    # a / b may round up to a whole number, so the quotient is recovered from the remainder.
    return -t * ((a - y) / b + 0.5).apply(k.FloorOp)


def _unless_beaten(beaten: type[k.ComparisonOp]) -> tuple[Binary, Binary]:
    """The rules of `maximum` or `minimum`, whose equal operands share evenly."""

    def share(t: Term, own: Term, other: Term) -> Term:
        return where(own.apply(beaten, other), 0, where(own.equals(other), t * 0.5, t))

    return lambda t, y, a, b: share(t, a, b), lambda t, y, a, b: share(t, b, a)


UNARY: dict[type[Operation], Unary] = {
    k.NegOp: lambda t, y, x: -t,
    k.AbsOp: lambda t, y, x: t * x.apply(k.SignOp),
    k.SqrtOp: lambda t, y, x: t / (y + y),
    k.RsqrtOp: lambda t, y, x: t * (y * -0.5) / x,
    k.ExpOp: lambda t, y, x: t * y,
    k.Expm1Op: lambda t, y, x: t * x.apply(k.ExpOp),
    k.LogOp: lambda t, y, x: t / x,
    k.Log1pOp: lambda t, y, x: t / (x + 1),
    k.Log2Op: lambda t, y, x: t * (1 / math.log(2)) / x,
    k.SinOp: lambda t, y, x: t * x.apply(k.CosOp),
    k.CosOp: lambda t, y, x: -t * x.apply(k.SinOp),
    k.TanOp: lambda t, y, x: t * (y * y + 1),
    k.AsinOp: _asin,
    k.AcosOp: lambda t, y, x: _asin(-t, y, x),
    k.AtanOp: _atan,
    k.SinhOp: lambda t, y, x: t * x.apply(k.CoshOp),
    k.CoshOp: lambda t, y, x: t * x.apply(k.SinhOp),
    k.TanhOp: lambda t, y, x: t * (1 - y * y),
    k.ErfOp: _erf,
    k.ErfcOp: lambda t, y, x: _erf(-t, y, x),
    k.LgammaOp: lambda t, y, x: t * digamma(x),
    k.SigmoidOp: lambda t, y, x: t * x.apply(k.SigmoidDerivativeOp),
    k.SigmoidDerivativeOp: lambda t, y, x: t * y * (x * -0.5).apply(k.TanhOp),
}

BINARY: dict[type[Operation], tuple[Binary, Binary]] = {
    k.AddOp: (lambda t, y, a, b: t, lambda t, y, a, b: t),
    k.SubOp: (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    k.MulOp: (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    k.DivOp: (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t * y) / b),
    k.RemOp: (lambda t, y, a, b: t, _rem_in_divisor),
    k.PowOp: (_pow_in_base, _pow_in_exponent),
    k.Atan2Op: (
        lambda t, y, a, b: _over_squared_radius(t, b, a),
        lambda t, y, a, b: _over_squared_radius(-t, a, b),
    ),
    k.MaximumOp: _unless_beaten(k.LtOp),
    k.MinimumOp: _unless_beaten(k.GtOp),
}

FOR_HALF_TYPES: dict[type[Operation], Unary] = {
    **UNARY,
    # `1 - y * y` cancels as `y` nears 1. It saves nothing here, since `y` is worked out again.
    k.TanhOp: lambda t, y, x: t * ((x + x).apply(k.SigmoidDerivativeOp) * 4),
}


_ROUND_ONCE = (k.NegOp, k.AbsOp, k.AddOp, k.SubOp, k.MulOp, k.WhereOp)
"""Ops whose rule for one operand rounds at most once, so that it gains nothing from F32."""


def scale(op: k.UniformOp | k.WhereOp, operand: int, t: Term) -> Term:
    """`t` times the derivative of `op` in the operand at that position."""
    return tangent(op, [(operand, t)])


def tangent(op: k.UniformOp | k.WhereOp, varying: Sequence[tuple[int, Term]]) -> Term:
    """The sum of `scale` over some operands. A half type is worked out in F32, and rounded once."""
    emit, dtype = varying[0][1].emit, op.type.dtype
    y, *operands = map(emit.term, (op.result, *op.operands))
    rounds_once = isinstance(op, _ROUND_ONCE) and (len(varying) == 1 or type(op) is not k.MulOp)
    if dtype.is_half and not rounds_once:
        assert isinstance(op, k.UniformOp)
        operands = [_in_f32(operand) for operand in operands]
        y = operands[0].apply(type(op), *operands[1:])
        varying = [(position, _in_f32(t)) for position, t in varying]
    return reduce(add, (_apply_rule(op, *part, y, operands) for part in varying)).cast(dtype)


def _in_f32(term: Term) -> Term:
    if term.number is None:
        return term.cast(k.DType.F32)
    return term.emit.full(wide(term.type), term.number)


def _apply_rule(op: Operation, position: int, t: Term, y: Term, operands: Sequence[Term]) -> Term:
    if isinstance(op, k.WhereOp):
        return where(operands[0], t, 0) if position == 1 else where(operands[0], 0, t)
    if isinstance(op, k.UnaryOp):
        rules = FOR_HALF_TYPES if op.type.dtype.is_half else UNARY
        return rules[type(op)](t, y, *operands)
    return BINARY[type(op)][position](t, y, *operands)


def winners(op: k.MaxOp | k.MinOp, x: Term) -> tuple[Term, Term]:
    """Where `x` equals its extreme, and how many elements share each extreme.

    The count is in the wide type, since it can be more than a half type holds.
    """
    mask = x.equals(x.emit.term(op.result).spread(op.axes.data, x.type.shape))
    return mask, mask.cast(wide(x.type).dtype).sum(op.axes.data)
