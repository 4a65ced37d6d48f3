"""Patterns that find a top-k: a sort of which only the first positions are read."""

from functools import reduce
from typing import TypeGuard

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.symbolic import Size, maximum
from kina.transforms.editing import replace


def _is_fixed_slice(op: Operation, axis: int) -> TypeGuard[k.SliceOp]:
    return isinstance(op, k.SliceOp) and op.axis.data == axis and k.size_in(op.start) is not None


def _end(op: k.SliceOp) -> Size:
    return (k.size_in(op.start) or 0) + op.type.shape[op.axis.data]


class SliceOrderBeforeTaking(RewritePattern):
    """`sort(x)[:k]` takes only the elements that the first positions name."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.SliceOp, rewriter: PatternRewriter, /) -> None:
        take, axis = op.x.owner, op.axis.data
        if not isinstance(take, k.TakeAlongAxisOp) or take.axis.data != axis:
            return
        if op.x.has_one_use() and isinstance(take.index.owner, k.ArgsortOp):
            wanted = k.SliceOp(take.index, op.start, axis, op.type.shape[axis])
            replace(rewriter, op, wanted, k.TakeAlongAxisOp(take.x, wanted.result, axis))
            rewriter.erase(take)


class ShortenArgsort(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.SliceOp, rewriter: PatternRewriter, /) -> None:
        order = op.x.owner
        if not isinstance(order, k.ArgsortOp):
            return
        axis, users = order.axis.data, [use.operation for use in op.x.uses]
        ends = [_end(user) for user in users if _is_fixed_slice(user, axis)]
        if len(ends) < len(users):
            return
        # No slice ends past the axis, so any other end is a shorter one.
        if (end := reduce(maximum, sorted(ends, key=str))) != order.type.shape[axis]:
            shorter = order.type.with_size(axis, end)
            rewriter.replace_value_with_new_type(order.result, shorter.ir)


PATTERNS = (SliceOrderBeforeTaking(), ShortenArgsort())
