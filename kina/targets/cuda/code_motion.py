"""Tells whether steps may change places, once buffers are written more than once."""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation

from kina.dialects import plan
from kina.dialects.plan import View
from kina.targets.cuda.operands import accesses_of, is_temporary
from kina.transforms.plan.memory.hazards import may_overlap
from kina.transforms.plan.rewriting import steps_in

_FARTHEST = 64
"""How many ops away a rewrite looks, so that a long block takes no more than linear time."""


def with_inner_steps(op: Operation) -> list[Operation]:
    return [op] if op.dialect_name() == "plan" else steps_in(op)


def reads_and_writes(op: Operation) -> tuple[list[View], list[View]]:
    """Those of a step, or of all the steps within a loop or a branch."""
    accesses = [access for step in with_inner_steps(op) for access in accesses_of(step)]
    reads = [view for access in accesses for view in access.reads if not is_temporary(view)]
    return reads, [view for access in accesses for view in access.writes if not is_temporary(view)]


def checks_an_index(op: Operation) -> bool:
    return any(isinstance(step, plan.CheckIndexOp) for step in with_inner_steps(op))


def overlaps(first: Sequence[View], second: Sequence[View]) -> Iterator[tuple[View, View]]:
    return ((a, b) for a in first for b in second if a.buffer is b.buffer and may_overlap(a, b))


def can_pass(op: Operation, others: Sequence[Operation]) -> bool:
    """Whether `op` may move to the other side of them. It stays on its side of an index check."""
    reads, writes = reads_and_writes(op)
    makers = {operand.owner for access in accesses_of(op) for operand in access.operands}
    for other in others:
        other_reads, other_writes = reads_and_writes(other)
        if other in makers or checks_an_index(other):
            return False
        if any(overlaps(writes, other_reads + other_writes)) or any(overlaps(reads, other_writes)):
            return False
    return True


def neighbours(op: Operation, forwards: bool) -> list[Operation]:
    """The ops on one side of it, nearest first."""
    ops: list[Operation] = []
    while (near := op.next_op if forwards else op.prev_op) and len(ops) < _FARTHEST:
        ops.append(op := near)
    return ops
