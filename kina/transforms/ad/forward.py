"""Forward mode: each op is followed by the ops that compute its tangent."""

from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from operator import add

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad import derivatives
from kina.transforms.ad.cotangents import widen
from kina.transforms.editing import insert_operands, insert_results, terminator
from kina.transforms.terms import Term, Terms


@dataclass
class ForwardSweep:
    emit: Terms
    active: set[SSAValue]
    tangents: dict[SSAValue, SSAValue] = field(default_factory=dict[SSAValue, SSAValue])

    def tangent_or_zeros(self, value: SSAValue) -> SSAValue:
        return self.tangents.get(value) or self.emit.term(value).like(0).value

    def block(self, block: Block) -> None:
        for op, following in pairwise(list(block.ops)):
            if self.active.isdisjoint(op.results):
                continue
            with self.emit.at(op if op.regions else following, op.location):
                if isinstance(op, k.ScanOp):
                    self._scan(op)
                elif isinstance(op, k.IfOp):
                    self._if(op)
                else:
                    assert isinstance(op, k.TensorOp)
                    self.tangents[op.result] = self._tangent(op).value

    def _tangent(self, op: k.TensorOp) -> Term:
        operands = [self.emit.term(operand) for operand in op.operands]
        varying = [
            (position, self.emit.term(self.tangents[operand]))
            for position, operand in enumerate(op.operands)
            if operand in self.active
        ]
        match op:
            case k.UniformOp() | k.WhereOp():
                return reduce(add, (derivatives.scale(op, position, t) for position, t in varying))
            case k.MatmulOp():
                lhs, rhs = operands
                return reduce(add, (lhs @ t if position else t @ rhs for position, t in varying))
            case k.MaxOp() | k.MinOp():
                mask, count = derivatives.winners(op, operands[0])
                mean = (mask * widen(varying[0][1])).sum(op.axes.data) / count
                return mean.cast(op.type.dtype)
            case _:  # linear in its floating operands
                inputs = [
                    self.tangent_or_zeros(x.value) if x.type.dtype.is_float else x.value
                    for x in operands
                ]
                return self.emit(
                    op.create(
                        operands=inputs, result_types=op.result_types, properties=op.properties
                    )
                )

    def _yield_tangents(self, block: Block, positions: list[int], at: int) -> None:
        end = terminator(block)
        with self.emit.at(end):
            insert_operands(end, at, [self.tangent_or_zeros(end.operands[p]) for p in positions])

    def _add_results(self, op: k.ScanOp | k.IfOp, positions: list[int], at: int) -> None:
        primals = [op.results[p] for p in positions]
        added = insert_results(op, at, (primal.type for primal in primals))
        self.tangents.update(zip(primals, added, strict=True))

    def _if(self, op: k.IfOp) -> None:
        count = len(op.results)
        positions = [p for p in range(count) if op.results[p] in self.active]
        for region in op.regions:
            self.block(region.block)
            self._yield_tangents(region.block, positions, count)
        self._add_results(op, positions, count)

    def _scan(self, op: k.ScanOp) -> None:
        """The same loop carries, reads and stacks the tangents too."""
        body, carried = op.body.block, op.carried.data
        inputs, outputs = len(op.operands), len(op.results)
        carries = [p for p in range(carried) if body.args[p] in self.active]
        items = [p for p in range(carried, inputs) if body.args[p] in self.active]
        stacks = [p for p in range(carried, outputs) if op.results[p] in self.active]

        # Additions go in last first, so that the earlier positions hold still.
        for positions, at in (items, inputs), (carries, carried):
            insert_operands(op, at, [self.tangent_or_zeros(op.operands[p]) for p in positions])
            for index, argument in enumerate([body.args[p] for p in positions], at):
                self.tangents[argument] = body.insert_arg(argument.type, index)
        self.block(body)
        for positions, at in (stacks, outputs), (carries, carried):
            self._yield_tangents(body, positions, at)
            self._add_results(op, positions, at)
        op.carried = k.IntAttr(carried + len(carries))
