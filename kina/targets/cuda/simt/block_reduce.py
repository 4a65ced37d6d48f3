"""Combines the partial results of a team of threads, by a tree in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue

from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.targets.cuda.simt.threads import Carry, Kernel, barrier, load, store

_RADIX = 8
"""The partial results that one thread combines between two barriers."""
_AT_ONCE = 2
"""Trees that share their barriers. For all four element types, their scratch takes 12 KB."""


class Team(NamedTuple):
    lane: SSAValue
    """This thread's place in it."""
    lanes: int
    distance: int
    """How many threads apart its lanes are."""


class Trees:
    def __init__(self, kernel: Kernel, threads: int):
        self._kernel, self._threads = kernel, threads
        self._scratch: dict[tuple[Attribute, int], View] = {}

    def combine(self, e: Builder, team: Team, combiners: Sequence[str], partial: Carry) -> Carry:
        """The team's results, which only its first lane gets."""
        totals: list[SSAValue] = []
        for first in range(0, len(combiners), _AT_ONCE):
            if first:
                barrier(e)  # before the scratch is written again
            values = partial[first : first + _AT_ONCE]
            self._publish(e, values)
            lanes = team.lanes
            while lanes > 1:
                barrier(e)
                values = self._level(e, team._replace(lanes=lanes), combiners[first:], values)
                lanes //= _RADIX
            totals += values
        return totals

    def _level(self, e: Builder, team: Team, combiners: Sequence[str], values: Carry) -> Carry:
        left = max(team.lanes // _RADIX, 1)

        def gather(e: Builder) -> Carry:
            totals = list(values)
            for n, value in enumerate(values):
                for lane in range(left, team.lanes, left):
                    other = self._view(value.type, n)._replace(offset=lane * team.distance)
                    totals[n] = e(combiners[n], totals[n], load(e, other, [self._kernel.thread]))
            if left > 1:
                self._publish(e, totals)
            return totals

        return e.when(e.compare("ult", team.lane, left), gather, values)

    def _publish(self, e: Builder, values: Carry) -> None:
        for n, value in enumerate(values):
            store(e, value, self._view(value.type, n), [self._kernel.thread])

    def _view(self, element: Attribute, number: int) -> View:
        if (key := (element, number)) not in self._scratch:
            buffer = self._kernel.shared(element, self._threads)
            self._scratch[key] = View.dense(buffer, [self._threads])
        return self._scratch[key]
