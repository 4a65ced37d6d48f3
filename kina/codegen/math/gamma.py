"""`lgamma`. Upstream has no such op, so the lowering writes this definition in its place."""

import math

from kina.codegen.math import coefficients
from kina.codegen.math.notation import Lanes, fma, narrowed, polynomial, where, widened

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
"""Those of even index, from 2."""
STIRLING_FROM = 10
"""From here, Stirling's series with these numbers is right to the last bit of an F64."""


def _stirling(x: Lanes, log: Lanes) -> Lanes:
    terms = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(BERNOULLI, 1)]
    inverse = x.like(1) / x
    rest = fma(polynomial(terms[::-1], inverse * inverse), inverse, math.log(2 * math.pi) / 2 - 0.5)
    return fma(x - 0.5, log - 1, rest)


def _of_positive(x: Lanes) -> Lanes:
    """A small `x` is moved to between 0.5 and 2.5, by `gamma(x + 1) = x gamma(x)`."""
    moved, product = x, x.like(1)
    for _ in range(2, STIRLING_FROM):
        is_above = moved > 2.5
        moved = where(is_above, moved - 1, moved)
        product = where(is_above, product * moved, product)
    is_tiny, is_large = x < 0.5, x > STIRLING_FROM
    log = where(is_tiny | is_large, x, product).apply("math.log")
    # The zeros at 1 and 2 are factors, so the result is accurate beside them.
    past_one = where(is_tiny, x, moved - 1)
    curve = polynomial(coefficients.LGAMMA, past_one - 0.5)
    near = fma(past_one * (past_one - 1), curve, where(is_tiny, -log, log))
    return where(is_large, _stirling(x, log), near)


def lgamma(x: Lanes) -> Lanes:
    """An F32 is worked out in F64."""
    size = abs(widened(x))
    positive = _of_positive(size)
    sine = (abs(size - size.rounded()) * math.pi).apply("math.sin")
    reflected = -(sine * (size * (1 / math.pi))).apply("math.log") - positive
    # Near 0 it is `-log(abs(x))` on either side, and every large float is a pole.
    y = where(x < -(2.0**-60), where(size > 2.0**52, math.inf, reflected), positive)
    return narrowed(y, x.format)
