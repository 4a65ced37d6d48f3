"""What each elementwise op does to one element, in `arith` and `math`.

In memory a Bool is an `i8`. For arithmetic a Bool is an `i1` and a half type is an `f32`, which is
wide enough that rounding its result again gives the correctly rounded half.
"""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import IntegerType, bf16, f16, f32, f64, i1, i8, i32, i64
from xdsl.dialects.math import Math
from xdsl.ir import Attribute, Operation, SSAValue

from kina.codegen.math.gamma import lgamma
from kina.codegen.math.notation import Lanes
from kina.dialects import kina as k
from kina.dialects.builder import INDEX, Builder
from kina.dialects.kina import DType

STORED: dict[DType, Attribute] = {
    DType.F16: f16,
    DType.BF16: bf16,
    DType.F32: f32,
    DType.F64: f64,
    DType.I8: i8,
    DType.U8: i8,
    DType.I32: i32,
    DType.I64: i64,
    DType.U32: i32,
    DType.Bool: i8,
}
COMPUTED = STORED | {DType.F16: f32, DType.BF16: f32, DType.Bool: i1}


def widen(e: Builder, stored: SSAValue, dtype: DType) -> SSAValue:
    """An element of `dtype`, from its form in memory to its form for arithmetic."""
    match dtype:
        case DType.Bool:
            return e.compare("ne", stored, 0)
        case DType.F16 | DType.BF16:
            return e.convert("extf", stored, f32)
        case _:
            return stored


def narrow(e: Builder, x: SSAValue, dtype: DType) -> SSAValue:
    """The inverse of `widen`, rounding to nearest and ties to even."""
    match dtype:
        case DType.Bool:
            return e.convert("extui", x, i8)
        case DType.F16 | DType.BF16:
            return e.convert("truncf", x, STORED[dtype])
        case _:
            return x


def as_i64(e: Builder, x: SSAValue, dtype: DType) -> SSAValue:
    return cast(e, x, dtype, DType.I64)


def as_index(e: Builder, x: SSAValue, dtype: DType) -> SSAValue:
    return e.convert("index_cast", as_i64(e, x, dtype), INDEX)


def cast(e: Builder, x: SSAValue, source: DType, target: DType) -> SSAValue:
    """`x` as the type in which `target` is computed."""
    old, new = COMPUTED[source], COMPUTED[target]
    unsigned = source.is_unsigned or source is DType.Bool
    if old == new:
        return x
    if target is DType.Bool:
        return e.compare("une" if source.is_float else "ne", x, 0)
    if target is DType.BF16 and source.itemsize > 1:
        exact = _i64_to_odd(e, x) if source is DType.I64 else x
        return _f64_to_odd(e, cast(e, exact, source, DType.F64))
    if source.is_float and target.is_float:
        if target is DType.F16:  # straight from F64, which F32 in between would round twice
            return widen(e, e.convert("truncf", x, f16), target)
        return e.convert("extf" if new == f64 else "truncf", x, new)
    if source.is_float:
        return _saturate(e, x, target)
    if target.is_float:
        return e.convert("uitofp" if unsigned else "sitofp", x, new)
    if source.itemsize > target.itemsize:
        return e.convert("trunci", x, new)
    return e.convert("extui" if unsigned else "extsi", x, new)


def _i64_to_odd(e: Builder, x: SSAValue) -> SSAValue:
    """`x`, rounded to odd where it has more digits than an F64. See `_f64_to_odd`."""
    dropped = (1 << 11) - 1
    odd = e("andi", e("ori", x, e("addi", e("andi", x, dropped), dropped)), ~dropped)
    return e.select(e.compare("ult", e("addi", x, 1 << 53), 1 << 54), x, odd)


def _f64_to_odd(e: Builder, x: SSAValue) -> SSAValue:
    """`x` as an F32 whose last bit is set if it is inexact, so that it is never a false tie.

    Rounding that to a narrower type gives what rounding `x` would.
    """
    nearest = e.convert("truncf", x, f32)
    bits, back = e.convert("bitcast", nearest, i32), e.convert("extf", nearest, f64)
    went_up = e.compare("ogt", e("math.absf", back), e("math.absf", x))
    odd = e("ori", e.select(went_up, e("subi", bits, 1), bits), 1)
    return e.select(e.compare("one", back, x), e.convert("bitcast", odd, f32), nearest)


def _saturate(e: Builder, x: SSAValue, target: DType) -> SSAValue:
    values = target.integers
    truncated = e.convert("fptoui" if target.is_unsigned else "fptosi", x, COMPUTED[target])
    # Both bounds are powers of two or 0, so they are exact in every floating type.
    truncated = e.select(e.compare("oge", x, values.stop), values.stop - 1, truncated)
    truncated = e.select(e.compare("ole", x, values.start), values.start, truncated)
    return e.select(e.compare("uno", x, x), 0, truncated)


Rule = Callable[[Builder, DType, Sequence[SSAValue]], SSAValue]


def _by_kind(dtype: DType, floating: str, signed: str, unsigned: str) -> str:
    return floating if dtype.is_float else unsigned if dtype.is_unsigned else signed


def _op(floating: str, signed: str = "", unsigned: str = "") -> Rule:
    return lambda e, dtype, xs: e(_by_kind(dtype, floating, signed, unsigned or signed), *xs)


def _comparison(floating: str, signed: str, unsigned: str) -> Rule:
    return lambda e, dtype, xs: e.compare(_by_kind(dtype, floating, signed, unsigned), *xs)


def _neg(e: Builder, dtype: DType, xs: Sequence[SSAValue]) -> SSAValue:
    return e("negf", *xs) if dtype.is_float else e("subi", 0, *xs)


