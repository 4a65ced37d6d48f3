"""Gives a contraction the elementwise work that follows it, to run while the sums are in cache."""

from typing import cast

from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import evaluate, replace_body
from kina.dialects.plan.views import placed_in_each
from kina.transforms.plan.memory.updates import Update, updates_in
from kina.transforms.plan.rewriting import erase, readers


class AttachEpilogue(RewritePattern):
    """A contraction moves to its first reader, if that is one elementwise loop over all of it."""

    def __init__(self) -> None:
        self._positions: dict[Operation, int] = {}
        self._updates: dict[Block, list[Update]] = {}

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.has_epilogue:
            return
        (result,) = op.outputs
        kernel = self._first_reader(op)
        if not isinstance(kernel, plan.KernelOp) or len(kernel.body.block.ops) != 1:
            return
        (nest,) = kernel.nests
        if self._is_updated_before(op, kernel):
            return
        if nest.reduces or nest.tables or (views := _in_order_of(result, nest)) is None:
            return
        if (splits := result.splits_for(views[0].shape)) is None:
            return
        for axis, inner in splits:
            result = result.split(axis, inner)
        if (views := placed_in_each(View.dense(result.buffer, result.shape), views)) is None:
            return
        for axis, inner in splits:
            op.split_loop(op.loop_of("outputs", axis), inner)
        _take_in(op, nest, views)
        op.merge_loops()
        op.detach()
        cast(Block, kernel.parent).insert_op_before(op, kernel)
        self._positions[op] = self._positions[kernel]
        erase(kernel)
        if not result.buffer.uses:
            erase(cast(Operation, result.buffer.owner))

    def _is_updated_before(self, op: ContractOp, kernel: Operation) -> bool:
        """Whether an operand is, in place. That would take a copy if `op` were to read it later."""
        if (block := cast(Block, op.parent)) not in self._updates:
            self._updates[block] = list(updates_in(block))
        between = range(self._positions[op], self._positions[kernel])
        updates = (start for start, old in self._updates[block] if old.buffer in op.operands)
        return any(self._positions[start] in between for start in updates)

    def _first_reader(self, op: ContractOp) -> Operation | None:
        block = cast(Block, op.parent)
        if op not in self._positions:
            self._positions.update((step, position) for position, step in enumerate(block.ops))
        users = (reader for reader, _ in readers(op.outputs[0].buffer, op))
        steps = [cast(Operation, block.find_ancestor_op_in_block(user)) for user in users]
        return min(steps, key=self._positions.__getitem__, default=None)


def _in_order_of(result: View, nest: NestOp) -> list[View] | None:
    """The nest's views, with loops that take each element of `result` once and in order."""
    read, *others = {view for view in nest.inputs if view.buffer is result.buffer}
    order = read.memory_order
    views = plan.coalesced([view.permuted(order) for view in (read, *nest.loop_views)])
    if others or views[0] != View.dense(result.buffer, views[0].shape) or read.size != result.size:
        return None
    return views[1:]


def _take_in(op: ContractOp, nest: NestOp, views: list[View]) -> None:
    """`views` stand for the inputs and outputs of `nest`, on the loops of `op`."""
    (result,), count = op.outputs, len(nest.inputs)
    inputs = list(dict.fromkeys(view for view in views[:count] if view != result))
    body = Block(arg_types=[op.accumulator, *(plan.element_of(view.buffer) for view in inputs)])
    elements = dict(zip([result, *inputs], body.args, strict=True))
    values = evaluate(nest.body.block, [elements[view] for view in views[:count]], body.add_op)
    outputs = views[count:]
    if any(reader is not nest for reader, _ in readers(result.buffer, op)):
        values, outputs = [body.args[0], *values], [result, *outputs]
    body.add_op(plan.YieldOp(*values))
    replace_body(op.epilogue, body)
    op.set_groups([op.lhs, op.rhs, inputs, outputs])
