"""Decides which temporaries of a device kernel live in shared memory."""

import math
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.kernels import emitter_of

SHARED_BYTES = 32 << 10
"""What temporaries may take of the 48 KB that a block can have. Reductions need the rest."""
_ALIGNMENT = 16


def row_bytes(buffer: SSAValue, rows: int) -> int:
    size = fixed(plan.size_of(buffer)) // rows * plan.itemsize(buffer)
    return size + -size % _ALIGNMENT


@dataclass
class SpillTemporaries(RewritePattern):
    """Moves to the arena those whose rows overflow it. Tile kernels keep theirs in registers."""

    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.KernelOp) or op.placement is not Placement.DEVICE:
            return
        if not op.temporaries or emitter_of(op, self.gpu):
            return
        rows, used = math.prod(all_fixed(op.nests[0].shape[: op.outer.data])), 0
        for alloc in sorted(op.temporaries, key=lambda alloc: row_bytes(alloc.buffer, rows)):
            used += row_bytes(alloc.buffer, rows)
            if used > SHARED_BYTES:
                alloc.detach()
                rewriter.insert(alloc)
