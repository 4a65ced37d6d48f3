"""The remainder of floats, which is exact."""

from kina.codegen.math.notation import Lanes, fma, repeat, where


def _subtract_multiple(rest: Lanes, unit: Lanes) -> tuple[Lanes, Lanes]:
    """One step of long division, which gains as many bits as a float has.

    What a correctly rounded quotient leaves over is itself a float, so the FMA rounds nothing.
    """
    divisor = unit
    # Two raises are enough to keep any quotient finite.
    for _ in range(2):
        raised = divisor * 2.0 ** (unit.format.bias - 1)
        divisor = where(raised < abs(rest), raised, divisor)
    return fma(-(rest / divisor).rounded(), divisor, rest), unit


def _is_unfinished(rest: Lanes, unit: Lanes) -> Lanes:
    # A unit of 0 or NaN, or an infinite rest, takes one step, which gives NaN.
    return abs(rest).compare("uge", unit) & rest.equals(rest)


def remainder(x: Lanes, y: Lanes) -> Lanes:
    """With the sign of `x`, as in C's `fmod`."""
    rest, unit = repeat(_is_unfinished, _subtract_multiple, abs(x), abs(y))
    return where(rest < 0, rest + unit, rest).with_sign_of(x)
