"""Restores the versions of a tensor going backward, so that the forward pass saves none of them.

Where each step overwrites a small part of a large tensor, the forward pass saves that part. The
backward pass starts from the last version, and writes the parts back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from xdsl.ir import Block, Operation, SSAValue

from kina.transforms.ad import residuals
from kina.transforms.ad.overwrites import History, cost_of
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.editing import block_of, bytes_of, terminator
from kina.transforms.terms import Term

_LEAST_SAVING = 4
"""Undoing must spare saving a value that is this many times larger than what it saves itself."""


class Undo:
    """Stands in for `residuals.connect`, once the backward block is otherwise complete."""

    def __init__(self, sweep: ReverseSweep, forward: Block, backward: Block, load: residuals.Load):
        self._sweep, self._forward, self._backward, self._load = sweep, forward, backward, load
        self._start = next(iter(backward.ops))
        self._restored: dict[SSAValue, SSAValue] = {}
        self._shortcuts: dict[SSAValue, SSAValue] = {}

    def worthwhile(self, histories: Sequence[History]) -> list[int]:
        """The positions of those whose undoing spares saving much of a version."""
        cheap = {
            position: history
            for position, history in enumerate(histories)
            if 0 < cost_of(history) * _LEAST_SAVING <= bytes_of([history[0].new])
        }
        saved = residuals.to_save(self._forward, self._backward) if cheap else []

        def spares(history: History) -> bool:
            versions = {history[0].new, *(step.old for step in history)}
            least = cost_of(history) * _LEAST_SAVING
            large = [value for value in saved if bytes_of([value]) >= least]
            own = {value for value in versions if block_of(value) is self._forward}
            return not own.isdisjoint(residuals.ingredients(large))

        return [position for position, history in cheap.items() if spares(history)]

    def restore(self, history: History, last: Term) -> SSAValue:
        """Gives the first version. `last` is what the backward block has of the last one."""
        self._restored[history[0].new] = last.value
        for step in history:
            with last.emit.at(self._start):
                last = step.undo(last, self._fetch)
            if block_of(step.old) is self._forward:
                self._restored[step.old] = last.value
            if step.new in self._sweep.undone:
                self._shortcuts[last.value] = self._sweep.undone[step.new]
        return last.value

    def connect(self) -> None:
        undoing = list(takewhile(lambda op: op is not self._start, self._backward.ops))
        residuals.connect(self._forward, self._backward, self._load, self._restored)
        if undoing:
            _sink(undoing, self._backward, self._shortcuts)

    def _fetch(self, value: SSAValue) -> SSAValue:
        return self._load([value])[0] if block_of(value) is self._forward else value


def _sink(moved: list[Operation], block: Block, shortcuts: Mapping[SSAValue, SSAValue]) -> None:
    """Put each op just before its first user, so that a version is undone after its last use.

    `shortcuts` are equal values that other ops give. One that comes early enough is used instead.
    """
    ops = list(block.ops)
    positions: dict[Operation | Block | None, int] = {op: n for n, op in enumerate(ops)}
    arrivals = defaultdict[int, list[Operation]](list)
    for op in reversed(moved):
        users = (block.find_ancestor_op_in_block(use.operation) for use in op.results[0].uses)
        first = min((positions[user] for user in users), default=positions[terminator(block)])
        if (other := shortcuts.get(op.results[0])) and positions.get(other.owner, first) < first:
            op.results[0].replace_all_uses_with(other)
            block.erase_op(op)
        else:
            positions[op] = first
            arrivals[first].insert(0, op)
    for position, group in arrivals.items():
        block.insert_ops_before([block.detach_op(op) for op in group], ops[position])
