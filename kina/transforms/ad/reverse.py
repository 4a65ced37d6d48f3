"""The reverse rules of the ops without regions."""

from kina.dialects import kina as k
from kina.transforms.ad import derivatives, masks
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.linear import TRANSPOSES, matmul_part
from kina.transforms.ad.sums import widen
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.terms import where


def elementwise(op: k.UniformOp | k.WhereOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    mask, t = cotangents.mask(op.result), cotangents.take_or_zeros(op.result)
    for position, operand in enumerate(op.operands):
        if operand in sweep.active:
            part = derivatives.scale(op, position, t)
            cotangents.add(operand, *masks.through_elementwise(op, position, part, mask))


def linear(op: k.TensorOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    mask, t = cotangents.mask(op.result), cotangents.take_or_zeros(op.result)
    # An update's part is read from `t` before the part of what it updates is written over `t`.
    for position, operand in reversed(list(enumerate(op.operands))):
        if operand in sweep.active:
            part = TRANSPOSES[type(op)](op, position, k.Tensor.of(operand), t)
            cotangents.add(operand, part, masks.through_linear(op, position, mask))


def reshape(op: k.ReshapeOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    """The cotangent of a gather stays sparse, since it has the shape of its table with it."""
    for part, mask in cotangents.take_rows(op.result):
        cotangents.add(op.x, part, mask)
    if op.result in cotangents:
        linear(op, sweep, cotangents)


def concat(op: k.ConcatOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    mask, t = cotangents.mask(op.result), cotangents.take_or_zeros(op.result)
    axis, start = op.axis.data, 0
    for part in op.parts:
        size = k.Tensor.of(part).shape[axis]
        if part in sweep.active:
            cotangents.add(part, t.slice(axis, start, size), mask and mask.slice(axis, start, size))
        start += size


def matmul(op: k.MatmulOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    t = cotangents.take_or_zeros(op.result)
    # The left operand is usually an activation. Made last, its part is in cache for the next op.
    for position in 1, 0:
        if op.operands[position] in sweep.active:
            cotangents.add(op.operands[position], matmul_part(op, position, t))


def extreme(op: k.MaxOp | k.MinOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    t = widen(cotangents.take_or_zeros(op.result))
    mask, count = derivatives.winners(op, sweep.emit.term(op.x))
    # No element equals an extreme that is NaN. Then the count is 0, and the losers get NaN too.
    won, lost = ((part / count).spread(op.axes.data, mask.type.shape) for part in (t, t.like(0)))
    cotangents.add(op.x, where(mask, won, lost))
