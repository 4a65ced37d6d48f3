"""`log`, and the functions that are made of it."""

import math

from xdsl.dialects.builtin import i32

from kina.codegen.math import coefficients
from kina.codegen.math.exponential import precise_exp
from kina.codegen.math.notation import (
    F32,
    F64,
    Lanes,
    Operand,
    fma,
    narrowed,
    polynomial,
    where,
    widened,
)
from kina.codegen.math.pairs import Pair, exact_product, ordered_sum


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """The whole `n` and the small `m` for which a positive `x` is `2^n (1 + m)`."""
    digits = x.format.fraction_bits
    subnormal = x < 2.0 ** (1 - x.format.bias)
    bits = where(subnormal, x * 2.0**digits, x).bits()
    exponent = (bits - x.like(math.sqrt(0.5)).bits()) >> digits
    m = (bits - (exponent << digits)).as_float() - 1
    # Only AVX-512 converts vectors of 64-bit integers.
    short = exponent if x.format is F32 else exponent.convert("trunci", i32)
    n = short.convert("sitofp", x.format.type)
    return where(subnormal, n - digits, n), m


def _with_special_values(x: Lanes, logarithm: Lanes) -> Lanes:
    y = where(x < 0, math.nan, where(x < math.inf, logarithm, x))
    return where(x.equals(0), -math.inf, y)


def _log1p_plus(m: Lanes, small: Operand) -> Lanes:
    """`log(1 + m) + small`, for the `m` of `_split`."""
    if m.format is F32:
        return m + fma(polynomial(coefficients.LOG, m), m * m, small)
    # log(1 + m) = 2 atanh(s), whose series is much shorter, and 2s = m - sm.
    s = m / (m + 2)
    square = s * s
    series = fma(polynomial(coefficients.ATANH[F64], square), square, 2 / 3)
    return m + fma(s, fma(series, square, -m), small)


def log(x: Lanes) -> Lanes:
    n, m = _split(x)
    ln2_high, ln2_low = coefficients.LN2[x.format]
    return _with_special_values(x, fma(n, ln2_high, _log1p_plus(m, n * ln2_low)))


def log2(x: Lanes) -> Lanes:
    n, m = _split(x)
    return _with_special_values(x, fma(_log1p_plus(m, 0), 1 / math.log(2), n))


def log1p(x: Lanes) -> Lanes:
    # The first-order term gives back what rounding `1 + x` lost.
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    y = log(rounded)
    return where(rounded.equals(1), x, where(lost.equals(lost), y + lost, y))


def _precise_log_of_f32(x: Lanes) -> Pair:
    n, m = map(widened, _split(x))
    s = m / (m + 2)
    series = polynomial((*coefficients.ATANH[F32], 2 / 3, 2), s * s)
    total = fma(n, math.log(2), s * series)
    high = narrowed(total, F32)
    return Pair(high, narrowed(total - widened(high), F32))


def _precise_log_of_f64(x: Lanes) -> Pair:
    n, m = _split(x)
    high = m / (m + 2)
    left_over = fma(-high, m, fma(high, -2, m))
    s = Pair(high, left_over * fma(high, -0.5, 0.5))
    square = s * s
    tail = polynomial(coefficients.ATANH[F64], square.high) * square.high
    series = Pair.constant(coefficients.TWO_THIRDS, x).plus_smaller(Pair(tail, x.like(0)))
    of_fraction = Pair(s.high * 2, s.low * 2).plus_smaller(s * square * series)
    ln2_high, ln2_low = coefficients.LN2[F64]
    total = Pair(n * ln2_high, n * ln2_low).plus_smaller(of_fraction)
    return ordered_sum(total.high, total.low)


def _power_of_magnitude(size: Lanes, y: Lanes) -> Lanes:
    # The exponential magnifies the error of the logarithm, so that needs about 11 more bits.
    logarithm = _precise_log_of_f32(size) if size.format is F32 else _precise_log_of_f64(size)
    product = exact_product(_with_special_values(size, logarithm.high), y)
    return precise_exp(Pair(product.high, fma(logarithm.low, y, product.low)))


def power(x: Lanes, y: Lanes) -> Lanes:
    """The special cases are those of C's `pow`."""
    size = abs(x)
    z = where(size.equals(1) & y.equals(y), 1, _power_of_magnitude(size, y))
    half = y * 0.5
    is_odd = y.rounded().equals(y) & half.rounded().compare("one", half)
    z = where(is_odd, z.with_sign_of(x), z)
    z = where((x < 0) & (size < math.inf) & y.rounded().compare("one", y), math.nan, z)
    return where(y.equals(0) | x.equals(1), 1, z)
