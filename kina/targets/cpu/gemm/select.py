"""Cuts a contraction down to what `gemm.c` takes: plain matrices, and an epilogue in memory."""

from xdsl.dialects.builtin import IntegerType
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import is_identity
from kina.transforms.plan.rewriting import (
    allocate,
    detach_epilogue,
    erase,
    insert_after,
    insert_before,
    store_side,
)


def _is_matrix(view: View, batch: int, first: int) -> bool:
    """Whether the `first` axes after the batch can be merged, and so can the rest."""
    (merged,) = plan.coalesced([view], batch + first)
    return len(merged.shape) <= batch + first + 1 and (
        len(plan.coalesced([view], batch, batch + first)[0].shape) <= len(view.shape) - first + 1
    )


def _place_for_sums(op: ContractOp) -> View:
    """An output that is the sum itself, or else a temporary."""
    batch, rows, _, _ = op.ranks.data
    for n, view in enumerate(op.outputs):
        if op.stores_the_sum(n) and _is_matrix(view, batch, rows):
            return view
    return allocate(op, op.accumulator, op.outputs[0].shape, op.outputs[0])


def _as_reduction(op: ContractOp) -> None:
    lhs, rhs, result = (view.squeezed() for view in op.over_all_loops())
    body = Block(arg_types=[op.accumulator] * 2)
    body.add_op(plan.YieldOp(Builder.at_end(body)("muli", *body.args)))
    insert_before(op, plan.KernelOp([NestOp.of([lhs, rhs], [result], body, ["addi"])], 0))
    erase(op)


class SelectProduct(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is not Placement.HOST:
            return
        batch, rows, _, reduction = op.ranks.data
        if not is_identity(op.lhs_body.block) or not _is_matrix(op.lhs[0], batch, rows):
            store_side(op, "lhs")
        if not is_identity(op.rhs_body.block) or not _is_matrix(op.rhs[0], batch, reduction):
            store_side(op, "rhs")
        sums = _place_for_sums(op)
        nest = detach_epilogue(op, sums) if op.outputs != [sums] else None
        op.merge_loops()
        is_integer = isinstance(op.accumulator, IntegerType)
        if nest is not None:
            matrices = [view.reshaped(op.outputs[0].shape) for view in nest.loop_views]
            if op.loops.batch or None in matrices or is_integer:
                nest.set_loop_views([view.squeezed() for view in nest.loop_views])
                insert_after(op, plan.KernelOp([nest], 0))
            else:
                nest.set_loop_views([view for view in matrices if view])
                insert_after(op, kernel := plan.KernelOp([nest], 0))
                op.detach()
                kernel.body.block.insert_op_before(op, nest)
        if is_integer:
            _as_reduction(op)
