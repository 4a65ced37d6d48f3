"""Removes copies, by making a temporary live where it would be copied to.

This one rule gives results that are written straight to the caller's buffers, updates and loop
carries in place, stacks and concatenations filled by their producers, and products that are written
already transposed.
"""

from typing import cast

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import View
from kina.dialects.plan.scalars import is_identity
from kina.symbolic import typical
from kina.transforms.plan.memory.hazards import (
    Access,
    ProgramOrder,
    accesses,
    counts_iterations,
    may_overlap,
)
from kina.transforms.plan.memory.in_place import reuse_old_buffers
from kina.transforms.plan.memory.leaf_copies import copy_whole_leaves
from kina.transforms.plan.memory.parts import take_parts_from_copies
from kina.transforms.plan.rewriting import blocks_in, planned_functions, steps_in

_LEAST_SPLIT = 1 << 12
"""Elements whose copy costs more than a product loses by having several axes of rows."""
_LEAST_SCATTERED, _LEAST_ROW = 1 << 16, 256
"""Elements of a stack, and of a row whose cache lines would not last until the next iteration."""


def _destination(copy: plan.CopyOp) -> View | None:
    """Where the copy puts the elements of its source buffer, if it takes each exactly once."""
    source, target = copy.views
    order = source.memory_order
    whole = source.permuted(order)
    if whole.is_dense and whole.size == plan.size_of(source.buffer) and not whole.dynamic:
        return target.permuted(order)
    return None


def _may_be_transposed(op: plan.ContractOp, role: str) -> bool:
    """Whether that operand is a plain matrix, which every target takes in either order."""
    bodies = {"lhs": op.lhs_body, "rhs": op.rhs_body}
    return op.ranks.data[1:] == (1, 1, 1) and is_identity(bodies.get(role, op.epilogue).block)


def _takes_each_column(access: Access, moved: View) -> bool:
    """Whether a loop would fill `moved` column by column, which the CPU does in blocks."""
    loop, is_alone = access.op.parent_op(), len(accesses(access.view.buffer)) == 2
    if not isinstance(loop, scf.ForOp) or not is_alone or not moved.buffer.has_one_use():
        return False
    return any(d.stride == 1 and counts_iterations(d.index_value, loop) for d in moved.dynamic)


def _scatters_rows(access: Access, moved: View) -> bool:
    """Whether a loop would fill a large stack an element at a time, to save one transpose."""
    row = access.view
    if not (access.is_write and row.dynamic and 1 in row.strides) or 1 in moved.strides:
        return False
    if _takes_each_column(access, moved):
        return False
    is_large = typical(plan.size_of(row.buffer)) >= _LEAST_SCATTERED
    return is_large and typical(row.size) >= _LEAST_ROW and access.op.placement is Placement.HOST


def _stays_fast(access: Access, moved: View) -> bool:
    """Whether the op could still load and store whole vectors."""
    if isinstance(access.op, plan.CopyOp) and access.op.is_transfer:
        return moved.is_dense
    if isinstance(access.op, plan.ContractOp) and _may_be_transposed(access.op, access.role):
        return 1 in moved.strides[-2:] or 1 in moved.shape[-2:]
    if isinstance(access.op, plan.CopyOp):
        return not _scatters_rows(access, moved)
    if 1 not in access.view.strides:
        return True
    return moved.strides[access.view.strides.index(1)] == 1


def _moved(uses: list[Access], place: View) -> list[Access] | None:
    moved: list[Access] = []
    for use in uses:
        view = use.view.placed_in(place)
        if view is None or not _stays_fast(use, view):
            return None
        moved.append(use._replace(view=view))
    return moved


def _split_rows(copy: plan.CopyOp) -> list[plan.ContractOp]:
    """Splits the rows of the products that use a large source where the target has gaps.

    An image then lives inside its padded copy. Gives the products that it has changed.
    """
    place, changed = _destination(copy), list[plan.ContractOp]()
    if not isinstance(copy.source.buffer.owner, plan.AllocOp) or place is None or place.is_dense:
        return changed
    if copy.placement is not Placement.HOST or typical(place.size) < _LEAST_SPLIT:
        return changed
    shape = plan.coalesced([place])[0].shape
    for op, operand, _ in accesses(copy.source.buffer):
        if isinstance(op, plan.ContractOp) and (role := op.role(operand)) != "rhs":
            batch, rows, *_ = op.ranks.data
            for axis, inner in op.views[operand].splits_for(shape) or ():
                if batch <= axis < batch + rows:
                    op.split_loop(op.loop_of(role, axis), inner)
                    changed.append(op)
    return changed


def _elide(copy: plan.CopyOp, order: ProgramOrder) -> bool:
    products = _split_rows(copy)
    is_elided = _move_source(copy, order)
    for product in products:
        product.merge_loops()
    return is_elided


def _move_source(copy: plan.CopyOp, order: ProgramOrder) -> bool:
    source, target = copy.views
    block, temporary = cast(Block, copy.parent), source.buffer.owner
    if source == target:
        block.erase_op(copy)
        return True
    if not isinstance(temporary, plan.AllocOp) or temporary.parent is not block or copy.is_transfer:
        return False
    uses = [use for use in accesses(source.buffer) if use.op is not copy]
    place = _destination(copy)
    if not uses or place is None or source.buffer is target.buffer:
        return False
    life, now = order.lifetime(uses, block), order.start[copy]
    indices = (offset.index_value.owner for offset in place.dynamic)
    if any(isinstance(op, Operation) and order.start[op] > life.start for op in indices):
        return False
    if any(use.is_write and order.start[use.op] > now for use in uses):
        return False
    if (moved := _moved(uses, place)) is None:
        return False

    # While the temporary lives, nothing else may write its new place or need what was there.
    earlier: list[Access] = []
    for other in order.accesses_during(target.buffer, life.start, max(life.stop, now)):
        if other.op is copy:
            continue
        if other.is_write and may_overlap(other.view, place):
            return False
        if order.start[other.op] < now:
            earlier.append(other)
    if order.any_clobbers(moved, earlier, block):
        return False

    block.erase_op(copy)
    order.relocate(moved)
    block.erase_op(temporary)
    return True


def _elide_all(copies: list[plan.CopyOp], order: ProgramOrder) -> None:
    """Last first, so that a chain of copies collapses onto its final destination."""
    while True:
        left = [copy for copy in copies if not _elide(copy, order)]
        if len(left) == len(copies):
            return
        copies = left


class ElideCopiesPass(ModulePass):
    """Write values where they are wanted, and update buffers in place."""

    name = "kina-elide-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in planned_functions(op):
            _declare_first(function)
            for block in blocks_in(function):
                take_parts_from_copies(block)
            order = ProgramOrder(function)
            for block in blocks_in(function):
                reuse_old_buffers(block, order)
            copies = [copy for copy in reversed(order.start) if isinstance(copy, plan.CopyOp)]
            _elide_all(copies, order)
            copy_whole_leaves(function, order)


def _declare_first(function: func.FuncOp) -> None:
    """Moves temporaries to the start of their blocks, where any op of the block may use them."""
    for alloc in [op for op in reversed(steps_in(function)) if isinstance(op, plan.AllocOp)]:
        block = cast(Block, alloc.parent)
        alloc.detach()
        block.insert_op_before(alloc, cast(Operation, block.first_op))
