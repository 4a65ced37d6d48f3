"""The derivatives of the ops that are not linear.

A rule scales `t` by the derivative of the result `y` in one operand. That is the same step in both
modes: `t` is the operand's tangent going forward, and the result's cotangent going back.
"""

import math
from collections.abc import Callable

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.transforms.ad.cotangents import wide
from kina.transforms.terms import Term, where

Unary = Callable[[Term, Term, Term], Term]
Binary = Callable[[Term, Term, Term, Term], Term]

FLAT = (k.FloorOp, k.CeilOp, k.SignOp, k.StopGradientOp)
"""Ops whose derivative is 0 everywhere."""


def _pow_in_base(t: Term, y: Term, a: Term, b: Term) -> Term:
    if b.number in (0, 1):
        return t if b.number else t.like(0)
    if b.number is not None:
        return t * ((a if b.number == 2 else a.apply(k.PowOp, b.number - 1)) * b)
    # With b = 0 the derivative is 0 * a ** -1, which must be 0 also where 1 / a is not finite.
    invertible = a.like(1).apply(k.DivOp, a).apply(k.AbsOp).apply(k.LtOp, math.inf)
    base = where(b.apply(k.NeOp, 0).apply(k.OrOp, invertible), a, 1)
    return t * (base.apply(k.PowOp, b - 1) * b)


def _pow_in_exponent(t: Term, y: Term, a: Term, b: Term) -> Term:
    at_zero = a.equals(0)
    return t * (where(at_zero, 0, y) * where(at_zero, 1, a).apply(k.LogOp))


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
    k.RsqrtOp: lambda t, y, x: t * (y * -0.5 * y * y),
    k.ExpOp: lambda t, y, x: t * y,
    k.Expm1Op: lambda t, y, x: t * x.apply(k.ExpOp),
    k.LogOp: lambda t, y, x: t / x,
    k.Log1pOp: lambda t, y, x: t / (x + 1),
    k.SinOp: lambda t, y, x: t * x.apply(k.CosOp),
    k.CosOp: lambda t, y, x: -t * x.apply(k.SinOp),
    k.TanhOp: lambda t, y, x: t * ((1 - y) * (y + 1)),
    k.ErfOp: lambda t, y, x: t * ((-x * x).apply(k.ExpOp) * (2 / math.sqrt(math.pi))),
    k.SigmoidOp: lambda t, y, x: t * (y * (1 - y)),
}

BINARY: dict[type[Operation], tuple[Binary, Binary]] = {
    k.AddOp: (lambda t, y, a, b: t, lambda t, y, a, b: t),
    k.SubOp: (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    k.MulOp: (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    k.DivOp: (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t / b * y)),
    k.RemOp: (lambda t, y, a, b: t, _rem_in_divisor),
    k.PowOp: (_pow_in_base, _pow_in_exponent),
    k.MaximumOp: _unless_beaten(k.LtOp),
    k.MinimumOp: _unless_beaten(k.GtOp),
}


def scale(op: k.UniformOp | k.WhereOp, operand: int, t: Term) -> Term:
    """`t` times the derivative of `op` in the operand at that position."""
    y, *operands = map(t.emit.term, (op.results[0], *op.operands))
    if isinstance(op, k.WhereOp):
        return where(operands[0], t, 0) if operand == 1 else where(operands[0], 0, t)
    if isinstance(op, k.UnaryOp):
        return UNARY[type(op)](t, y, *operands)
    return BINARY[type(op)][operand](t, y, *operands)


def winners(op: k.MaxOp | k.MinOp, x: Term) -> tuple[Term, Term]:
    """1 where `x` equals its extreme and 0 elsewhere, and how many elements share each extreme.

    Both are in the wide type, since a count can be more than a half type holds.
    """
    extreme = x.emit.term(op.result).spread(op.axes.data, x.type.shape)
    mask = x.equals(extreme).cast(wide(x.type).dtype)
    return mask, mask.sum(op.axes.data)
