"""The reverse derivative of a branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad import residuals
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.editing import block_of, insert_operands, insert_results, terminator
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
    """One side of the backward branch, first written as if it could see the forward side."""

    op: k.IfOp
    forward: Block
    sweep: ReverseSweep

    def __post_init__(self) -> None:
        self.cotangents = self.sweep.new_cotangents()
        self._backward = self.sweep.emit.new_block()
        # For each value of the forward side that the op already gives, that result.
        self._results: dict[SSAValue, SSAValue] = {}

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
        self._results.update(zip(k.yielded(self.forward), self.op.results, strict=True))
        residuals.connect(self.forward, self._backward, self._results, self._load)
        return self._backward

    def _load(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        """Make `values` results of the forward branch. Its other side gives zeros for them."""
        op, emit = self.op, self.sweep.emit
        new = [value for value in values if value not in self._results]
        for block in (region.block for region in op.regions):
            with emit.at(end := terminator(block)):
                ends = [v if block_of(v) is block else emit.zeros(v) for v in new]
            insert_operands(end, len(op.results), ends)
        added = insert_results(op, len(op.results), (value.type for value in new))
        self._results.update(zip(new, added, strict=True))
        return [self._results[value] for value in values]
