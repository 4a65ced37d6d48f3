"""The derivative of `lgamma`. It is made of ordinary ops, so it has derivatives of every order."""

import math
from functools import reduce
from operator import add

from kina.codegen.math.gamma import BERNOULLI, STIRLING_FROM
from kina.dialects import kina as k
from kina.transforms.terms import Term, where


def _asymptotic(x: Term) -> Term:
    inverse = x.like(1) / x
    square = inverse * inverse
    terms = [number / (2 * n) for n, number in enumerate(BERNOULLI, 1)]
    series = reduce(lambda total, term: (total + term) * square, terms[-2::-1], square * terms[-1])
    return x.apply(k.LogOp) - (inverse * 0.5 + series)


def _of_positive(x: Term) -> Term:
    """A small `x` is moved up, by `digamma(x) = digamma(x + 1) - 1 / x`."""
    is_small = x.apply(k.LtOp, STIRLING_FROM)
    steps = reduce(add, (x.like(1) / (x + n) for n in reversed(range(STIRLING_FROM))))
    return _asymptotic(where(is_small, x + STIRLING_FROM, x)) - where(is_small, steps, 0)


def digamma(x: Term) -> Term:
    """It is worked out in F64, since its terms cancel near its zeros."""
    wide = x.cast(k.DType.F64)
    is_negative = wide.apply(k.LtOp, 0)
    fraction = where(is_negative, wide - wide.apply(k.RoundOp), 0.25)
    angle = fraction * math.pi
    reflection = angle.apply(k.CosOp) * math.pi / angle.apply(k.SinOp)
    positive = _of_positive(where(is_negative, 1 - wide, wide))
    # The two sides of a pole go opposite ways.
    reflected = (positive - reflection) * where(fraction.equals(0), wide.like(math.nan), 1)
    return where(is_negative, reflected, positive).cast(x.type.dtype)
