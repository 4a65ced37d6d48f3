"""`exp`, and the functions that are made of it."""

import math

from kina.codegen.math import coefficients
from kina.codegen.math.notation import F32, Lanes, fma, nearest_integer, polynomial, where
from kina.codegen.math.pairs import Pair, exact_sum, ordered_sum


def _split(x: Lanes, offset: int) -> tuple[Lanes, Lanes]:
    """For `exp(x) = 2^n (1 + p)`: `n + offset` in the low bits of an integer, and the small `p`."""
    whole, n = nearest_integer(x, 1 / math.log(2), offset)
    ln2_high, ln2_low = coefficients.LN2[x.format]
    r = fma(whole, -ln2_low, fma(whole, -ln2_high, x))
    return n, fma(polynomial(coefficients.EXP[x.format], r), r * r, r)


def _power_of_two(biased: Lanes) -> Lanes:
    return (biased << biased.format.fraction_bits).as_float()


def _overflows_at(x: Lanes) -> float:
    return math.ceil((x.format.bias + 1) * math.log(2))


def _saturates_at(x: Lanes) -> float:
    """Beyond this, `exp(-x)` is lost beside 1."""
    return math.ceil((x.format.fraction_bits + 3) * math.log(2))


def _clamped(x: Lanes) -> Lanes:
    return x.at_most(_overflows_at(x)).at_least(-2 * x.format.bias * math.log(2))


def _two_factors(twice_biased: Lanes) -> tuple[Lanes, Lanes]:
    """A power of two, as a product that reaches both the subnormals and infinity.

    At the lower bound of `_clamped` both factors are 0, so a masked score makes no subnormal on
    its way, which would cost a hundred cycles.
    """
    half = twice_biased >> 1
    return _power_of_two(half), _power_of_two(twice_biased - half)


def exp(x: Lanes) -> Lanes:
    n, p = _split(_clamped(x), 2 * x.format.bias)
    first, second = _two_factors(n)
    return fma(p, first, first) * second


def exp_of_nonpositive(x: Lanes) -> Lanes:
    """For a softmax, which needs no upper bound. It gives 0 where `exp` gives a subnormal."""
    n, p = _split(x, x.format.bias)
    power = _power_of_two(n)
    return where(x < (1 - x.format.bias) * math.log(2), 0, fma(p, power, power))


def precise_exp(x: Pair) -> Lanes:
    """Close enough before its one rounding that a result which is a float comes out exactly."""
    high = _clamped(x.high)
    whole, n = nearest_integer(high, 1 / math.log(2), 2 * high.format.bias)
    ln2_high, ln2_low = coefficients.LN2[high.format]
    low = where(high.equals(x.high), x.low, 0)
    r = exact_sum(fma(whole, -ln2_high, high), fma(whole, -ln2_low, low))
    line = ordered_sum(high.like(1), r.high)
    curve = polynomial(coefficients.EXP[high.format], r.high)
    rest = fma(curve, r.high * r.high, fma(r.low, line.high, line.low))
    first, second = _two_factors(n)
    return (line.high + rest) * first * second


def expm1(x: Lanes) -> Lanes:
    # Half of the result is worked out, because the last 2^n before overflow is not a float.
    n, p = _split(x.at_most(_overflows_at(x)).at_least(-_saturates_at(x)), x.format.bias - 1)
    scale = _power_of_two(n)
    half = fma(p, scale, scale - 0.5)
    return where(abs(x) < 2.0 ** -(x.format.fraction_bits + 2), x, half + half)


def _half_exp(size: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """For `exp(size) / 2 = first * second * (1 + p)`: the two powers of two, and `p`."""
    n, p = _split(size.at_most(_overflows_at(size) + 1), 2 * size.format.bias - 1)
    return *_two_factors(n), p


def sinh(x: Lanes) -> Lanes:
    size = abs(x)
    first, second, p = _half_exp(size)
    scale = first * second
    half = fma(p, scale, scale - 0.5)  # of `expm1(size)`, which does not cancel near 0
    y = where(size > _saturates_at(x), fma(p, first, first) * second, half + half / fma(half, 2, 1))
    return where(size < 2.0**-x.format.fraction_bits, x, y.with_sign_of(x))


def cosh(x: Lanes) -> Lanes:
    first, second, p = _half_exp(abs(x))
    half = fma(p, first, first) * second
    return half + x.like(0.25) / half


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(_saturates_at(x) / 2)
    n, p = _split(size + size, x.format.bias)
    scale = _power_of_two(n)
    grown = fma(p, scale, scale - 1)
    return (grown / (grown + 2)).with_sign_of(x)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(4 if x.format is F32 else 6)
    near = fma(polynomial(coefficients.ERF_NEAR[x.format], size * size), size, size)
    n, p = _split(polynomial(coefficients.ERF_FAR[x.format], size - 1), x.format.bias)
    scale = _power_of_two(n)
    return where(size > 1, 1 - fma(p, scale, scale), near).with_sign_of(x)


def erfc(x: Lanes) -> Lanes:
    """For a positive `x` it is `t exp(-x^2 + s Q(s))`, where `t = 2 / (2 + x)` and `s = 1 - t`."""
    size = abs(x).at_most(coefficients.ERFC_VANISHES[x.format])
    half = size * 0.5
    t = x.like(1) / (half + 1)
    s = 1 - t
    slope = polynomial(coefficients.ERFC[x.format], 0.5 - t)
    # What the rounding of `t` costs the result, in which `Q` is about -1.3.
    lost = fma(-t, half, s) * fma(t, 1.3, 1)
    # The exponential would magnify a rounding of the square, so that is reduced inside an FMA.
    # `headroom` keeps the power of two normal where the result is not.
    headroom = 64
    exponent = fma(-size, size, s * slope)
    whole, n = nearest_integer(exponent, 1 / math.log(2), x.format.bias + headroom)
    ln2_high, ln2_low = coefficients.LN2[x.format]
    r = fma(s, slope, fma(-size, size, whole * -ln2_high)) + fma(whole, -ln2_low, lost)
    p = fma(polynomial(coefficients.EXP[x.format], r), r * r, r)
    scale = t * _power_of_two(n)
    y = fma(p, scale, scale) * 2.0**-headroom
    return where(x < 0, 2 - y, y)
