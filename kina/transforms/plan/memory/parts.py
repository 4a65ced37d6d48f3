"""Lets a part of a buffer that is taken out, updated and put back stay where it is.

Bufferization copies the part, updates it, copies the whole, and then puts the part in. If the
whole is copied first and the part taken from that copy, the part comes from where it goes.
"""

from collections.abc import Iterator

from xdsl.ir import Block, Operation

from kina.dialects import plan
from kina.dialects.plan import View
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.memory.updates import starts_an_update


def _copies_into(view: View, block: Block) -> Iterator[plan.CopyOp]:
    ops = (use.op for use in accesses(view.buffer) if use.is_write)
    return (op for op in ops if isinstance(op, plan.CopyOp) and op.parent is block)


def _parts_put_back(whole: plan.CopyOp, block: Block) -> Iterator[tuple[plan.CopyOp, View]]:
    """Each copy that takes out such a part, and where its source will be in the new buffer."""
    for back in _copies_into(whole.target, block):
        old = back.target.placed_in(whole.source)
        if back is whole or old is None:
            continue
        if len(old.dynamic) < len(whole.source.dynamic + back.target.dynamic):
            continue  # A broadcast drops the index, which may not be known where the part is taken.
        for out in _copies_into(back.source, block):
            if out.source.size != old.size:
                continue
            new = back.target.reshaped(out.source.shape)
            if new and old.reshaped(out.source.shape) == out.source:
                yield out, new


def _may_come_first(whole: plan.CopyOp, out: plan.CopyOp) -> bool:
    """Whether `out` is earlier, and no op between them uses the old buffer or the new one."""
    if not set(whole.source.dynamic) <= set(out.source.dynamic):
        return False  # an index may not be known yet
    buffers = {view.buffer for view in whole.views}
    op: Operation | None = whole
    while (op := op.prev_op) is not out:
        if op is None or any(not buffers.isdisjoint(inner.operands) for inner in op.walk()):
            return False
    return True


def take_parts_from_copies(block: Block) -> None:
    """The block's temporaries must be declared at its start."""
    for whole in [op for op in block.ops if isinstance(op, plan.CopyOp)]:
        if not starts_an_update(whole) or not whole.target.is_dense:
            continue
        for out, source in _parts_put_back(whole, block):
            if _may_come_first(whole, out):
                block.insert_op_before(block.detach_op(whole), out)
                out.source = source
                break
