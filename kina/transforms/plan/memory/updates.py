"""Orders the updates of a large buffer in a loop, so that they can be made in place.

Bufferization writes an update as a copy of the whole buffer, and then writes to parts of the copy.
The copy can go only if nothing reads the old buffer after the first of those writes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import plan
from kina.dialects.plan import View
from kina.symbolic import less, typical
from kina.transforms.plan.memory.hazards import Access, accesses
from kina.transforms.plan.rewriting import (
    allocate,
    blocks_in,
    enclosing_loops,
    insert_before,
    planned_functions,
    steps_in,
)

LEAST_ELEMENTS = 256
"""A smaller buffer is copied about as quickly as a part of it is written."""


class Update(NamedTuple):
    start: Operation
    """The copy, or the branch or loop that holds it."""
    old: View


def _with_inner_steps(op: Operation) -> list[Operation]:
    return [op] if op.dialect_name() == "plan" else [op, *steps_in(op)]


def copies_in(op: Operation) -> list[plan.CopyOp]:
    return [step for step in _with_inner_steps(op) if isinstance(step, plan.CopyOp)]


def starts_an_update(op: plan.CopyOp) -> bool:
    """Whether it fills a large new buffer, which other ops then write to."""
    target, size = op.target, op.target.size
    if less(size, LEAST_ELEMENTS) or size != plan.size_of(target.buffer) or op.is_transfer:
        return False
    is_new = (
        isinstance(target.buffer.owner, plan.AllocOp) and target.buffer.owner.parent is op.parent
    )
    return is_new and any(use.is_write and use.op is not op for use in accesses(target.buffer))


def updates_in(block: Block) -> Iterator[Update]:
    """If the block is in a loop, those of large buffers, in order."""
    if block.first_op is None or not any(enclosing_loops(block.first_op)):
        return
    for op in list(block.ops):
        for copy in filter(starts_an_update, copies_in(op)):
            if typical(copy.source.size) < typical(plan.size_of(copy.source.buffer)):
                continue  # a copy of a part cannot replace the whole
            # What is made or carried within `op` is a matter for the blocks in there.
            writers = (use.op for use in accesses(copy.source.buffer) if use.is_write)
            if not any(map(op.is_ancestor, (copy.source.buffer.owner, *writers))):
                yield Update(op, copy.source)


class _Effects(NamedTuple):
    reads: set[SSAValue]
    """Buffers and scalars."""
    writes: set[SSAValue]
    checks: bool
    prints: bool

    @staticmethod
    def of(op: Operation) -> "_Effects":
        steps = _with_inner_steps(op)
        written = (v.buffer for s in steps if isinstance(s, plan.AccessOp) for v in s.writes)
        return _Effects(
            {operand for step in steps for operand in step.operands},
            {*written, *op.results},
            any(isinstance(step, plan.CheckIndexOp) for step in steps),
            any(isinstance(step, plan.PrintOp) for step in steps),
        )


def _delay(update: Update, block: Block) -> None:
    """Runs first all that does not depend on the update.

    Nothing passes a print. A check in a region guards only that region, so only another check may
    not pass it. The copies that end the block stay last, since fusion moves reads down to them.
    """
    *ops, end = block.ops
    delayed = [update.start]
    reads, writes, has_check, is_fenced = _Effects.of(update.start)
    for op in ops[ops.index(update.start) + 1 :]:
        own = _Effects.of(op)
        is_fenced |= own.prints or (own.checks and has_check)
        ends_block = isinstance(op, plan.CopyOp) and op.target.buffer.owner.parent is not block
        depends = not writes.isdisjoint(own.reads) or not reads.isdisjoint(own.writes)
        if is_fenced or ends_block or depends:
            delayed.append(op)
            reads |= own.reads
            writes |= own.writes
            has_check |= own.checks
            is_fenced |= isinstance(op, plan.CheckIndexOp)
    for op in delayed:
        op.detach()
    Rewriter.insert_op(delayed, InsertPoint.before(end))


class _Order:
    """The positions of a block's ops. An op in a region has that of the op around it."""

    def __init__(self, block: Block):
        self._block = block
        self._positions = {op: position for position, op in enumerate(block.ops)}

    def of(self, maker: Operation | Block) -> int:
        """-1 for what comes from outside the block."""
        op = maker if isinstance(maker, Operation) else maker.parent_op()
        step = op and self._block.find_ancestor_op_in_block(op)
        return -1 if step is None else self._positions[step]


def _late_reads(update: Update, order: _Order) -> list[Access]:
    """Those of the old value after the update has started."""
    start = order.of(update.start)
    uses = [use for use in accesses(update.old.buffer) if order.of(use.op) > start]
    writes = [order.of(use.op) for use in uses if use.is_write]
    return [use for use in uses if not use.is_write and all(order.of(use.op) < w for w in writes)]


def _save(read: Access, before: Operation) -> None:
    """Has `read` use a copy of its elements, which is made before the update."""
    view, views = read.view, read.op.views
    moving = [axis for axis, stride in enumerate(view.strides) if stride]
    source = view.permuted(moving)
    saved = allocate(before, plan.element_of(view.buffer), source.shape, view)
    insert_before(before, plan.CopyOp.on(source, saved))
    strides = dict(zip(moving, saved.strides, strict=True))
    views[read.operand] = saved.with_axes((n, strides.get(a, 0)) for a, n in enumerate(view.shape))
    read.op.set_views(views)


def _put_reads_first(update: Update, block: Block) -> None:
    if not _late_reads(update, _Order(block)):
        return
    _delay(update, block)
    # It is cheaper to copy the few old elements that are still needed than all the others.
    late = _late_reads(update, order := _Order(block))
    indices = (offset.index_value.owner for use in late for offset in use.view.dynamic)
    are_known = all(order.of(maker) < order.of(update.start) for maker in indices)
    if are_known and 4 * sum(typical(use.view.footprint) for use in late) <= typical(
        update.old.size
    ):
        for use in late:
            _save(use, update.start)


class OrderUpdatesPass(ModulePass):
    """In loops, put each update of a large buffer after the reads of its old value."""

    name = "kina-order-updates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in [block for function in planned_functions(op) for block in blocks_in(function)]:
            for update in list(updates_in(block)):
                _put_reads_first(update, block)
