"""Leaves the start of a slice on the GPU, so that the host need not wait to read it back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.targets.cuda.code_motion import reads_and_writes
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.horizontal_fusion import JOINS_NEXT_ATTRIBUTE
from kina.targets.cuda.operands import ON_DEVICE_ATTRIBUTE, WIDENING_OPS
from kina.targets.cuda.tile.kernels import emitter_of
from kina.transforms.plan.memory.hazards import may_overlap
from kina.transforms.plan.rewriting import allocate, copy_to_kernel, insert_after, insert_before


def _steps_that_use(value: SSAValue) -> Iterator[Operation]:
    for user in (use.operation for use in value.uses):
        if isinstance(user, WIDENING_OPS):
            yield from _steps_that_use(user.results[0])
        else:
            parent = user.parent_op()
            yield parent if isinstance(parent, plan.KernelOp) else user


def _ops_until(first: Operation, users: list[Operation]) -> list[Operation]:
    """Those of its block from `first` to the end of the last launch among `users`."""
    block = cast(Block, first.parent)
    left = {block.find_ancestor_op_in_block(user) for user in users}
    ops = [first]
    while left or JOINS_NEXT_ATTRIBUTE in ops[-1].attributes:
        ops.append(cast(Operation, ops[-1].next_op))
        left.discard(ops[-1])
    return ops


@dataclass
class ReadOffsetsInKernels(RewritePattern):
    gpu: Gpu

    def _can_read(self, step: Operation) -> bool:
        is_on_device = (
            isinstance(step, plan.AccessOp | plan.KernelOp) and step.placement is Placement.DEVICE
        )
        return is_on_device and (isinstance(step, plan.KeepOp) or bool(emitter_of(step, self.gpu)))

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.LoadOp) or op.placement is Placement.HOST:
            return
        users = list(_steps_that_use(op.element))
        if not all(map(self._can_read, users)):
            return
        span, source = _ops_until(op, users), op.source
        writes = (view for each in span for view in reads_and_writes(each)[1])
        if any(view.buffer is source.buffer and may_overlap(view, source) for view in writes):
            op.source = allocate(op, op.element.type, (), source)
            insert_before(op, snapshot := plan.CopyOp.on(source, op.source))
            copy_to_kernel(snapshot)
        op.attributes[ON_DEVICE_ATTRIBUTE] = UnitAttr()
        insert_after(span[-1], plan.KeepOp.on([op.source]))
