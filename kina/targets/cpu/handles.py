"""Stores each matrix of a handle in the order in which its product reads it.

It runs once kernels are chosen, so it knows that order. The preparer gains the copies that every
call would otherwise make.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import identity_body, is_identity
from kina.signature import preparer_of
from kina.symbolic import Size, at_most, divides, fixed, is_fixed
from kina.targets.cpu.gemm import dots
from kina.targets.cpu.gemm.operands import Operand
from kina.targets.cpu.small.product_shapes import is_small_product
from kina.transforms.plan.rewriting import (
    allocate,
    erase,
    insert_after,
    parameter_count,
    planned_functions,
)


class _Move(NamedTuple):
    """A copy within one block of a buffer. Only the layouts of the views count."""

    source: View
    target: View


def _is_whole_block(view: View, strides: Sequence[Size] = ()) -> bool:
    """Whether `view` has each element of one block of its buffer once, wherever `strides` lead."""
    if not is_fixed((*view.shape, *view.strides, plan.size_of(view.buffer))) or not view.size:
        return False
    starts = view.offset, plan.size_of(view.buffer), *strides, *(d.stride for d in view.dynamic)
    is_aligned = all(divides(view.size, start) for start in starts)
    return is_aligned and view.permuted(view.memory_order).is_dense


def _at_start(view: View) -> View:
    return view._replace(offset=0, dynamic=())


def _packable(op: Operation, buffer: SSAValue) -> View | None:
    """One `[k, n]` matrix of `buffer`, if `op` only reads those, and would pack them."""
    if not isinstance(op, ContractOp) or op.direct or is_small_product(op):
        return None
    a, b = Operand.both(op)
    matrices = b.plain()
    if not matrices or matrices.buffer is not buffer or list(op.operands).count(buffer) > 1:
        return None
    *batch, columns, steps = matrices.axes
    matrix = matrices.with_axes([steps, columns])
    if at_most(a.extent, dots.MOST_ROWS) or b.extent == 1:  # these are read in place
        return None
    if (left := a.plain()) and left.strides[-1] != 1:  # which would have to be packed as well
        return None
    return _at_start(matrix) if _is_whole_block(matrix, [by for _, by in batch]) else None


def _pack(buffer: SSAValue, panel_bytes: int) -> list[_Move]:
    users = [use.operation for use in buffer.uses]
    matrix, *others = {_packable(op, buffer) for op in users} or [None]
    if others or not matrix:
        return []
    for op in users:
        cast(ContractOp, op).packed = UnitAttr()
    (k, down), (n, across) = matrix.axes
    width = panel_bytes // plan.itemsize(buffer)
    panels, rest = divmod(fixed(n), width)
    whole = matrix.with_axes([(panels, width * across), (k, down), (width, across)])
    last = matrix.with_axes([(k, down), (rest, across)])._replace(offset=panels * width * across)
    return [
        _Move(whole, View.dense(buffer, whole.shape)),
        _Move(last, View.dense(buffer, last.shape)._replace(offset=whole.size)),
    ]


def _take_copy(buffer: SSAValue) -> list[_Move]:
    """If all that reads `buffer` is a copy to a temporary, the buffer takes that one's place."""
    nest = buffer.get_user_of_unique_use()
    if not isinstance(nest, NestOp) or nest.reduces or not is_identity(nest.body.block):
        return []
    (source, target), kernel = nest.views, cast(Operation, nest.parent_op())
    alloc, uses = target.buffer.owner, [u for u in target.buffer.uses if u.operation is not nest]
    is_own = isinstance(alloc, plan.AllocOp) and alloc.parent is kernel.parent
    if not is_own or len(kernel.regions[0].block.ops) > 1 or target.dynamic:
        return []
    if not _is_whole_block(source) or not _is_whole_block(target):
        return []
    is_written = any(u.index >= cast(plan.AccessOp, u.operation).read_count for u in uses)
    if is_written or target.size != plan.size_of(target.buffer):
        return []
    place = source.with_axes([(source.size, 1)])
    for reader in {cast(plan.AccessOp, use.operation) for use in uses}:
        moved = (v.placed_in(place) if v.buffer is target.buffer else v for v in reader.views)
        reader.set_views([cast(View, view) for view in moved])
    erase(kernel)
    erase(cast(Operation, alloc))
    return [_Move(_at_start(source), target)]


def _rearrange(preparer: FuncOp, result: SSAValue, moves: Sequence[_Move]) -> None:
    """Has `preparer` make these moves in each block of one of its results."""
    block, size = preparer.body.block, fixed(sum(move.source.size for move in moves))
    users = {block.find_ancestor_op_in_block(use.operation) for use in result.uses}
    first, *_, last = [op for op in block.ops if op in users] * 2
    element, count = plan.element_of(result), plan.size_of(result) // size
    old = allocate(first, element, [count, size], View.dense(result, [])).buffer
    result.replace_all_uses_with(old)
    for move in moves:
        source, target = (
            view.with_axes([(count, size), *view.axes])._replace(buffer=buffer)
            for view, buffer in zip(move, (old, result), strict=True)
        )
        if source.size:
            nest = NestOp.of([source.squeezed()], [target.squeezed()], identity_body(element))
            insert_after(last, plan.KernelOp([nest], 0))


def bound_buffers(module: ModuleOp) -> dict[SSAValue, tuple[FuncOp, SSAValue]]:
    """Each parameter that comes from a handle, with its preparer and the result that it is."""
    functions = {function.sym_name.data: function for function in planned_functions(module)}
    return {
        buffer: (preparer, result)
        for name, function in functions.items()
        if (preparer := functions.get(preparer_of(name)))
        for result, buffer in zip(
            preparer.args[parameter_count(preparer) :], function.args, strict=False
        )
    }


@dataclass(frozen=True)
class LayOutHandlesPass(ModulePass):
    """Pack the matrices of a handle once, as it is made, for the products that read them."""

    name = "kina-lay-out-handles"
    panel_bytes: int = 256
    """Of one row of a panel."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for buffer, (preparer, result) in bound_buffers(op).items():
            is_host = plan.placement_of(buffer) is Placement.HOST
            if is_host and (moves := _take_copy(buffer) or _pack(buffer, self.panel_bytes)):
                _rearrange(preparer, result, moves)
