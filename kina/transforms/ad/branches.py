"""The reverse derivative of a branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import Block

from kina.dialects import kina as k
from kina.transforms.ad import residuals
from kina.transforms.ad.captures import Captures
from kina.transforms.ad.cotangents import Cotangents, Seed
from kina.transforms.ad.overwrites import Overwrites
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.ad.undo import Undo
from kina.transforms.editing import terminator


def reverse_if(op: k.IfOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    """A second branch on the same condition adds to the cotangents of the captured values."""
    seeds = [outer.take_seed(result) for result in op.results]
    branches = [_BackwardBranch(op, region.block, sweep) for region in op.regions]
    for branch in branches:
        branch.differentiate(seeds)

    captures = Captures(outer, [branch.cotangents for branch in branches])
    on_true, on_false = (branch.finish(captures) for branch in branches)
    backward = k.IfOp(op.condition, on_true, on_false)
    sweep.emit.insert(backward)
    captures.receive(map(sweep.emit.term, backward.results))


@dataclass
class _BackwardBranch:
    """One region of the backward branch, first written as if it could see the forward one."""

    op: k.IfOp
    forward: Block
    sweep: ReverseSweep

    def __post_init__(self) -> None:
        self.cotangents = self.sweep.new_cotangents()
        self._backward = self.sweep.emit.new_block()

    def differentiate(self, seeds: Sequence[Seed | None]) -> None:
        with self.sweep.emit.at(terminator(self._backward)):
            self.cotangents.add_seeds(k.yielded(self.forward), seeds)
            self.sweep.block(self.forward, self.cotangents)

    def finish(self, captures: Captures) -> Block:
        inner = self.cotangents
        with self.sweep.emit.at(end := terminator(self._backward)):
            end.operands = captures.outputs(inner, lambda x: inner.take_wide(x, captures.terms(x)))
        overwrites = Overwrites(self.forward)
        histories = [overwrites.history(value) for value in k.yielded(self.forward)]
        load = partial(residuals.as_results, self.forward, emit=self.sweep.emit)
        undo = Undo(self.sweep, self.forward, self._backward, load)
        for p in undo.worthwhile(histories):
            undo.restore(histories[p], self.sweep.emit.term(self.op.results[p]))
        undo.connect()
        return self._backward
