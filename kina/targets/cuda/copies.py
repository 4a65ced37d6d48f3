"""Removes copies, such as those that a loop makes for its gradient. Each would cost a launch."""

from typing import cast

from xdsl.dialects import scf
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import NestOp, View
from kina.targets.cuda.code_motion import can_pass, neighbours
from kina.targets.cuda.horizontal_fusion import JOINS_NEXT_ATTRIBUTE
from kina.targets.cuda.operands import copied_input
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.rewriting import erase, insert_before


def _is_on_device(op: Operation) -> bool:
    return isinstance(op, plan.CopyOp) and op.placement is Placement.DEVICE and not op.is_transfer


def _over_all_iterations(view: View) -> View:
    moves = [(limit, stride) for _, stride, limit in view.dynamic]
    return view.with_axes([*moves, *view.axes])._replace(dynamic=())


class ShareOneStack(RewritePattern):
    """A loop stacks a value, and a rearrangement of it too. The second stack can serve for both."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.CopyOp) or not _is_on_device(op):
            return
        source, target = op.views
        loop, block = op.parent_op(), cast(Block, op.parent)
        if not isinstance(loop, scf.ForOp) or source.buffer is target.buffer:
            return
        for view in source, target:
            is_stack = (
                isinstance(view.buffer.owner, plan.AllocOp)
                and view.buffer.owner.parent is loop.parent
            )
            if not is_stack or [each.index_value for each in view.dynamic] != [block.args[0]]:
                return
        uses = [use for use in accesses(source.buffer) if use.op is not op]
        earlier = neighbours(op, forwards=False)
        writes = [use for use in uses if use.is_write]
        if any(use.step not in earlier or use.view.dynamic != source.dynamic for use in writes):
            return
        if any(use.is_write and use.op is not op for use in accesses(target.buffer)):
            return
        old, new = _over_all_iterations(source), _over_all_iterations(target)
        order = old.memory_order
        old, new = old.permuted(order), new.permuted(order)
        if not old.is_dense or old.size != plan.size_of(source.buffer) or new.strides[-1] != 1:
            return
        moved = [use.view.placed_in(new) for use in uses]
        is_transfer = any(isinstance(use.op, plan.CopyOp) and use.op.is_transfer for use in uses)
        if None in moved or is_transfer:
            return
        for use, view in zip(uses, cast(list[View], moved), strict=True):
            views = use.op.views
            views[use.operand] = view
            use.op.set_views(views)
        erase(op)


class CopyWhileReading(RewritePattern):
    """A copy becomes one more output of an earlier kernel that reads all of its source anyway."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.CopyOp) or not _is_on_device(op):
            return
        if not isinstance(op.target.buffer.owner, plan.AllocOp) or not op.source.is_dense:
            return
        for step in neighbours(op, forwards=False):
            if not can_pass(op, [step]):
                return
            if isinstance(step, plan.KernelOp) and any(_take_in(nest, op) for nest in step.nests):
                return


def _take_in(nest: NestOp, copy: plan.CopyOp) -> bool:
    if copy.source.size != nest.outputs[0].size:
        return False
    source, target = (view.reshaped(nest.shape) for view in copy.views)
    if source not in nest.inputs or source is None or target is None:
        return False
    body = nest.body.detach_block(0)
    end = cast(Operation, body.last_op)
    end.operands = [*end.operands, body.args[nest.inputs.index(source)]]
    combiners = [*nest.combiner_names, plan.STORE]
    insert_before(
        nest, NestOp.of(nest.inputs, [*nest.outputs, target], body, combiners, nest.tables)
    )
    erase(nest)
    erase(copy)
    return True


class DropCopyInPlace(RewritePattern):
    """The arena may put a copy where its source was."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.KernelOp) or op.placement is Placement.HOST:
            return
        is_alone = not any(JOINS_NEXT_ATTRIBUTE in x.attributes for x in (op, op.prev_op) if x)
        if is_alone and len(op.nests) == 1:
            (nest,) = op.nests
            if nest.inputs[:1] == nest.outputs and copied_input(nest, 0) == 0:
                erase(op)
