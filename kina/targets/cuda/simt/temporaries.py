"""Decides which temporaries of a device kernel live in shared memory."""

import math

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import plan

SHARED_BYTES = 32 << 10
"""What temporaries may take of the 48 KB that a block can have. Reductions need the rest."""
_ALIGNMENT = 16


def row_bytes(buffer: SSAValue, rows: int) -> int:
    size = plan.size_of(buffer) // rows * plan.itemsize(buffer)
    return size + -size % _ALIGNMENT


def _spill(kernel: plan.KernelOp) -> None:
    allocs = [op for op in kernel.body.block.ops if isinstance(op, plan.AllocOp)]
    rows, used = math.prod(kernel.nests[0].shape[: kernel.outer.data]), 0
    for alloc in sorted(allocs, key=lambda alloc: row_bytes(alloc.buffer, rows)):
        used += row_bytes(alloc.buffer, rows)
        if used > SHARED_BYTES:
            alloc.detach()
            Rewriter.insert_op(alloc, InsertPoint.before(kernel))


def is_on_device(op: plan.KernelOp | plan.AccessOp) -> bool:
    """Whether it writes device memory."""
    writer = op.body.block.last_op if isinstance(op, plan.KernelOp) else op
    assert isinstance(writer, plan.AccessOp)
    return plan.space_of(writer.operands[writer.read_count]) == plan.DEVICE


class SpillTemporariesPass(ModulePass):
    """Move to the arena the temporaries of device kernels whose rows overflow shared memory."""

    name = "kina-spill-temporaries"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in [each for each in op.walk() if isinstance(each, plan.KernelOp)]:
            if is_on_device(kernel):
                _spill(kernel)
