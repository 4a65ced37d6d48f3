"""The reverse derivative of a branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad import residuals
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.overwrites import Overwrites
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.ad.undo import Undo
from kina.transforms.editing import terminator
from kina.transforms.terms import Term


def reverse_if(op: k.IfOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    """A second branch on the same condition adds to the cotangents of the captured values."""
    seeds = [outer.take(result) for result in op.results]
    branches = [_BackwardBranch(op, region.block, sweep) for region in op.regions]
    for branch in branches:
        branch.differentiate(seeds)

    captures = list(dict.fromkeys(value for branch in branches for value in branch.cotangents))
    earlier = outer.take_dense(captures)
    on_true, on_false = (branch.finish(captures, earlier) for branch in branches)
    backward = k.IfOp(op.condition, on_true, on_false)
    sweep.emit.insert(backward)
    for value, result in zip(captures, backward.results, strict=True):
        outer.add(value, sweep.emit.term(result))


@dataclass
class _BackwardBranch:
    """One region of the backward branch, first written as if it could see the forward one."""

    op: k.IfOp
    forward: Block
    sweep: ReverseSweep

    def __post_init__(self) -> None:
        self.cotangents = self.sweep.new_cotangents()
        self._backward = self.sweep.emit.new_block()

    def differentiate(self, seeds: Sequence[Term | None]) -> None:
        with self.sweep.emit.at(terminator(self._backward)):
            for end, seed in zip(k.yielded(self.forward), seeds, strict=True):
                if seed is not None:
                    self.cotangents.add(end, seed)
            self.sweep.block(self.forward, self.cotangents)

    def finish(self, captures: Sequence[SSAValue], earlier: dict[SSAValue, Term]) -> Block:
        """Yield the cotangents of `captures`, added to their `earlier` ones."""
        with self.sweep.emit.at(end := terminator(self._backward)):
            for value, total in earlier.items():
                self.cotangents.add(value, total)
            end.operands = [self.cotangents.take_wide(value).value for value in captures]
        overwrites = Overwrites(self.forward)
        histories = [overwrites.history(value) for value in k.yielded(self.forward)]
        load = partial(residuals.as_results, self.forward, emit=self.sweep.emit)
        undo = Undo(self.sweep, self.forward, self._backward, load)
        for p in undo.worthwhile(histories):
            undo.restore(histories[p], self.sweep.emit.term(self.op.results[p]))
        undo.connect()
        return self._backward
