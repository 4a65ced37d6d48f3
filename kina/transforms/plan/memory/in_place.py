"""Gives the new value of an update the buffer of the old one, if that is never read again."""

from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.plan import View
from kina.transforms.plan.memory.hazards import Access, ProgramOrder, accesses
from kina.transforms.plan.memory.updates import Update, copies_in, updates_in
from kina.transforms.plan.rewriting import LOOPS, erase


def _new_buffer(update: Update, block: Block) -> SSAValue | None:
    """The copy's, or a result of the branch: one that may be given the old value, if any is."""
    old = update.old.buffer
    copies = sorted(copies_in(update.start), key=lambda copy: copy.source.buffer is not old)
    targets = (copy.target.buffer for copy in copies)
    fitting = (new for new in targets if new.type == old.type and new is not old)
    return next((new for new in fitting if new.owner.parent is block), None)


def _ends_an_iteration(write: Access, block: Block) -> bool:
    is_whole = write.view.size == plan.size_of(write.view.buffer)
    is_copy = write.is_write and isinstance(write.op, plan.CopyOp) and write.op.parent is block
    return is_whole and is_copy and isinstance(block.parent_op(), LOOPS)


def _is_free_for(update: Update, new: SSAValue, block: Block, order: ProgramOrder) -> bool:
    """Whether the old buffer is unused from the end of the update to the last use of `new`."""
    old, uses = update.old.buffer, accesses(new)
    start, stop = order.start[update.start], order.end[update.start] + 1
    if update.old != View.dense(old, update.old.shape) or order.lifetime(uses, block).start < start:
        return False
    later = list(order.accesses_during(old, stop, order.end[cast(Operation, block.last_op)]))
    if old.owner.parent is block:
        return not later and isinstance(old.owner, plan.AllocOp)
    # A carry, which gets its next value after all that.
    if len(later) != 1 or not _ends_an_iteration(last := later[0], block):
        return False
    at_end = [use for use in uses if order.start[use.op] >= order.start[last.op]]
    return all(use.op is last.op and use.view.layout == last.view.layout for use in at_end)


def reuse_old_buffers(block: Block, order: ProgramOrder) -> None:
    """This leaves copies from a buffer to itself."""
    for update in updates_in(block):
        new = _new_buffer(update, block)
        if new is None or not _is_free_for(update, new, block, order):
            continue
        old, start = update.old.buffer, update.start
        moved = [use._replace(view=use.view._replace(buffer=old)) for use in accesses(new)]
        during = list(order.accesses_during(old, order.start[start], order.end[start] + 1))
        if not order.any_clobbers(
            [use for use in moved if start.is_ancestor(use.op)], during, block
        ):
            order.relocate(moved)
            erase(cast(Operation, new.owner))
