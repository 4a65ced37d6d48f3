"""`sin`, `cos`, `tan` and their inverses. For those three, an F32 is worked out in F64."""

import math

from kina.codegen.math import coefficients
from kina.codegen.math.notation import (
    F32,
    F64,
    Lanes,
    fma,
    narrowed,
    nearest_integer,
    polynomial,
    rarely,
    repeat,
    where,
    widened,
)
from kina.codegen.math.pairs import Pair, exact_product, exact_sum, ordered_sum

_LARGE = 2.0**40
"""Up to here, three F64s hold enough digits of pi / 2 to reduce any angle."""


def _add_turns(whole: Lanes, rest: Pair, part: Lanes) -> tuple[Lanes, Pair]:
    """Adds `part` to a count of quarter turns, modulo 4, and keeps `rest` within a half."""
    part = fma((part * 0.25).rounded(), -4, part)
    carry = (rest.high + part).rounded()
    total = exact_sum(rest.high, part)
    return whole + carry, exact_sum(total.high - carry, total.low + rest.low)


def _reduce_large(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """What `_reduce` gives, for an F64 of any size.

    It is multiplied by 2 / pi exactly, one chunk in each iteration, and whole turns are dropped.
    """
    chunks = coefficients.TWO_OVER_PI

    def step(index: Lanes, scaled: Lanes, whole: Lanes, high: Lanes, low: Lanes) -> list[Lanes]:
        chunk = index.like(chunks[0])
        for position in range(1, len(chunks)):
            chunk = where(index.equals(position), chunks[position], chunk)
        product, rest = exact_product(scaled, chunk), Pair(high, low)
        for part in product.high, product.low:
            whole, rest = _add_turns(whole, rest, part)
        return [index + 1, scaled, whole, rest.high, rest.low]

    def unfinished(index: Lanes, *_: Lanes) -> Lanes:
        return index < len(chunks)

    zero, scaled = x.like(0), x * 2.0**-coefficients.TWO_OVER_PI_SHIFT
    *_, whole, high, low = repeat(unfinished, step, zero, scaled, zero, zero, zero)
    r = Pair(high, low) * Pair.constant(coefficients.HALF_PI, x)
    return whole, r.high, r.low


def _reduce(x: Lanes) -> tuple[Lanes, Pair]:
    """The whole `n` and the `r` within pi / 4 for which `x = n pi / 2 + r`, modulo 2 pi, in F64."""
    first, second, third = coefficients.HALF_PI
    wide = widened(x)
    whole = (wide * (2 / math.pi)).rounded()
    rough = fma(whole, -first, wide)
    if x.format is F32:
        high, low = fma(whole, -second, rough), wide.like(0)
    else:
        middle = exact_product(whole, -second)
        r = exact_sum(rough, middle.high)
        high, low = r.high, fma(whole, -third, r.low + middle.low)
    whole, high, low = rarely(abs(x) > _LARGE, _reduce_large, wide, (whole, high, low))
    return whole, Pair(high, low)


def _sine_and_cosine(r: Pair) -> tuple[Pair, Pair]:
    """Of an angle within pi / 4."""
    square = r.high * r.high
    parabola = ordered_sum(r.high.like(1), square * -0.5)
    sine = fma(polynomial(coefficients.SIN[F64], square), square * r.high, r.low * parabola.high)
    cosine = fma(polynomial(coefficients.COS[F64], square), square * square, parabola.low)
    return ordered_sum(r.high, sine), ordered_sum(parabola.high, fma(-r.high, r.low, cosine))


def _rough_sine_and_cosine(r: Lanes) -> tuple[Lanes, Lanes]:
    """The same, to only a few more bits than an F32 has."""
    square = r * r
    sine = polynomial((*coefficients.SIN[F32], 1), square) * r
    return sine, polynomial((*coefficients.COS[F32], -0.5, 1), square)


def _sine_after(x: Lanes, quarter_turns: int) -> Lanes:
    whole, r = _reduce(x)
    _, n = nearest_integer(whole, 1, quarter_turns)
    if x.format is F32:
        sine, cosine = _rough_sine_and_cosine(r.high)
    else:
        sine, cosine = (each.high for each in _sine_and_cosine(r))
    y = where((n & 1).equals(0), sine, cosine)
    return narrowed(where((n & 2).equals(0), y, -y), x.format)


def sin(x: Lanes) -> Lanes:
    return where(x.equals(0), x, _sine_after(x, 0))


def cos(x: Lanes) -> Lanes:
    return _sine_after(x, 1)


def tan(x: Lanes) -> Lanes:
    whole, r = _reduce(x)
    is_even = (nearest_integer(whole, 1)[1] & 1).equals(0)
    if x.format is F32:
        s, c = _rough_sine_and_cosine(r.high)
        y = where(is_even, s, -c) / where(is_even, c, s)
    else:
        sine, cosine = _sine_and_cosine(r)
        y = sine.where(is_even, -cosine).over(cosine.where(is_even, sine))
    return where(x.equals(0), x, narrowed(y, x.format))


def atan2(y: Lanes, x: Lanes) -> Lanes:
    """The special cases are those of C's `atan2`."""
    up, across = abs(y), abs(x)
    is_steep = up > across
    ratio = where(is_steep, across, up) / where(is_steep, up, across)
    # Two zeros or two infinities have no quotient.
    ratio = where(up.equals(across), where(up.equals(0), up, 1), ratio)
    square = ratio * ratio
    angle = fma(polynomial(coefficients.ATAN[x.format], square), square * ratio, ratio)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x.bits() < 0, math.pi - angle, angle)
    return angle.with_sign_of(y)


def atan(x: Lanes) -> Lanes:
    return atan2(x, x.like(1))


def _small_arcsine(x: Lanes) -> tuple[Lanes, Lanes]:
    """Whether `abs(x)` is above a half. If so `acos(abs(x)) / 2`, and else `asin(abs(x))`."""
    size = abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), size * size)
    sine = where(is_large, square.apply("math.sqrt"), size)
    return is_large, fma(polynomial(coefficients.ASIN[x.format], square), square * sine, sine)


def asin(x: Lanes) -> Lanes:
    is_large, angle = _small_arcsine(x)
    return where(is_large, fma(angle, -2, math.pi / 2), angle).with_sign_of(x)


def acos(x: Lanes) -> Lanes:
    is_large, angle = _small_arcsine(x)
    near_an_end = where(x < 0, fma(angle, -2, math.pi), angle + angle)
    return where(is_large, near_an_end, math.pi / 2 - angle.with_sign_of(x))
