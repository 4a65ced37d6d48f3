"""`exp`, and the functions that are made of it."""

import math

from kina.codegen.math import coefficients
from kina.codegen.math.notation import (
    F32,
    Lanes,
    fma,
    nearest_integer,
    polynomial,
    power_of_two,
    where,
)


def _split(x: Lanes, low: Lanes | None = None) -> tuple[Lanes, Lanes]:
    """The integer `n` and the small `p` for which `exp(x + low) = 2^n (1 + p)`."""
    whole, n = nearest_integer(x, 1 / math.log(2))
    ln2_high, ln2_low = coefficients.LN2[x.format]
    r = fma(whole, -ln2_low, fma(whole, -ln2_high, x))
    r = r if low is None else r + low
    return n, fma(polynomial(coefficients.EXP[x.format], r), r * r, r)


def _overflows_at(x: Lanes) -> float:
    return math.ceil((x.format.bias + 1) * math.log(2))


def _saturates_at(x: Lanes) -> float:
    """Beyond this, `exp(-x)` is lost beside 1."""
    return math.ceil((x.format.fraction_bits + 3) * math.log(2))


def exp(x: Lanes, low: Lanes | None = None) -> Lanes:
    """`low` extends the precision of `x`."""
    # Two factors reach both the subnormals and infinity. At the lower bound both are 0, so a
    # masked score makes no subnormal on its way, which would cost a hundred cycles.
    n, p = _split(x.at_most(_overflows_at(x)).at_least(-2 * x.format.bias * math.log(2)), low)
    half = n >> 1
    scale = power_of_two(half)
    return fma(p, scale, scale) * power_of_two(n - half)


def expm1(x: Lanes) -> Lanes:
    # Half of the result is worked out, because the last 2^n before overflow is not a float.
    n, p = _split(x.at_most(_overflows_at(x)).at_least(-_saturates_at(x)))
    scale = power_of_two(n - 1)
    half = fma(p, scale, scale - 0.5)
    return where(abs(x) < 2.0 ** -(x.format.fraction_bits + 2), x, half + half)


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(_saturates_at(x) / 2)
    n, p = _split(size + size)
    scale = power_of_two(n)
    grown = fma(p, scale, scale - 1)
    return (grown / (grown + 2)).with_sign_of(x)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(4 if x.format is F32 else 6)
    near = fma(polynomial(coefficients.ERF_NEAR[x.format], size * size), size, size)
    n, p = _split(polynomial(coefficients.ERF_FAR[x.format], size - 1))
    scale = power_of_two(n)
    return where(size > 1, 1 - fma(p, scale, scale), near).with_sign_of(x)
