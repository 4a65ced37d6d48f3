"""Patterns for ops that only rearrange elements, and for ops that have none to work on."""

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.transforms.editing import VIEWS, replace


class FoldEmpty(RewritePattern):
    """An op with no elements to make, or none to read, is a `kina.full`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.TensorOp, rewriter: PatternRewriter, /) -> None:
        # An index into no rows has failed its check, so what such an op gives is never seen.
        reads_first = isinstance(op, k.SumOp | k.MatmulOp | k.GatherOp | k.TakeAlongAxisOp)
        is_empty = op.type.size == 0 or (reads_first and k.Tensor.of(op.operands[0]).size == 0)
        if is_empty and not isinstance(op, k.FullOp):
            replace(rewriter, op, k.FullOp(op.type, 0))


def _unchanged_operand(op: k.TensorOp) -> SSAValue | None:
    """The operand that `op` gives back as it is, if there is one."""
    if not op.operands:
        return None
    first = op.operands[0]
    match op:
        case k.BroadcastOp() | k.ReshapeOp() | k.SliceOp() | k.CastOp() | k.ToOp() | k.ReduceOp():
            return first if k.Tensor.of(first) == op.type else None
        case k.TransposeOp():
            return first if op.permutation.data == tuple(range(op.type.rank)) else None
        case k.ConcatOp():
            return next((part for part in op.operands if k.Tensor.of(part) == op.type), None)
        case k.UpdateSliceOp() if k.Tensor.of(op.update) == op.type:
            return op.update
        case k.UpdateSliceOp() | k.ScatterAddOp():
            return first if k.Tensor.of(op.operands[2]).size == 0 else None
        case _:
            return None


class FoldIdentity(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.TensorOp, rewriter: PatternRewriter, /) -> None:
        if (operand := _unchanged_operand(op)) is not None:
            rewriter.replace(op, [], [operand])


class FoldViewOfFull(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, VIEWS) and isinstance(full := op.x.owner, k.FullOp | k.SizeOp):
            replace(rewriter, op, full.rebuilt((), tensor=op.type))


class MergeViews(RewritePattern):
    """Two reshapes, two broadcasts or two transposes in a row are one."""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: k.ReshapeOp | k.BroadcastOp | k.TransposeOp, rewriter: PatternRewriter, /
    ) -> None:
        match op, op.x.owner:
            case k.TransposeOp() as outer, k.TransposeOp() as inner:
                permutation = [inner.permutation.data[axis] for axis in outer.permutation.data]
                replace(rewriter, op, k.TransposeOp(inner.x, permutation))
            case k.ReshapeOp(), k.ReshapeOp() as inner:
                replace(rewriter, op, k.ReshapeOp(inner.x, op.type.shape))
            case k.BroadcastOp(), k.BroadcastOp() as inner:
                replace(rewriter, op, k.BroadcastOp(inner.x, op.type.shape))
            case _:
                pass


PATTERNS = (FoldEmpty(), FoldIdentity(), FoldViewOfFull(), MergeViews())
