"""The forward rules of the ops without regions."""

from functools import reduce
from operator import add

from kina.dialects import kina as k
from kina.transforms.ad import derivatives
from kina.transforms.ad.sums import widen
from kina.transforms.ad.sweeps import ForwardSweep
from kina.transforms.editing import copy_op
from kina.transforms.terms import where


def elementwise(op: k.UniformOp | k.WhereOp, sweep: ForwardSweep) -> None:
    sweep.tangents[op.result] = derivatives.tangent(op, sweep.varying(op)).value


def linear(op: k.TensorOp, sweep: ForwardSweep) -> None:
    """The same op, on the tangents of its floating operands."""
    floating = (x for x in op.operands if k.Tensor.of(x).dtype.is_float)
    tangent = copy_op(op, {x: sweep.tangent_or_zeros(x) for x in floating})
    sweep.emit.insert(tangent)
    sweep.tangents[op.result] = tangent.results[0]


def matmul(op: k.MatmulOp, sweep: ForwardSweep) -> None:
    lhs, rhs = map(sweep.emit.term, op.operands)
    pairs = [(lhs, t) if position else (t, rhs) for position, t in sweep.varying(op)]
    if len(pairs) > 1:  # the two products may cancel, so a half type is rounded after their sum
        pairs = [(widen(left), widen(right)) for left, right in pairs]
    total = reduce(add, (left @ right for left, right in pairs))
    sweep.tangents[op.result] = total.cast(op.type.dtype).value


def extreme(op: k.MaxOp | k.MinOp, sweep: ForwardSweep) -> None:
    mask, count = derivatives.winners(op, sweep.emit.term(op.x))
    t = widen(sweep.emit.term(sweep.tangents[op.x]))
    mean = where(mask, t, 0).sum(op.axes.data) / count
    sweep.tangents[op.result] = mean.cast(op.type.dtype).value
