"""F32 functions that are worked out in F64 with FMA. All but the remainder take vectors too."""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import f32, f64, i64
from xdsl.ir import SSAValue

from kina.dialects.builder import Builder

_PIECE_BITS = 29
"""So that the product of a piece and an F32 is exact in F64."""
_PIECES = 7
_INVERSE_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9
"""1/pi, times 2 to the bits of all the pieces."""

# Taylor series, highest power first.
_SIN_PI = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6, -1, -1)]
_LOG2 = [2 / math.log(2) / (2 * n + 1) for n in range(6, -1, -1)]
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(8, -1, -1)]

_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_QUOTIENT_BITS = 28
"""So that a whole quotient times an F32 is exact, and no quotient rounds up to a whole one."""


def _polynomial(e: Builder, coefficients: Sequence[float], x: SSAValue) -> SSAValue:
    total = e.constant(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        total = e("math.fma", total, x, coefficient)
    return total


def _is_odd(e: Builder, x: SSAValue) -> SSAValue:
    half = e("mulf", x, 0.5)
    return e.compare("oeq", e("subf", half, e("math.floor", half)), 0.5)


def _sine(e: Builder, x: SSAValue, phase: float) -> SSAValue:
    """sin(x + phase pi). The half turns in `x` are summed piece by piece, each modulo 2."""
    wide = e.convert("extf", x, f64)
    whole, rest = e.constant(0, wide.type), e.constant(phase, wide.type)
    for n in range(1, _PIECES + 1):
        bits = _INVERSE_PI >> _PIECE_BITS * (_PIECES - n) & (1 << _PIECE_BITS) - 1
        turns = e("mulf", wide, math.ldexp(bits, -_PIECE_BITS * n))
        turns = e("math.fma", e("math.roundeven", e("mulf", turns, 0.5)), -2, turns)
        carry = e("math.roundeven", e("addf", rest, turns))
        whole, rest = e("addf", whole, carry), e("addf", e("subf", rest, carry), turns)
    y = e("mulf", _polynomial(e, _SIN_PI, e("mulf", rest, rest)), rest)
    return e.convert("truncf", e.select(_is_odd(e, whole), e("negf", y), y), f32)


def _sin(e: Builder, x: SSAValue) -> SSAValue:
    return e.select(e.compare("oeq", x, 0), x, _sine(e, x, 0))


def _cos(e: Builder, x: SSAValue) -> SSAValue:
    return _sine(e, x, 0.5)


def _log2(e: Builder, size: SSAValue) -> SSAValue:
    """Of an F64 that was an F32 and is not negative, so that it is normal or special."""
    bits = e.convert("bitcast", size, i64)
    exponent = e("shrsi", e("subi", bits, _SQRT_HALF_BITS), 52)
    m = e.convert("bitcast", e("subi", bits, e("shli", exponent, 52)), f64)
    s = e("divf", e("subf", m, 1), e("addf", m, 1))
    y = e("math.fma", _polynomial(e, _LOG2, e("mulf", s, s)), s, e.convert("sitofp", exponent, f64))
    y = e.select(e.compare("olt", size, math.inf), y, size)
    return e.select(e.compare("oeq", size, 0), -math.inf, y)


def _exp2(e: Builder, x: SSAValue) -> SSAValue:
    """Beyond the range of F32 it is only as large or as small as that needs."""
    bounded = e.select(e.compare("olt", x, 200), x, 200)
    bounded = e.select(e.compare("ogt", bounded, -200), bounded, -200)
    whole = e("math.roundeven", bounded)
    scale = e("shli", e("addi", e.convert("fptosi", whole, i64), 1023), 52)
    y = e(
        "mulf", _polynomial(e, _EXP2, e("subf", bounded, whole)), e.convert("bitcast", scale, f64)
    )
    return e.select(e.compare("uno", x, x), x, y)


def _pow(e: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    size = e("math.absf", x)
    power = e("mulf", e.convert("extf", y, f64), _log2(e, e.convert("extf", size, f64)))
    z = e.convert("truncf", _exp2(e, power), f32)
    z = e.select(e("andi", e.compare("oeq", size, 1), e.compare("ord", y, y)), 1, z)
    z = e.select(_is_odd(e, y), e("math.copysign", z, x), z)
    is_negative = e("andi", e.compare("olt", x, 0), e.compare("ogt", x, -math.inf))
    z = e.select(e("andi", is_negative, e.compare("one", e("math.floor", y), y)), math.nan, z)
    return e.select(e("ori", e.compare("oeq", y, 0), e.compare("oeq", x, 1)), 1, z)


def _remainder(e: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    """Long division, which is exact. The ratio of two F32s is below 2^277."""
    rest, unit = (e.convert("extf", e("math.absf", each), f64) for each in (x, y))
    for shift in range(277 // _QUOTIENT_BITS * _QUOTIENT_BITS, -1, -_QUOTIENT_BITS):
        divisor = e("mulf", unit, 2.0**shift)

        def reduce(
            e: Builder, rest: SSAValue = rest, divisor: SSAValue = divisor
        ) -> list[SSAValue]:
            return [e("subf", rest, e("mulf", e("math.floor", e("divf", rest, divisor)), divisor))]

        (rest,) = e.when(e.compare("uge", rest, divisor), reduce, [rest])
    return e("math.copysign", e.convert("truncf", rest, f32), x)


WIDE_FUNCTIONS: dict[str, Callable[..., SSAValue]] = {
    "math.sin": _sin,
    "math.cos": _cos,
    "math.powf": _pow,
    "arith.remf": _remainder,
}
