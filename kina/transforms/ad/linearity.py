"""Whether a block is a linear function of some of its arguments, as far as its ops show."""

from collections.abc import Sequence
from enum import Flag
from functools import reduce

from xdsl.ir import Block, Operation, OpResult, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad.linear import TRANSPOSES
from kina.transforms.editing import sources, values_within

_ADDITIVE = (*TRANSPOSES, k.ConcatOp, k.AddOp, k.SubOp, k.NegOp, k.WhereOp)
"""Ops that are linear in all of their floating operands together."""
_PASSING = (k.ScanOp, k.IfOp, k.WhileOp, k.CheckpointOp, k.DestructureOp)
"""Ops whose results are values that they are given."""


class _Terms(Flag):
    """The kinds of term that a value may be a sum of."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    NONLINEAR = 3


def nonlinear_op(block: Block, inputs: Sequence[SSAValue]) -> Operation | None:
    """An op that keeps what `block` yields from being linear in `inputs`, if there is one."""
    analysis = _Analysis(block, inputs)
    for value in k.yielded(block):
        if _Terms.CONSTANT in analysis.terms(value):
            culprit = analysis.first_nonlinear(value).owner
            return culprit if isinstance(culprit, Operation) else block.last_op
    return None


class _Analysis:
    def __init__(self, block: Block, inputs: Sequence[SSAValue]):
        values = [value for op in block.ops for value in values_within(op)]
        self._terms = dict.fromkeys(values, _Terms.ZERO) | dict.fromkeys(inputs, _Terms.LINEAR)
        # A loop's carry depends on later ops, so this repeats until nothing changes.
        changed = True
        while changed:
            changed = False
            for value in values:
                if (terms := self._infer(value)) not in self._terms[value]:
                    self._terms[value] |= terms
                    changed = True

    def terms(self, value: SSAValue) -> _Terms:
        if value in self._terms:
            return self._terms[value]
        return _Terms.ZERO if k.number_of(value) == 0 else _Terms.CONSTANT

    def first_nonlinear(self, value: SSAValue) -> SSAValue:
        seen = {value}
        while earlier := [
            x for x in sources(value) if x not in seen and self.terms(x) is _Terms.NONLINEAR
        ]:
            seen.add(value := earlier[0])
        return value

    def _infer(self, value: SSAValue) -> _Terms:
        op, inputs = value.owner, sources(value)
        if isinstance(op, k.CustomOp):
            assert isinstance(value, OpResult)
            return self.terms(k.yielded(op.body.block)[value.index])
        if isinstance(op, k.AttentionOp | k.AttentionGradientOp):
            return self._attention(op, value)
        varies = any(_Terms.LINEAR in self.terms(x) for x in inputs)
        floats = [self.terms(x) for x in inputs if k.Tensor.of(x).dtype.is_float]
        steers = any(self.terms(x) is _Terms.NONLINEAR for x in inputs)
        if floats and not steers and k.Tensor.of(value).dtype.is_float:
            if isinstance(op, (Block, *_ADDITIVE, *_PASSING)):
                return reduce(lambda a, b: a | b, floats)
            if isinstance(op, k.MulOp | k.MatmulOp):
                return _product(*floats)
            if isinstance(op, k.DivOp) and floats[1] is not _Terms.LINEAR:
                return floats[0]
        if varies:
            return _Terms.NONLINEAR
        return _Terms.ZERO if k.number_of(value) == 0 else _Terms.CONSTANT

    def _attention(self, op: k.AttentionOp | k.AttentionGradientOp, value: SSAValue) -> _Terms:
        """Its result is linear in the values, and its gradients in the cotangent."""
        others = list(op.operands)
        others.remove(factor := op.v if isinstance(op, k.AttentionOp) else op.cotangent)
        if any(_Terms.LINEAR in self.terms(x) for x in others):
            return _Terms.NONLINEAR
        return _Terms.CONSTANT if value in (op.peak, op.total) else self.terms(factor)


def _product(a: _Terms, b: _Terms) -> _Terms:
    if _Terms.ZERO in (a, b):
        return _Terms.ZERO
    if a is b:
        return _Terms.CONSTANT if a is _Terms.CONSTANT else _Terms.NONLINEAR
    return _Terms.LINEAR
