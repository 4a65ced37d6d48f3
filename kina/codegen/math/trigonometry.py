"""`sin`, `cos`, `tan` and `atan2`. An F32 is worked out in F64, and rounded."""

import math

from kina.codegen.math import coefficients
from kina.codegen.math.notation import (
    Lanes,
    fma,
    narrowed,
    nearest_integer,
    polynomial,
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


def _reduce_large(x: Lanes) -> tuple[Lanes, Pair]:
    """`x` in quarter turns, whole and left over, where it is large, and 0 elsewhere.

    It is multiplied by 2 / pi exactly, one piece in each iteration, and whole turns are dropped.
    """
    pieces = coefficients.TWO_OVER_PI

    def step(index: Lanes, scaled: Lanes, whole: Lanes, high: Lanes, low: Lanes) -> list[Lanes]:
        piece = index.like(pieces[0])
        for position in range(1, len(pieces)):
            piece = where(index.equals(position), pieces[position], piece)
        product, rest = exact_product(scaled, piece), Pair(high, low)
        for part in product.high, product.low:
            whole, rest = _add_turns(whole, rest, part)
        return [index + 1, scaled, whole, rest.high, rest.low]

    def unfinished(index: Lanes, *_: Lanes) -> Lanes:
        return index < len(pieces)

    zero = x.like(0)
    first = where(abs(x) > _LARGE, zero, len(pieces))
    scaled = where(abs(x) > _LARGE, x, zero) * 2.0**-coefficients.TWO_OVER_PI_SHIFT
    *_, whole, high, low = repeat(unfinished, step, first, scaled, zero, zero, zero)
    return whole, Pair(high, low)


def _reduce(x: Lanes) -> tuple[Lanes, Pair]:
    """The integer `n` and the `r` within pi / 4 for which `x = n pi / 2 + r`, modulo 2 pi."""
    first, second, third = coefficients.HALF_PI
    whole = (x * (2 / math.pi)).rounded()
    middle = exact_product(whole, -second)
    near = exact_sum(fma(whole, -first, x), middle.high)
    near = Pair(near.high, fma(whole, -third, near.low + middle.low))

    large_whole, turns = _reduce_large(x)
    is_large = abs(x) > _LARGE
    _, n = nearest_integer(where(is_large, large_whole, whole), 1)
    return n, (turns * Pair.constant(coefficients.HALF_PI, x)).where(is_large, near)


def _sine_and_cosine(r: Pair) -> tuple[Pair, Pair]:
    """Of an angle within pi / 4."""
    square = r.high * r.high
    parabola = ordered_sum(r.high.like(1), square * -0.5)
    sine = fma(polynomial(coefficients.SIN, square), square * r.high, r.low * parabola.high)
    cosine = fma(polynomial(coefficients.COS, square), square * square, parabola.low)
    return ordered_sum(r.high, sine), ordered_sum(parabola.high, fma(-r.high, r.low, cosine))


def _sine_after(x: Lanes, quarter_turns: int) -> Lanes:
    n, r = _reduce(widened(x))
    n += quarter_turns
    sine, cosine = _sine_and_cosine(r)
    y = where((n & 1).equals(0), sine.high, cosine.high)
    return narrowed(where((n & 2).equals(0), y, -y), x.format)


def sin(x: Lanes) -> Lanes:
    return where(x.equals(0), x, _sine_after(x, 0))


def cos(x: Lanes) -> Lanes:
    return _sine_after(x, 1)


def tan(x: Lanes) -> Lanes:
    n, r = _reduce(widened(x))
    sine, cosine = _sine_and_cosine(r)
    is_even = (n & 1).equals(0)
    y = sine.where(is_even, -cosine).over(cosine.where(is_even, sine))
    return where(x.equals(0), x, narrowed(y, x.format))


def atan2(y: Lanes, x: Lanes) -> Lanes:
    """The special cases are those of C's `atan2`."""
    up, across = abs(widened(y)), abs(widened(x))
    is_steep = up > across
    ratio = where(is_steep, across, up) / where(is_steep, up, across)
    # Two zeros or two infinities have no quotient.
    ratio = where(up.equals(across), where(up.equals(0), up, 1), ratio)
    square = ratio * ratio
    angle = fma(polynomial(coefficients.ATAN, square), square * ratio, ratio)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(widened(x).bits() < 0, math.pi - angle, angle)
    return narrowed(angle, x.format).with_sign_of(y)
