"""Tensors of numbers, which may depend on run-time sizes."""

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.dialects.kina.types import BOOL, INTEGERS
from kina.frontend.elaborate import formulas
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.values import Formula, Operand
from kina.frontend.source import Span
from kina.frontend.stack import recursive
from kina.frontend.typed import Var
from kina.symbolic import Polynomial

_DOUBLE, _INTEGER = Tensor(DType.F64, ()), Tensor(DType.I64, ())


def full(ctx: Context, span: Span, result: Tensor, number: Operand) -> Var:
    """`number` has been checked by `expect.element`. It is rounded once, as in a fixed build."""
    if isinstance(number, Polynomial):
        return ctx.emit(span, k.SizeOp, tensor=result, size=number)
    if not isinstance(number, Formula):
        return ctx.emit(span, k.FullOp, tensor=result, number=number)
    scalar = _computed(ctx, span, number)
    if result.dtype.is_integer:
        scalar = _checked(ctx, span, scalar, result.dtype)
    scalar = _cast(ctx, span, scalar, result.dtype)
    return ctx.emit(span, k.BroadcastOp, scalar, shape=result.shape) if result.shape else scalar


def beside_half(ctx: Context, span: Span, half: DType, number: Operand) -> Var:
    """`number` as an F32 scalar, rounded to `half` if it is in the normal range of that."""
    exact = full(ctx, span, _DOUBLE, number)
    size = ctx.emit(span, k.AbsOp, exact)
    least, greatest = (full(ctx, span, _DOUBLE, end) for end in half.normal_range)
    ends = ctx.emit(span, k.GeOp, size, least), ctx.emit(span, k.LeOp, size, greatest)
    choices = (_cast(ctx, span, x, DType.F32) for x in (_cast(ctx, span, exact, half), exact))
    return ctx.emit(span, k.WhereOp, ctx.emit(span, k.AndOp, *ends), *choices)


def _cast(ctx: Context, span: Span, x: Var, dtype: DType) -> Var:
    return x if x.type.dtype is dtype else ctx.emit(span, k.CastOp, x, dtype=dtype)


@recursive
def _computed(ctx: Context, span: Span, formula: Formula) -> Var:
    """A scalar of F64, or of Bool for a condition."""
    op = formula.op
    if formula.is_condition and (margin := formulas.margin_of(ctx.facts, formula)) is not None:
        return ctx.emit(span, k.GeOp, *(full(ctx, span, _INTEGER, n) for n in (margin, 0)))
    dtype = {BOOL: DType.Bool, INTEGERS: DType.I64}.get(op.DTYPES, DType.F64)
    operands = [full(ctx, span, Tensor(dtype, ()), operand) for operand in formula.operands]
    result = ctx.emit(span, op, *operands)
    return result if formula.is_condition else _cast(ctx, span, result, DType.F64)


def _checked(ctx: Context, span: Span, x: Var, dtype: DType) -> Var:
    """No requirement can say that an integer such as `floor(sqrt(n))` fits, so the call checks."""
    least, stop = max(dtype.integers.start, -(2**53)), min(dtype.integers.stop, 2**53)
    offset = full(ctx, span, _DOUBLE, least)
    is_number, outside = ctx.emit(span, k.EqOp, x, x), full(ctx, span, _DOUBLE, -1)
    distance = ctx.emit(span, k.WhereOp, is_number, ctx.emit(span, k.SubOp, x, offset), outside)
    position = _cast(ctx, span, distance, DType.I64)
    ctx.emit(span, k.CheckIndexOp, position, limit=stop - least)
    return x
