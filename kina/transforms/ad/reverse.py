"""Reverse mode: a sweep from the last op to the first hands cotangents from results to operands."""

from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad import control, derivatives, linear
from kina.transforms.ad.cotangents import Cotangents, widen
from kina.transforms.terms import Term, Terms


@dataclass
class ReverseSweep:
    emit: Terms
    active: set[SSAValue]

    def block(self, block: Block, cotangents: Cotangents) -> None:
        """Afterwards `cotangents` holds those of the block's arguments and of what it captures."""
        for op in reversed(list(block.ops)):
            if not any(result in cotangents for result in op.results):
                continue
            with self.emit.at(self.emit.anchor, op.location):
                if isinstance(op, k.ScanOp):
                    control.reverse_scan(op, self, cotangents)
                elif isinstance(op, k.IfOp):
                    control.reverse_if(op, self, cotangents)
                else:
                    assert isinstance(op, k.TensorOp)
                    self._op(op, cotangents.take_or_zeros(op.result), cotangents)

    def _op(self, op: k.TensorOp, t: Term, cotangents: Cotangents) -> None:
        match op:
            case k.UniformOp() | k.WhereOp():
                for position, operand in enumerate(op.operands):
                    if operand in self.active:
                        cotangents.add(operand, derivatives.scale(op, position, t))
            case k.MaxOp() | k.MinOp():
                mask, count = derivatives.winners(op, self.emit.term(op.x))
                share = (widen(t) / count).spread(op.axes.data, mask.type.shape)
                cotangents.add(op.x, mask * share)
            case _:
                for position, part in linear.transpose(op, t, self.active):
                    cotangents.add(op.operands[position], part)
