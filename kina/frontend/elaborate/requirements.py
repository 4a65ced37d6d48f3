"""What one export requires of its run-time sizes, and what can be proved from that.

Every requirement holds before anything runs. So each is a fact for the whole export, wherever it
was found.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from kina import limits, symbolic
from kina.dialects.kina import Tensor
from kina.symbolic import Maximum, Minimum, Polynomial, Quotient, Requirement, Size, Variable


class Solved(Exception):
    """An equality has changed how sizes are written, so the export must be elaborated again."""


class Requirements:
    def __init__(self, generics: Iterable[str] = ()):
        self.sizes: dict[str, Size] = {name: symbolic.variable(name) for name in generics}
        """The value of each marked generic. After `static_assert(n == m)`, that of `m` is `n`."""
        self.tensors: dict[Tensor, str] = {}
        """Each type with run-time sizes, and where it was first made."""
        self._listed: list[Requirement] = []
        self._zeros: list[Polynomial] = []
        """Of equalities that give no generic, as `n * m == j * k` does not."""
        self._facts: dict[Size, None] = {}
        self._shifts: dict[str, Size] = {}
        """For a variable that is known to be at least 5, `n + 4`: proofs count from 1."""
        self._answers: dict[Size, bool] = {}
        self._doubts: set[Size] = set()

    def holds(self, margin: Size) -> bool:
        """Whether `margin >= 0` is provable."""
        if isinstance(margin, int):
            return margin >= 0
        if margin not in self._answers:
            self._answers[margin] = any(map(self._proves, {margin, _reduced(margin)}))
        return self._answers[margin]

    def _proves(self, margin: Size) -> bool:
        def is_provable(size: Size) -> bool:
            return symbolic.at_most(0, symbolic.substitute(size, self._shifts))

        if any(is_provable(margin - fact) for fact in (0, *self._facts)):
            return True
        parts = list(_conjuncts(margin))
        return bool(parts) and all(map(self.holds, parts))

    def simplifies(self, margin: Size) -> bool:
        """As `holds`, for a choice between forms of one size. A "no" is asked again at the end."""
        if not (answer := self.holds(margin)):
            self._doubts.add(margin)
        return answer

    def maximum(self, a: Size, b: Size) -> Size:
        if self.holds(a - b):
            return a
        if self.holds(b - a):
            return b
        self._doubts.update((a - b, b - a))
        return symbolic.maximum(a, b)

    def minimum(self, a: Size, b: Size) -> Size:
        larger = self.maximum(a, b)
        return b if larger == a else a if larger == b else symbolic.minimum(a, b)

    def has_learnt(self) -> bool:
        """Whether a size could now be simpler than it was made, as `minimum(n, 512)` can be."""
        doubts, self._doubts = self._doubts, set()
        return any(map(self.holds, doubts))

    def add(self, requirement: Requirement, zeros: Sequence[Size] = ()) -> None:
        """It makes each of `zeros` 0. Raises `Solved` if sizes can then be written alike."""
        self._listed.append(requirement)
        self._learn(requirement.margin)
        before, pending = (self.sizes, [*self._zeros]), list(zeros)
        while pending:
            zero = self.canonical(pending.pop(0))
            if isinstance(zero, Polynomial):
                zero //= math.gcd(*(coefficient for _, coefficient in zero.terms))
            if isinstance(zero, int):
                continue
            if solution := self._solution(zero):
                self.sizes = {x: symbolic.substitute(n, solution) for x, n in self.sizes.items()}
                pending = [symbolic.substitute(x, solution) for x in (*self._zeros, *pending)]
                self._zeros = []
                for fact in [*self._facts, *(symbolic.variable(name) - 1 for name in solution)]:
                    self._learn(symbolic.substitute(fact, solution))
            else:
                self._zeros.append(zero)
        if (self.sizes, self._zeros) != before:
            raise Solved

    def canonical(self, size: Size) -> Size:
        """One form for the two sides of each equality that gave no generic."""
        for zero in self._zeros:
            size = _eliminated(size, zero)
        return size

    def _solution(self, zero: Polynomial) -> dict[str, Size]:
        """A value for one generic with which `zero` cancels, as `4 * floor(n / 4)` does `n % 4`."""
        candidates = [
            {name: size - coefficient // unit * zero}
            for name, size in reversed(self.sizes.items())
            if isinstance(size, Polynomial)
            for monomial, coefficient in size.terms
            for other, unit in zero.terms
            if monomial and monomial == other and coefficient % unit == 0
        ]
        solutions = [each for each in candidates if symbolic.substitute(zero, each) == 0]
        # Later passes can prove more of `n = m + 1` than of `m = n - 1`.
        positive = [x for x in solutions if all(symbolic.less(0, size) for size in x.values())]
        return (positive or solutions)[0] if solutions else {}

    def _learn(self, margin: Size) -> None:
        margin = _reduced(margin)
        if isinstance(margin, int) or margin in self._facts:
            return
        self._facts[margin] = None
        self._answers.clear()
        match margin.terms:
            case [((Variable(name),), 1), ((), constant)]:
                known = self._shifts.get(name, size := symbolic.variable(name))
                self._shifts[name] = symbolic.maximum(known, size - constant - 1)
            case _:
                pass
        for part in _conjuncts(margin):
            self._learn(part)
        for atom, sign, rest in _lone_atoms(margin):
            if isinstance(atom, Maximum if sign > 0 else Minimum):  # one of the two holds
                for one, other in (atom.left, atom.right), (atom.right, atom.left):
                    if self.holds(-(sign * one + rest) - 1):
                        self._learn(sign * other + rest)

    def listed(self) -> tuple[Requirement, ...]:
        """In the order found, and then the limit on bytes, for the tensors that may reach it."""
        largest: dict[Size, Requirement] = {}
        by_size = sorted(self.tensors, key=lambda tensor: -symbolic.typical(tensor.nominal_bytes))
        for tensor in by_size:
            shape = (n if self.holds(n - 1) else symbolic.maximum(n, 1) for n in tensor.shape)
            size = symbolic.product(shape) * tensor.dtype.itemsize
            margin = limits.TENSOR_BYTES - size
            if not any(symbolic.at_most(size, other) for other in largest):
                message = self.in_users_terms(past_the_limit(tensor))
                largest[size] = Requirement(margin, message, self.tensors[tensor])
        return *self._listed, *(x for x in largest.values() if not self.holds(x.margin))

    def in_users_terms(self, text: str) -> str:
        """With `n` in place of the `4 * floor(n / 4)` that it was found to be."""
        for name, size in self.sizes.items():
            if name in symbolic.variables([size]):
                text = re.sub(rf"(?<!\w){re.escape(str(size))}(?!\w| \*)", name, text)
        return text


def past_the_limit(tensor: Tensor) -> str:
    return f"a `{tensor}` is past the limit of {limits.TENSOR_BYTES:,} bytes"


def _eliminated(size: Size, zero: Polynomial) -> Size:
    """`size` less the multiple of `zero` that cancels the leading term of that, if one does."""
    leading, unit = zero.terms[0]
    coefficient = dict(size.terms).get(leading, 0) if isinstance(size, Polynomial) else 0
    return size - coefficient // unit * zero if coefficient % unit == 0 else size


def _reduced(margin: Size) -> Size:
    """The same condition with the least coefficients: `4 * n - 1` becomes `n - 1`."""
    if isinstance(margin, int):
        return margin
    return margin // math.gcd(*(each for monomial, each in margin.terms if monomial))


def _lone_atoms(size: Size) -> Iterator[tuple[Quotient | Maximum | Minimum, int, Size]]:
    """Each way to write `size` as `sign * atom + rest`."""
    if isinstance(size, Polynomial):
        for term in size.terms:
            match term:
                case (Quotient() | Maximum() | Minimum() as atom,), 1 | -1 as sign:
                    yield atom, sign, size - Polynomial((term,))
                case _:
                    pass


def _conjuncts(margin: Size) -> Iterator[Size]:
    """Simpler margins that all hold just when `margin` does, or none if there are no such."""
    for atom, sign, rest in _lone_atoms(margin):
        if isinstance(atom, Minimum if sign > 0 else Maximum):
            yield from (sign * operand + rest for operand in (atom.left, atom.right))
            return
        if type(atom) is Quotient and isinstance(atom.right, int) and isinstance(rest, int):
            yield sign * atom.left + atom.right * rest + (0 if sign > 0 else atom.right - 1)
            return
