"""The transposes of the linear ops: what each operand receives from the result's cotangent `t`.

In forward mode, such an op is its own derivative.
"""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.symbolic import product
from kina.transforms.ad.sums import Part, Rows, Window
from kina.transforms.editing import inverse_permutation
from kina.transforms.terms import Term, where

Transpose = Callable[[Any, int, k.Tensor, Term], Part]
"""Takes the op, the position and the type of one of its operands, and `t`."""

_MOST_SELECTS = 4
"""`take_along_axis` of up to this many elements transposes to selects, which fuse."""


def _update_slice(op: k.UpdateSliceOp, position: int, x: k.Tensor, t: Term) -> Part:
    axis = op.axis.data
    if position == 0:
        zeros = t.emit.full(x.with_shape(k.Tensor.of(op.update).shape), 0)
        return t.update_slice(axis, op.start, zeros)
    return t.slice(axis, op.start, x.shape[axis])


def _scatter_add(op: k.ScatterAddOp, position: int, x: k.Tensor, t: Term) -> Part:
    return t if position == 0 else t.emit(k.GatherOp(t.value, op.index))


def matmul_part(op: k.MatmulOp, position: int, t: Term) -> Term:
    """A product is linear in each operand alone."""
    lhs, rhs = map(t.emit.term, op.operands)
    left, right = (t, rhs.transpose()) if position == 0 else (lhs.transpose(), t)
    view = op.operands[position].owner
    if isinstance(view, k.TransposeOp) and view.permutation.data[-2] == view.type.rank - 1:
        # The product comes out in the layout of the tensor behind the view, and needs no copy.
        return (right.transpose() @ left.transpose()).transpose()
    return left @ right


def _take_along_axis(op: k.TakeAlongAxisOp, position: int, x: k.Tensor, t: Term) -> Part:
    emit, index, axis = t.emit, t.emit.term(op.index), op.axis.data
    count = index.type.shape[axis]
    if isinstance(count, int) and count <= (1 if x.dtype.is_half else _MOST_SELECTS):
        here = emit(k.IotaOp(x.with_dtype(index.type.dtype), axis))

        def select(which: int) -> Term:
            chosen, part = (term.slice(axis, which, 1).broadcast(x.shape) for term in (index, t))
            return where(here.equals(chosen), part, 0)

        return sum(map(select, range(1, count)), select(0))

    index = index.cast(k.index_dtype(x.size))
    flat = index * product(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis:
            flat += emit(k.IotaOp(index.type, other)) * product(x.shape[other + 1 :])
    return Rows((x.size,), flat.value, t)


def _windows(op: k.WindowsOp, position: int, x: k.Tensor, t: Term) -> Part:
    axis = op.axis.data
    return t.emit(k.OverlapAddOp(t.value, axis, x.shape[axis], op.stride.data, op.dilation.data))


def _overlap_add(op: k.OverlapAddOp, position: int, x: k.Tensor, t: Term) -> Part:
    axis = op.axis.data
    sizes = x.shape[axis], x.shape[axis + 1]
    return t.windows(axis, 0, sizes, (op.stride.data, op.dilation.data))


TRANSPOSES: dict[type[Operation], Transpose] = {
    k.CastOp: lambda op, _, x, t: t.cast(x.dtype),
    k.ToOp: lambda op, _, x, t: t.emit(k.ToOp(t.value, x.placement)),
    k.ReshapeOp: lambda op, _, x, t: t.reshape(x.shape),
    k.TransposeOp: lambda op, _, x, t: t.transpose(inverse_permutation(op)),
    k.BroadcastOp: lambda op, _, x, t: t.summed_to(x.with_dtype(t.type.dtype)),
    k.SumOp: lambda op, _, x, t: t.spread(op.axes.data, x.shape),
    k.SliceOp: lambda op, _, x, t: Window(op.axis.data, op.start, t),
    k.UpdateSliceOp: _update_slice,
    k.GatherOp: lambda op, _, x, t: Rows(x.shape, op.index, t),
    k.ScatterAddOp: _scatter_add,
    k.TakeAlongAxisOp: _take_along_axis,
    k.FlipOp: lambda op, _, x, t: t.flip(op.axis.data),
    k.CumsumOp: lambda op, _, x, t: t.emit(k.CumsumOp(t.value, op.axis.data, op.reverse is None)),
    k.WindowsOp: _windows,
    k.OverlapAddOp: _overlap_add,
}
