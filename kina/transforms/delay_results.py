"""kina-delay-results: runs index checks before the ops that write a function's results.

A result may be the caller's own argument, which a bad index should leave as it was.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kina.dialects import kina as k
from kina.transforms.editing import VIEWS, may_print, operands_within, sources, terminator
from kina.transforms.simplify.dead_code import has_effect

_IN_PLACE = (
    *(k.ReshapeOp, k.TransposeOp, k.ConcatOp, k.UpdateSliceOp, k.ScatterAddOp),
    *(Block, k.ScanOp, k.WhileOp, k.IfOp, k.CheckpointOp),
)
"""What may have its operands made in the memory of its result."""
_SHARED_WITH_CHECKS = (k.LiteralOp, k.SizeOp, k.CheckIndexOp)


def _made_in_results(block: Block) -> set[SSAValue]:
    found, pending = set[SSAValue](), list(terminator(block).operands)
    while pending:
        value = pending.pop()
        if value not in found and not isinstance(value.owner, _SHARED_WITH_CHECKS):
            found.add(value)
            if isinstance(value.owner, _IN_PLACE):
                dtype = k.Tensor.of(value).dtype
                pending += (x for x in sources(value) if k.Tensor.of(x).dtype is dtype)
    # A view writes nothing, and a check may share it.
    return {value for value in found if not isinstance(value.owner, VIEWS)}


def _delay(block: Block, results: set[SSAValue]) -> None:
    """Moves the ops that make `results`, and their users, behind the checks that need neither."""
    ops, late = list(block.ops)[:-1], set[SSAValue]()
    prints = any(map(may_print, ops))
    waiting: list[Operation] = []
    last_check, count = None, 0
    for op in ops:
        if not results.isdisjoint(op.results) or not late.isdisjoint(operands_within(op)):
            if prints and has_effect(op):  # prints keep their order, among checks too
                break
            waiting.append(op)
            late.update(op.results)
        elif any(isinstance(inner, k.CheckIndexOp) for inner in op.walk()):
            last_check, count = op, len(waiting)
    if last_check:
        block.insert_ops_after([block.detach_op(op) for op in waiting[:count]], last_check)
    for region in (region for op in ops if isinstance(op, k.IfOp) for region in op.regions):
        _delay(region.block, results)


class DelayResultsPass(ModulePass):
    """Write a function's results only after the index checks that do not depend on them."""

    name = "kina-delay-results"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, FuncOp) and not function.is_declaration:
                _delay(function.body.block, _made_in_results(function.body.block))
