"""Decides which way round the CPU takes a contraction, and where its sums go."""

from typing import cast

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.symbolic import Polynomial, Size, at_most, typical
from kina.targets.cpu.gemm.byte_formats import byte_operands
from kina.targets.cpu.gemm.operands import Operand, result_matrix
from kina.targets.cpu.small.product_shapes import (
    is_small_product,
    is_smaller_transposed,
    store_right_operand,
)
from kina.transforms.plan.rewriting import allocate, detach_epilogue, insert_after

_LEAST_CALL, _LEAST_COLUMNS = 256, 16
"""Elements that repay a call of the epilogue, and columns that fill its vectors."""
_MOST_FIELDS = 4
"""A last loop this short is the fields of a byte, or as bad."""
_LEAST_LOCAL_BYTES = 256 * 1024
"""Smaller sums stay in the cache wherever they are."""
_LEAST_LOCAL_EXTENT = 32
"""A thinner product has methods of its own, which need wide blocks."""


def _stored_sums(op: ContractOp) -> list[tuple[View, View]]:
    """Each output that is the sum itself and could be accumulated in, with its matrix."""
    views = (view for n, view in enumerate(op.outputs) if op.stores_the_sum(n))
    return [(view, matrix) for view in views if (matrix := result_matrix(op, view))]


def _has_rows(matrix: View) -> bool:
    """Whether they are contiguous."""
    return matrix.strides[-1] in (0, 1)


def _least(size: Size) -> int:
    """For comparing extents. One that may turn out to be few rows counts as that."""
    return 2 if isinstance(size, Polynomial) else size


def _is_better_transposed(op: ContractOp) -> bool:
    a, b = Operand.both(op)
    as_given, swapped = byte_operands(a, b), byte_operands(b, a)
    if as_given or swapped:  # the larger operand is the one to stream
        return not as_given or (bool(swapped) and _least(b.extent) < _least(a.extent))
    if not (a.plain() and b.plain()) and 1 in (a.extent, b.extent):
        return a.extent != 1
    return any(not _has_rows(matrix) for _, matrix in _stored_sums(op)[:1])


def _transpose(op: ContractOp) -> None:
    batch, rows, columns, reduction = op.ranks.data
    views, split, end = op.over_all_loops(), batch + rows, batch + rows + columns
    order = [*range(batch), *range(split, end), *range(batch, split), *range(end, end + reduction)]
    lhs, rhs, inputs, outputs = op.groups
    views = [*views[len(lhs) :][: len(rhs)], *views[: len(lhs)], *views[len(lhs) + len(rhs) :]]
    op.set_groups([rhs, lhs, inputs, outputs])
    op.set_loops([view.permuted(order) for view in views], (batch, columns, rows, reduction))
    left, right = op.lhs_body.detach_block(0), op.rhs_body.detach_block(0)
    op.lhs_body.add_block(right)
    op.rhs_body.add_block(left)


def _lengthen_last_loop(op: ContractOp) -> None:
    """A prologue's vectors run along the last loop, and a byte's two nibbles would not fill one."""
    *_, outer, inner = 1, *op.loops.reduction
    is_short = at_most(inner, _MOST_FIELDS) and not at_most(outer, _MOST_FIELDS)
    if is_short and not byte_operands(*Operand.both(op)):
        *others, second_last, last = range(sum(op.ranks.data))
        views = [view.permuted([*others, last, second_last]) for view in op.over_all_loops()]
        op.set_loops(views, op.ranks.data)


def _has_small_blocks(op: ContractOp, nest: NestOp) -> bool:
    """Whether the epilogue would be called so often that it had better run afterwards."""
    views, (_, _, column_rank) = plan.coalesced_by_kind(nest.loop_views, op.ranks.data[:3])
    shape = views[0].shape
    rows, columns = typical(shape[-1 - column_rank]), typical(shape[-1])
    is_small = rows * columns < _LEAST_CALL or columns < _LEAST_COLUMNS
    return is_small and rows * columns < typical(views[0].size)


def _keeps_sums_local(op: ContractOp, nest: NestOp) -> bool:
    """Whether each block of sums should go no further than the scratch of its thread.

    Such blocks are narrow, which slows the epilogue's other reads and writes. That does not pay if
    an output has the type of the sums, since the two can often share memory.
    """
    if any(plan.element_of(view.buffer) == op.accumulator for view in nest.outputs):
        return False
    (sums,), (_, m, n, _) = op.outputs, op.loops.sizes
    is_large = typical(sums.size) * plan.itemsize(sums.buffer) >= _LEAST_LOCAL_BYTES
    is_thick = at_most(_LEAST_LOCAL_EXTENT, m) and at_most(_LEAST_LOCAL_EXTENT, n)
    return is_large and is_thick and not byte_operands(*Operand.both(op))


class SelectProduct(RewritePattern):
    """Leaves a contraction that writes one matrix with contiguous rows.

    Any epilogue becomes a nest that follows it in a kernel, and runs on each finished block.
    A small product keeps its epilogue, and may write in any order.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is not Placement.HOST or op.direct:
            return
        op.merge_loops()
        if is_smaller_transposed(op):
            _transpose(op)
        if is_small_product(op):
            return store_right_operand(op)
        if _is_better_transposed(op):
            _transpose(op)
        _lengthen_last_loop(op)
        stored = next((view for view, matrix in _stored_sums(op) if _has_rows(matrix)), None)
        if op.outputs == [stored] and not op.inputs:
            return
        sums = stored or allocate(op, op.accumulator, op.outputs[0].shape, op.outputs[0])
        nest = detach_epilogue(op, sums)
        if _has_small_blocks(op, nest):
            nest.set_loop_views([view.squeezed() for view in nest.loop_views])
            return insert_after(op, plan.KernelOp([nest], 0))
        insert_after(op, kernel := plan.KernelOp([nest], 0))
        moved: list[Operation] = [op]
        if not stored and _keeps_sums_local(op, nest):
            moved.insert(0, cast(Operation, sums.buffer.owner))
        for each in moved:
            each.detach()
            kernel.body.block.insert_op_before(each, nest)
