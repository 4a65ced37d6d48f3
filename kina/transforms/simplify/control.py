"""Patterns for loops and branches."""

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from kina.dialects import kina as k
from kina.transforms.editing import block_of, terminator
from kina.transforms.simplify.hoisting import HoistInvariants
from kina.transforms.terms import Terms


class FoldConstantIf(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.IfOp, rewriter: PatternRewriter, /) -> None:
        if (condition := k.number_of(op.condition)) is None:
            return
        branch = (op.on_true if condition else op.on_false).block
        results = list(k.yielded(branch))
        rewriter.erase(terminator(branch))
        rewriter.inline_block(branch, InsertPoint.before(op))
        rewriter.replace(op, [], results)


class ForwardIfResults(RewritePattern):
    """A value that both branches yield needs no branch."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.IfOp, rewriter: PatternRewriter, /) -> None:
        branches = (k.yielded(region.block) for region in op.regions)
        for result, on_true, on_false in zip(op.results, *branches, strict=True):
            if on_true is on_false:
                rewriter.replace_all_uses_with(result, on_true)


class ForwardCheckpointResults(RewritePattern):
    """A captured value that a checkpoint gives back, such as an unchanged carry, is that value."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.CheckpointOp, rewriter: PatternRewriter, /) -> None:
        for result, value in zip(op.results, k.yielded(op.body.block), strict=True):
            if result.first_use and block_of(value) is not op.body.block:
                rewriter.replace_all_uses_with(result, value)


class FoldEmptyScan(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        if op.length.data != 0:
            return
        emit = Terms(op, op.location, rewriter)
        rewriter.replace(op, [], [*op.initial, *map(emit.zeros, op.results[op.carried.data :])])


class ForwardScanValues(RewritePattern):
    """A carry that never changes is its first value, and rows are read and stacked only once."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        body, carried = op.body.block, op.carried.data
        for index, initial in enumerate(op.initial):
            if k.yielded(body)[index] in (body.args[index], initial):
                rewriter.replace_all_uses_with(body.args[index], initial)
                rewriter.replace_all_uses_with(op.results[index], initial)
        rows: dict[SSAValue, SSAValue] = {}
        for item, row in zip(op.items, body.args[carried:], strict=True):
            if rows.setdefault(item, row) is not row and row.first_use:
                rewriter.replace_all_uses_with(row, rows[item])
        items = dict[SSAValue, SSAValue](zip(body.args[carried:], op.items, strict=True))
        for stack, row in zip(op.results[carried:], k.yielded(body)[carried:], strict=True):
            rewriter.replace_all_uses_with(stack, items.setdefault(row, stack))


class BroadcastInvariantRows(RewritePattern):
    """A stack of a value from outside the loop is a broadcast of it."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        body, carried = op.body.block, op.carried.data
        emit = Terms(op, op.location, rewriter)
        for stack, row in zip(op.results[carried:], k.yielded(body)[carried:], strict=True):
            if stack.first_use and block_of(row) is not body:
                repeated = emit(k.BroadcastOp(row, k.Tensor.of(stack).shape))
                rewriter.replace_all_uses_with(stack, repeated.value)


def loop_patterns(differentiated: bool) -> list[RewritePattern]:
    hoist = HoistInvariants(differentiated)
    forwarding = ForwardIfResults(), ForwardCheckpointResults(), ForwardScanValues()
    return [FoldEmptyScan(), *forwarding, BroadcastInvariantRows(), hoist]


def patterns(differentiated: bool) -> list[RewritePattern]:
    return [FoldConstantIf(), *loop_patterns(differentiated)]
