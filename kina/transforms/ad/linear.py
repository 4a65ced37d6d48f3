"""The transposes of the linear ops: what each operand receives from the result's cotangent `t`."""

import math
from collections.abc import Container, Iterator

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.transforms.ad.cotangents import Part, Rows, Window
from kina.transforms.terms import Term, where

_MOST_SELECTS = 4
"""`take_along_axis` of up to this many elements transposes to selects, which fuse."""


def transpose(op: k.TensorOp, t: Term, active: Container[SSAValue]) -> Iterator[tuple[int, Part]]:
    """The position of each active operand of `op`, with its part of `t`."""
    start = 0
    operands = list(enumerate(op.operands))
    if isinstance(op, k.MatmulOp):
        # The left side is usually an activation. Made last, its part is in cache for the next op.
        operands.reverse()
    for position, operand in operands:
        if isinstance(op, k.ConcatOp):
            size = k.Tensor.of(operand).shape[op.axis.data]
            if operand in active:
                yield position, t.slice(op.axis.data, start, size)
            start += size
        elif operand in active:
            yield position, _part(op, position, k.Tensor.of(operand), t)


def _part(op: k.TensorOp, position: int, operand: k.Tensor, t: Term) -> Part:
    match op, position:
        case k.CastOp(), _:
            return t.cast(operand.dtype)
        case k.ToOp(), _:
            return t.emit(k.ToOp(t.value, operand.placement))
        case k.ReshapeOp(), _:
            return t.reshape(operand.shape)
        case k.TransposeOp() as view, _:
            return t.transpose([view.permutation.data.index(axis) for axis in range(operand.rank)])
        case k.BroadcastOp(), _:
            padded = (1,) * (t.type.rank - operand.rank) + operand.shape
            axes = [axis for axis, size in enumerate(t.type.shape) if size != padded[axis]]
            return t.sum(axes).reshape(operand.shape)
        case k.SumOp() as reduction, _:
            return t.spread(reduction.axes.data, operand.shape)
        case k.MatmulOp() as product, _:
            return _matmul_part(product, position, t)
        case k.SliceOp() as view, _:
            return Window(view.axis.data, view.start, t)
        case k.UpdateSliceOp() as write, 0:
            return t.update_slice(write.axis.data, write.start, t.emit.term(write.update).like(0))
        case k.UpdateSliceOp() as write, _:
            return t.slice(write.axis.data, write.start, operand.shape[write.axis.data])
        case k.GatherOp() as read, _:
            return Rows(operand.shape, read.index, t)
        case k.ScatterAddOp() as write, _:
            return t if position == 0 else t.emit(k.GatherOp(t.value, write.index))
        case k.TakeAlongAxisOp() as read, _:
            return _untake(t.emit.term(read.index), read.axis.data, operand, t)
        case _:
            raise NotImplementedError(f"{op.name} has no derivative")


def _matmul_part(op: k.MatmulOp, position: int, t: Term) -> Term:
    lhs, rhs = map(t.emit.term, op.operands)
    left, right = (t, rhs.transpose()) if position == 0 else (lhs.transpose(), t)
    view = op.operands[position].owner
    if isinstance(view, k.TransposeOp) and view.permutation.data[-2] == view.type.rank - 1:
        # The product comes out in the layout of the tensor behind the view, and needs no copy.
        return (right.transpose() @ left.transpose()).transpose()
    return left @ right


def _untake(index: Term, axis: int, x: k.Tensor, t: Term) -> Part:
    emit, count = t.emit, index.type.shape[axis]
    if count == 1 or (count <= _MOST_SELECTS and not x.dtype.is_half):
        here = emit(k.IotaOp(x.with_dtype(index.type.dtype), axis))

        def select(which: int) -> Term:
            chosen, part = (term.slice(axis, which, 1).broadcast(x.shape) for term in (index, t))
            return where(here.equals(chosen), part, 0)

        return sum(map(select, range(1, count)), select(0))

    index = index.cast(k.DType.I32 if x.size in k.DType.I32.integers else k.DType.I64)
    flat = index * math.prod(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis:
            flat += emit(k.IotaOp(index.type, other)) * math.prod(x.shape[other + 1 :])
    return Rows((x.size,), flat.value, t)
