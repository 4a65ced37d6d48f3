"""F32 math functions in `arith`, with no branches, on scalars or on vectors.

Each polynomial is a near-minimax fit, highest power first. `docs/numerics.md` has the errors.
"""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue

from kina.dialects.builder import Builder, Operand

# (expm1(r) - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.001395048, 0.008368889, 0.041666206, 0.16666518, 0.5)
# (log1p(m) - m) / m^2 for 1 + m between sqrt(1/2) and sqrt(2)
_LOG = (
    *(-0.07824934, 0.13006899, -0.13209184, 0.14163186, -0.16611075),
    *(0.20003027, -0.25001526, 0.33333308, -0.49999988),
)
# erf(x) / x - 1 in x^2, for x < 1
_ERF_NEAR = (
    7.889109e-05,
    -0.0008020838,
    0.005189535,
    -0.026854444,
    0.112836,
    -0.37612626,
    0.12837917,
)
# log(erfc(x)) / x for 1 <= x <= 4
_ERF_FAR = (
    -1.4134354e-05,
    0.0003523373,
    -0.0037646808,
    0.024025552,
    -0.10654915,
    -0.63495827,
    -1.1286972,
)

# ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, which then stands in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3


class F32Math:
    def __init__(self, e: Builder, has_fma: bool):
        self._e, self._has_fma = e, has_fma

    def _fma(self, a: Operand, b: Operand, c: Operand) -> SSAValue:
        e = self._e
        return e("math.fma", a, b, c) if self._has_fma else e("addf", e("mulf", a, b), c)

    def _polynomial(self, coefficients: Sequence[float], x: SSAValue) -> SSAValue:
        total = self._fma(x, coefficients[0], coefficients[1])
        for coefficient in coefficients[2:]:
            total = self._fma(total, x, coefficient)
        return total

    def _clamp(self, x: SSAValue, predicate: str, bound: float) -> SSAValue:
        """`bound` where `x` is beyond it. NaN passes through."""
        return self._e.select(self._e.compare(predicate, x, bound), bound, x)

    def _power_of_two(self, exponent: SSAValue) -> SSAValue:
        e = self._e
        return e.convert("bitcast", e("shli", e("addi", exponent, 127), 23), f32)

    def _split(self, x: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The integer `n` and the small `p` with `exp(x) = 2^n (1 + p)`."""
        e = self._e
        shifted = self._fma(x, 1 / math.log(2), _ROUNDER)
        n = e("subf", shifted, _ROUNDER)
        r = self._fma(n, -_LN2_LOW, self._fma(n, -_LN2_HIGH, x))
        p = self._fma(self._polynomial(_EXP, r), e("mulf", r, r), r)
        return e("subi", e.convert("bitcast", shifted, i32), _ROUNDER_BITS), p

    def exp(self, x: SSAValue) -> SSAValue:
        # Two factors reach both the subnormals and infinity. At the lower bound both are 0, so a
        # masked score makes no subnormal on its way, which would cost a hundred cycles.
        e = self._e
        n, p = self._split(self._clamp(self._clamp(x, "ogt", 89), "olt", -176.1))
        half = e("shrsi", n, 1)
        scale = self._power_of_two(half)
        return e("mulf", self._fma(p, scale, scale), self._power_of_two(e("subi", n, half)))

    def _expm1_in_range(self, x: SSAValue) -> SSAValue:
        n, p = self._split(x)
        scale = self._power_of_two(n)
        return self._fma(p, scale, self._e("subf", scale, 1))

    def expm1(self, x: SSAValue) -> SSAValue:
        e = self._e
        near = self._expm1_in_range(self._clamp(self._clamp(x, "ogt", 20), "olt", -20))
        return e("math.copysign", e.select(e.compare("ogt", x, 20), self.exp(x), near), x)

    def tanh(self, x: SSAValue) -> SSAValue:
        e = self._e
        size = self._clamp(e("math.absf", x), "ogt", 10)
        grown = self._expm1_in_range(e("addf", size, size))
        return e("math.copysign", e("divf", grown, e("addf", grown, 2)), x)

    def log(self, x: SSAValue) -> SSAValue:
        e = self._e
        subnormal = e.compare("olt", x, 2.0**-126)
        bits = e.convert("bitcast", e.select(subnormal, e("mulf", x, 2.0**23), x), i32)
        exponent = e("shrsi", e("subi", bits, _SQRT_HALF_BITS), 23)
        m = e("subf", e.convert("bitcast", e("subi", bits, e("shli", exponent, 23)), f32), 1)
        n = e.convert("sitofp", e.select(subnormal, e("subi", exponent, 23), exponent), f32)
        small = self._fma(self._polynomial(_LOG, m), e("mulf", m, m), e("mulf", n, _LN2_LOW))
        y = e.select(e.compare("olt", x, math.inf), self._fma(n, _LN2_HIGH, e("addf", m, small)), x)
        y = e.select(e.compare("olt", x, 0), math.nan, y)
        return e.select(e.compare("oeq", x, 0), -math.inf, y)

    def log1p(self, x: SSAValue) -> SSAValue:
        # The first-order term gives back what rounding `1 + x` lost.
        e = self._e
        rounded = e("addf", x, 1)
        lost = e("divf", e("subf", x, e("subf", rounded, 1)), rounded)
        y = self.log(rounded)
        y = e.select(e.compare("ord", lost, lost), e("addf", y, lost), y)
        return e.select(e.compare("oeq", rounded, 1), x, y)

    def erf(self, x: SSAValue) -> SSAValue:
        e = self._e
        size = self._clamp(e("math.absf", x), "ogt", 4)
        near = self._fma(self._polynomial(_ERF_NEAR, e("mulf", size, size)), size, size)
        n, p = self._split(e("mulf", self._polynomial(_ERF_FAR, size), size))
        scale = self._power_of_two(n)
        far = e("subf", 1, self._fma(p, scale, scale))
        return e("math.copysign", e.select(e.compare("oge", size, 1), far, near), x)


F32_FUNCTIONS: dict[str, Callable[[F32Math, SSAValue], SSAValue]] = {
    "math.exp": F32Math.exp,
    "math.expm1": F32Math.expm1,
    "math.tanh": F32Math.tanh,
    "math.log": F32Math.log,
    "math.log1p": F32Math.log1p,
    "math.erf": F32Math.erf,
}
