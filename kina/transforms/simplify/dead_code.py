"""Dead code elimination. It marks what is live, so a carry that only feeds itself goes too."""

from collections.abc import Sequence
from typing import TypeVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.editing import reachable, set_results, sources, terminator

T = TypeVar("T")

_PURE = (
    *(k.TensorOp, k.ScoredOp, k.DestructureOp, k.YieldOp),
    *(k.ScanOp, k.WhileOp, k.IfOp, k.MapOp, k.CheckpointOp, k.CustomOp),
)
"""Ops with no effect of their own. A check has one, and a call or a handler may hold a check."""


def has_effect(op: Operation) -> bool:
    return not all(isinstance(inner, _PURE) for inner in op.walk())


def remove_dead_code(function: FuncOp) -> None:
    """Erase what neither a result of `function` nor an index check depends on."""
    effects = _ops_with_effects(function)
    needed = (value for op in effects for value in _needed_to_run(op))
    _sweep(function.body.block, set(reachable(needed, sources)), effects)


def _needed_to_run(op: Operation) -> Sequence[SSAValue]:
    """The values that `op` needs although none of its results is used."""
    match op:
        case k.ScanOp() | k.MapOp():
            return ()
        case k.WhileOp():
            return k.yielded(op.condition.block)
        case k.CustomOp():
            return *op.results, *op.operands, *k.yielded(op.rule.block)
        case _:
            return op.operands


def _ops_with_effects(function: FuncOp) -> set[Operation]:
    """The ops that must run whatever becomes of their results, and those that enclose them."""
    effects: set[Operation] = set()
    for op in function.body.walk():
        enclosing = None if isinstance(op, _PURE) else op
        while enclosing is not None and enclosing is not function and enclosing not in effects:
            effects.add(enclosing)
            enclosing = enclosing.parent_op()
    return effects


def _sweep(block: Block, live: set[SSAValue], effects: set[Operation]) -> None:
    for op in reversed(list(block.ops)[:-1]):
        if op not in effects and live.isdisjoint(op.results):
            block.erase_op(op)
        elif isinstance(op, k.ScanOp):
            op.carried = k.IntAttr(_sweep_loop(op, op.carried.data, live, effects))
        elif isinstance(op, k.WhileOp):
            _sweep_loop(op, len(op.operands), live, effects)
        elif isinstance(op, k.MapOp):
            _sweep_loop(op, 0, live, effects)
        elif isinstance(op, k.CustomOp):
            for region in op.regions:
                _sweep(region.block, live, effects)
        elif isinstance(op, k.IfOp | k.CheckpointOp):
            keep = [result in live for result in op.results]
            for region in op.regions:
                _keep_operands(terminator(region.block), keep)
                _sweep(region.block, live, effects)
            set_results(op, _kept(op.results, keep))
        elif isinstance(op, k.DestructureOp):
            keep = [result in live for result in op.results]
            _keep_operands(op, keep)
            set_results(op, _kept(op.results, keep))


def _sweep_loop(
    op: k.ScanOp | k.WhileOp | k.MapOp, carried: int, live: set[SSAValue], effects: set[Operation]
) -> int:
    """Gives the number of carries that are left."""
    inputs = [argument in live for argument in op.body.block.args]
    outputs = inputs[:carried] + [stack in live for stack in op.results[carried:]]
    _keep_operands(terminator(op.body.block), outputs)
    for block in (region.block for region in op.regions):
        _sweep(block, live, effects)
        for argument, stays in reversed(list(zip(block.args, inputs, strict=True))):
            if not stays:
                block.erase_arg(argument)
    _keep_operands(op, inputs)
    set_results(op, _kept(op.results, outputs))
    return sum(inputs[:carried])


def _kept(items: Sequence[T], keep: Sequence[bool]) -> list[T]:
    return [item for item, stays in zip(items, keep, strict=True) if stays]


def _keep_operands(op: Operation, keep: Sequence[bool]) -> None:
    if not all(keep):
        op.operands = _kept(op.operands, keep)
