"""Patterns for elementwise ops. All are exact: `x + 0` and `x * 0` stay, for -0.0 and NaN."""

from dataclasses import dataclass

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.symbolic import product
from kina.transforms.editing import joint_shape, makes_halves, replace


def _exact_result(op: k.ElementwiseOp, numbers: list[float]) -> float | None:
    # A double has over twice the digits of an F32, so rounding these twice equals rounding once.
    match op, numbers:
        case k.CastOp(), [x]:
            return x
        case k.NegOp(), [x]:
            return -x
        case k.AddOp(), [a, b]:
            return a + b
        case k.SubOp(), [a, b]:
            return a - b
        case k.MulOp(), [a, b]:
            return a * b
        case k.DivOp(), [a, b] if b != 0:
            return a / b
        case _:
            return None


@dataclass
class FoldConstants(RewritePattern):
    """Floating arithmetic on `kina.full`s is a `kina.full`."""

    differentiated: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ElementwiseOp, rewriter: PatternRewriter, /) -> None:
        numbers: list[float] = []
        for operand in op.operands:
            if not isinstance(number := k.number_of(operand), float):
                return
            numbers.append(number)
        result = _exact_result(op, numbers) if op.type.dtype.is_float else None
        # A derivative drops a factor that is written as 0, and multiplies by a computed one.
        if result is not None and not (self.differentiated and op.type.dtype.round(result) == 0):
            replace(rewriter, op, k.FullOp(op.type, result))


class FoldConstantWhere(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.WhereOp, rewriter: PatternRewriter, /) -> None:
        if (condition := k.number_of(op.condition)) is not None:
            rewriter.replace(op, [], [op.on_true if condition else op.on_false])


class DivideByShifting(RewritePattern):
    """`b / 16` and `b % 16` of unsigned integers are bit operations, which count as cheap."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.DivOp | k.RemOp, rewriter: PatternRewriter, /) -> None:
        x, divisor = op.operands[0], k.number_of(op.operands[1])
        if (
            not op.type.dtype.is_unsigned
            or not isinstance(divisor, int)
            or divisor.bit_count() != 1
        ):
            return
        is_division = isinstance(op, k.DivOp)
        bits = k.FullOp(op.type, divisor.bit_length() - 1 if is_division else divisor - 1)
        replace(rewriter, op, bits, (k.ShiftRightOp if is_division else k.BitAndOp)(x, bits.result))


_Repeating = k.FullOp | k.SizeOp | k.IotaOp | k.BroadcastOp


def _period(op: _Repeating) -> k.Shape:
    """The smallest shape that the result of `op` is a broadcast of."""
    match op:
        case k.FullOp() | k.SizeOp():
            return ()
        case k.IotaOp():
            size, *rest = op.type.shape[op.axis.data :]
            return (size, *[1] * len(rest))
        case k.BroadcastOp():
            return k.Tensor.of(op.x).shape


def _in_shape(op: _Repeating, shape: k.Shape) -> k.TensorOp:
    tensor = op.type.with_shape(shape)
    match op:
        case k.FullOp() | k.SizeOp():
            return op.rebuilt((), tensor=tensor)
        case k.IotaOp():
            return k.IotaOp(tensor, op.axis.data - op.type.rank + tensor.rank)
        case k.BroadcastOp():
            return k.BroadcastOp(op.x, shape)


def _narrows_a_broadcast(op: k.ElementwiseOp) -> bool:
    """Were the cast first, the broadcast's gradient would be summed into the narrower type."""
    if not isinstance(op, k.CastOp) or not isinstance(op.operands[0].owner, k.BroadcastOp):
        return False
    old, new = k.Tensor.of(op.operands[0]).dtype, op.type.dtype
    return old.is_float and new.is_float and new.itemsize <= old.itemsize


@dataclass
class ComputeBeforeBroadcast(RewritePattern):
    """Along an axis where every operand repeats, the result is computed once and broadcast."""

    differentiated: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ElementwiseOp, rewriter: PatternRewriter, /) -> None:
        makers = [x.owner for x in op.operands if isinstance(x.owner, _Repeating)]
        if len(makers) < len(op.operands) or _narrows_a_broadcast(op):
            return
        if self.differentiated and makes_halves(op):
            return
        shape = joint_shape(map(_period, makers))
        if op.type.size in (0, product(shape)):
            return
        operands = [_in_shape(maker, shape) for maker in makers]
        small = op.rebuilt(operand.result for operand in operands)
        replace(rewriter, op, *operands, small, k.BroadcastOp(small.result, op.type.shape))


class DropStopGradient(RewritePattern):
    """Right only in a function that no handler can reach."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.StopGradientOp, rewriter: PatternRewriter, /) -> None:
        rewriter.replace(op, [], [op.x])


def patterns(differentiated: bool) -> list[RewritePattern]:
    """`differentiated` says whether a handler can reach the code."""
    always = [
        FoldConstants(differentiated),
        FoldConstantWhere(),
        DivideByShifting(),
        ComputeBeforeBroadcast(differentiated),
    ]
    return [*always] if differentiated else [DropStopGradient(), *always]
