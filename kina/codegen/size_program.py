"""What a call works out from its run-time sizes, before it writes anything.

The program is a list of steps on an array of 64-bit words, which `backend/support/sizes.c` runs
with a check for overflow. Each workspace has its own copy of the words, and keeps it while the
sizes repeat. The variables come first. Tables lie among the words too, so C reads them in place.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import partial, reduce
from typing import NamedTuple

from kina.symbolic import (
    Maximum,
    Polynomial,
    Quotient,
    RunTimeSizes,
    Size,
    Variable,
    evaluate,
    is_fixed,
    variable,
)

_WORD_LIMIT = 1 << 63


class SizeOperation(IntEnum):
    COPY, ADD, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(6)
    REQUIRE = 6
    """Ends the call if `left` is negative. Its `target` is the number of a requirement."""


class SizeStep(NamedTuple):
    operation: SizeOperation
    target: int
    left: int
    right: int = 0


class SizeProgram:
    def __init__(self, sizes: RunTimeSizes):
        self.sizes = sizes
        self.words = [0] * len(sizes.sources)
        """As they are before any step has run."""
        self.steps: list[SizeStep] = []
        self._places: dict[Size, int] = {variable(name): n for n, name in enumerate(sizes.sources)}
        self._results: dict[tuple[SizeOperation, int, int], int] = {}
        self._arrays: dict[tuple[Size, ...], int] = {}
        self._maxima: dict[str, list[Size]] = {}
        for number, requirement in enumerate(sizes.checks):
            margin = self.place(requirement.margin)
            self.steps.append(SizeStep(SizeOperation.REQUIRE, number, margin))

    def place(self, size: Size) -> int:
        """Which word holds it."""
        if size not in self._places:
            self._places[size] = self._number(size) if isinstance(size, int) else self._sum(size)
        return self._places[size]

    def array(self, sizes: Sequence[Size]) -> int:
        """The first of consecutive words that hold them."""
        if (key := tuple(sizes)) not in self._arrays:
            sources = {n: self.place(s) for n, s in enumerate(sizes) if isinstance(s, Polynomial)}
            start = self._arrays[key] = len(self.words)
            self.words += [int(size) if isinstance(size, int) else 0 for size in sizes]
            self.steps += [SizeStep(SizeOperation.COPY, start + n, at) for n, at in sources.items()]
        return self._arrays[key]

    def largest(self, sizes: Iterable[Size]) -> Size:
        """Their maximum, or 0, under a name of its own: written out, a chain of them would explode.

        Nothing should be proved of the result, which looks like a variable but may be 0.
        """
        distinct = list(dict.fromkeys(sizes))
        if is_fixed(distinct):
            return max(distinct, default=0)
        place = reduce(partial(self._step, SizeOperation.MAXIMUM), map(self.place, distinct))
        self._maxima.setdefault(name := f"#{place}", distinct)
        self._places[variable(name)] = place
        return variable(name)

    def with_maxima(self, values: Mapping[str, int]) -> dict[str, int]:
        """The values of the variables, and those of the names that `largest` gave."""
        known = dict(values)
        for name, sizes in self._maxima.items():
            known[name] = max(evaluate(size, known) for size in sizes)
        return known

    def _number(self, number: int) -> int:
        if not -_WORD_LIMIT <= number < _WORD_LIMIT:  # so the call reports an overflow
            return self._step(SizeOperation.MULTIPLY, self.place(_WORD_LIMIT - 1), self.place(2))
        self.words.append(number)
        return len(self.words) - 1

    def _sum(self, size: Polynomial) -> int:
        if (atom := size.atom) is None:
            terms: list[int] = []
            for monomial, coefficient in size.terms:
                factors = [self.place(Polynomial((((each,), 1),))) for each in monomial]
                factors += [self.place(coefficient)] if coefficient != 1 or not factors else []
                terms.append(reduce(partial(self._step, SizeOperation.MULTIPLY), factors))
            return reduce(partial(self._step, SizeOperation.ADD), terms)
        if isinstance(atom, Variable):
            raise ValueError(f"no argument gives the run-time size `{atom.name}`")
        extreme = SizeOperation.MAXIMUM if isinstance(atom, Maximum) else SizeOperation.MINIMUM
        operation = SizeOperation.DIVIDE if isinstance(atom, Quotient) else extreme
        return self._step(operation, self.place(atom.left), self.place(atom.right))

    def _step(self, operation: SizeOperation, left: int, right: int) -> int:
        if (key := (operation, left, right)) not in self._results:
            self._results[key] = target = self._number(0)
            self.steps.append(SizeStep(operation, target, left, right))
        return self._results[key]