def _abs(e: Builder, dtype: DType, xs: Sequence[SSAValue]) -> SSAValue:
    if dtype.is_float:
        return e("math.absf", *xs)
    return xs[0] if dtype.is_unsigned else e("maxsi", xs[0], _neg(e, dtype, xs))


def _sign(e: Builder, dtype: DType, xs: Sequence[SSAValue]) -> SSAValue:
    (x,) = xs
    if dtype.is_float:
        return e.select(e.compare("one", x, 0), e("math.copysign", 1, x), x)
    return e("minui", x, 1) if dtype.is_unsigned else e("maxsi", e("minsi", x, 1), -1)


def _sigmoid(e: Builder, dtype: DType, xs: Sequence[SSAValue]) -> SSAValue:
    # exp(-|x|) cannot overflow, so the far negative side reaches the subnormals.
    (x,) = xs
    small = e("math.exp", e("negf", e("math.absf", x)))
    return e("divf", e.select(e.compare("olt", x, 0), small, 1), e("addf", small, 1))


def _sigmoid_derivative(e: Builder, dtype: DType, xs: Sequence[SSAValue]) -> SSAValue:
    # Beside `sigmoid` of the same value, this shares its exponential and its division.
    (x,) = xs
    y, small = _sigmoid(e, dtype, xs), e("math.exp", e("negf", e("math.absf", x)))
    return e("mulf", y, e.select(e.compare("olt", x, 1), e("subf", 1, y), e("mulf", small, y)))


def _divide(e: Builder, dtype: DType, xs: Sequence[SSAValue], remainder: bool) -> SSAValue:
    x, y = xs
    stem = "rem" if remainder else "div"
    if dtype.is_float:
        return e(f"{stem}f", x, y)
    # The processor traps on a divisor of 0, and on the least integer over -1.
    by_zero = e.compare("eq", y, 0)
    if dtype.is_unsigned:
        result = e(f"{stem}ui", x, e.select(by_zero, 1, y))
    else:
        by_minus_one = e.compare("eq", y, -1)
        result = e(f"{stem}si", x, e.select(e("ori", by_zero, by_minus_one), 1, y))
        if not remainder:
            result = e.select(by_minus_one, e("subi", 0, x), result)
    return e.select(by_zero, x if remainder else 0, result)


def _shift(e: Builder, dtype: DType, xs: Sequence[SSAValue], left: bool) -> SSAValue:
    x, count = xs
    width = 8 * dtype.itemsize
    if not left and not dtype.is_unsigned:
        return e("shrsi", x, e("minui", count, width - 1))
    return e.select(e.compare("ult", count, width), e("shli" if left else "shrui", x, count), 0)


_MATH = {op.name.replace("math.", "kina."): op.name for op in Math.operations}

RULES: dict[type[Operation], Rule] = {
    # An op is the `math` op of the same name, unless it has a rule below.
    **{op: _op(_MATH[op.name]) for op in k.Kina.operations if op.name in _MATH},
    k.AddOp: _op("addf", "addi"),
    k.SubOp: _op("subf", "subi"),
    k.MulOp: _op("mulf", "muli"),
    k.DivOp: lambda e, dtype, xs: _divide(e, dtype, xs, remainder=False),
    k.RemOp: lambda e, dtype, xs: _divide(e, dtype, xs, remainder=True),
    k.MaximumOp: _op("maximumf", "maxsi", "maxui"),
    k.MinimumOp: _op("minimumf", "minsi", "minui"),
    k.NegOp: _neg,
    k.AbsOp: _abs,
    k.SignOp: _sign,
    k.PowOp: _op("math.powf"),
    k.RsqrtOp: lambda e, _, xs: e("divf", 1, e("math.sqrt", *xs)),
    k.ErfcOp: _op("math.erfc"),
    k.LgammaOp: lambda e, _, xs: lgamma(Lanes(xs[0], e)).value,
    k.SigmoidOp: _sigmoid,
    k.SigmoidDerivativeOp: _sigmoid_derivative,
    k.RoundOp: _op("math.roundeven"),
    k.NotOp: lambda e, _, xs: e("xori", *xs, 1),
    k.AndOp: _op("", "andi"),
    k.OrOp: _op("", "ori"),
    k.BitAndOp: _op("", "andi"),
    k.BitOrOp: _op("", "ori"),
    k.BitXorOp: _op("", "xori"),
    k.ShiftLeftOp: lambda e, dtype, xs: _shift(e, dtype, xs, left=True),
    k.ShiftRightOp: lambda e, dtype, xs: _shift(e, dtype, xs, left=False),
    k.EqOp: _comparison("oeq", "eq", "eq"),
    k.NeOp: _comparison("une", "ne", "ne"),
    k.LtOp: _comparison("olt", "slt", "ult"),
    k.LeOp: _comparison("ole", "sle", "ule"),
    k.GtOp: _comparison("ogt", "sgt", "ugt"),
    k.GeOp: _comparison("oge", "sge", "uge"),
    k.WhereOp: lambda e, _, xs: e.select(*xs),
}


def combiner(op: k.ReduceOp) -> str:
    """The `arith` op that a reduction applies."""
    dtype = op.type.dtype
    if isinstance(op, k.SumOp):
        return _by_kind(dtype, "addf", "addi", "addi")
    if isinstance(op, k.MaxOp):
        return _by_kind(dtype, "maximumf", "maxsi", "maxui")
    return _by_kind(dtype, "minimumf", "minsi", "minui")


def add(e: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    """The sum of two elements of a type that is computed as it is stored."""
    return e("addi" if isinstance(x.type, IntegerType) else "addf", x, y)
