"""Makes one copy of a parameter to a result, in place of a loop's strided copies of its parts.

A call skips a contiguous copy whose source is its target, as it is when it updates in place.
"""

from typing import cast

from xdsl.dialects import func, scf
from xdsl.ir import Operation

from kina.dialects import plan
from kina.dialects.plan import View
from kina.transforms.plan.memory.hazards import Access, ProgramOrder, accesses, counts_iterations
from kina.transforms.plan.rewriting import (
    enclosing_loops,
    erase,
    insert_before,
    is_leaf_copy,
    iterations_of,
    steps_in,
)


def _over_all_iterations(copy: plan.CopyOp) -> View | None:
    """What it reads in all, if it always runs, and nothing but its loops' counters moves it."""
    view, inner = copy.source, cast(Operation, copy)
    axes, offsets = view.axes, list(view.dynamic)
    while isinstance(loop := inner.parent_op(), scf.ForOp):
        steps = [offset for offset in offsets if counts_iterations(offset.index_value, loop)]
        if [step.limit for step in steps] != [iterations_of(loop)]:
            return None
        axes.append((steps[0].limit, steps[0].stride))
        offsets.remove(steps[0])
        inner = loop
    if offsets or not isinstance(loop, func.FuncOp):
        return None
    whole = view.with_axes(axes)._replace(dynamic=())
    return whole.permuted(whole.memory_order)


def _comes_first(copy: plan.CopyOp, loop: Operation, order: ProgramOrder) -> bool:
    """Whether, in `loop`, no other op uses an element of the target before the copy writes it."""
    own, scope = Access(copy, 0, copy.source), loop.parent
    assert scope is not None
    others = [use for use in accesses(copy.target.buffer) if use.op is not copy]
    within = [use for use in others if loop.is_ancestor(use.op)]
    return not any(order.clobbers(use, own, scope) for use in within)


def copy_whole_leaves(function: func.FuncOp, order: ProgramOrder) -> None:
    """`order` does not know the new copies."""
    found: list[tuple[plan.CopyOp, Operation, View]] = []
    for op in steps_in(function):
        if isinstance(op, plan.CopyOp) and is_leaf_copy(op) and not op.is_contiguous:
            loops, whole = list(enclosing_loops(op)), _over_all_iterations(op)
            if loops and whole and whole.is_dense and _comes_first(op, loops[-1], order):
                found.append((op, loops[-1], whole))
    for op, loop, whole in found:
        copy = plan.CopyOp.on(whole, whole._replace(buffer=op.target.buffer))
        insert_before(loop, copy)
        copy.location = op.location
        erase(op)
