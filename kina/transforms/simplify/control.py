"""Patterns for loops and branches."""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from kina.dialects import kina as k
from kina.transforms.editing import (
    FREE_OPS,
    block_of,
    copy_op,
    makes_halves,
    operands_within,
    terminator,
)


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


class FoldEmptyScan(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        if op.length.data != 0:
            return
        stacks = [k.FullOp(k.Tensor.of(stack), 0) for stack in op.results[op.carried.data :]]
        for stack in stacks:
            stack.location = op.location
        rewriter.replace(op, stacks, [*op.initial, *(stack.result for stack in stacks)])


class ForwardScanValues(RewritePattern):
    """A carry that never changes is its first value, and rows are stacked in one place only."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        body, carried = op.body.block, op.carried.data
        for index, initial in enumerate(op.initial):
            if k.yielded(body)[index] in (body.args[index], initial):
                rewriter.replace_all_uses_with(body.args[index], initial)
                rewriter.replace_all_uses_with(op.results[index], initial)
        items = dict[SSAValue, SSAValue](zip(body.args[carried:], op.items, strict=True))
        for stack, row in zip(op.results[carried:], k.yielded(body)[carried:], strict=True):
            rewriter.replace_all_uses_with(stack, items.setdefault(row, stack))


class BroadcastInvariantRows(RewritePattern):
    """A stack of a value from outside the loop is a broadcast of it."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        body, carried = op.body.block, op.carried.data
        for stack, row in zip(op.results[carried:], k.yielded(body)[carried:], strict=True):
            if stack.first_use and block_of(row) is not body:
                repeated = k.BroadcastOp(row, k.Tensor.of(stack).shape)
                repeated.location = op.location
                rewriter.insert(repeated, InsertPoint.before(op))
                rewriter.replace_all_uses_with(stack, repeated.result)


@dataclass
class HoistInvariants(RewritePattern):
    """Work that is the same on every iteration runs once, before a loop that is not empty."""

    differentiated: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp, rewriter: PatternRewriter, /) -> None:
        if op.length.data == 0:
            return
        body = op.body.block
        invariant: list[Operation] = []
        varying = set[SSAValue](body.args)
        for inner in list(body.ops)[:-1]:
            stays = self.differentiated and makes_halves(inner)
            if not stays and varying.isdisjoint(operands_within(inner)):
                invariant.append(inner)
            else:
                varying.update(inner.results)

        # Weightless ops stay in the body. Those that the hoisted work needs are copied with it.
        hoisted = {inner for inner in invariant if not isinstance(inner, FREE_OPS)}
        for inner in reversed(invariant):
            if inner in hoisted:
                owners = (v.owner for v in operands_within(inner) if block_of(v) is body)
                hoisted.update(owner for owner in owners if isinstance(owner, Operation))
        copies: dict[SSAValue, SSAValue] = {}
        for inner in invariant:
            if inner in hoisted:
                copy = rewriter.insert(copy_op(inner, copies), InsertPoint.before(op))
                if not isinstance(inner, FREE_OPS):
                    rewriter.replace(inner, [], copy.results)


def loop_patterns(differentiated: bool) -> list[RewritePattern]:
    hoist = HoistInvariants(differentiated)
    return [FoldEmptyScan(), ForwardScanValues(), BroadcastInvariantRows(), hoist]


def patterns(differentiated: bool) -> list[RewritePattern]:
    return [FoldConstantIf(), ForwardIfResults(), *loop_patterns(differentiated)]
