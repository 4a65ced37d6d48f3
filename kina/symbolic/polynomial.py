"""Polynomials in a normal form, and the bounds that can be proved of them.

The two depend on each other: `maximum(n, 1)` is `n` only because `n` is at least 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property


@dataclass(frozen=True)
class Variable:
    """A marked generic."""

    name: str

    @property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Operation:
    left: Size
    right: Size


class Quotient(_Operation):
    """Rounded down. The divisor is never negative, and one of 0 gives 0."""

    @cached_property
    def text(self) -> str:
        left = f"({self.left})" if len(_terms(self.left)) > 1 else self.left
        is_factor = isinstance(self.right, int) or self.right.atom
        return f"floor({left} / {self.right if is_factor else f'({self.right})'})"


class Maximum(_Operation):
    @cached_property
    def text(self) -> str:
        return f"maximum({self.left}, {self.right})"


class Minimum(_Operation):
    @cached_property
    def text(self) -> str:
        return f"minimum({self.left}, {self.right})"


Atom = Variable | Quotient | Maximum | Minimum
Monomial = tuple[Atom, ...]
"""A product of atoms, in the order of their text. The empty one is 1."""
Term = tuple[Monomial, int]


class Polynomial:
    """A sum of terms, the highest degree first. It is never a constant: that is an `int`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[Term, ...]):
        self.terms, self._hash = terms, hash(terms)

    def __reduce__(self) -> tuple[object, ...]:
        return Polynomial, (self.terms,)  # the hash of a name differs between processes

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is nothing more."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if len(monomial) == 1 and coefficient == 1 and not others else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        """As it is written in Kina."""
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            text += " - " if coefficient < 0 else " + "
            text += " * ".join([*number, *(atom.text for atom in monomial)])
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Size = int | Polynomial


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _of(atom: Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def _sum(terms: Iterable[Term]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Polynomial(tuple(kept))


@cache
def _multiply(left: Size, right: Size) -> Size:
    return _sum(
        (tuple(sorted(a + b, key=lambda atom: atom.text)), x * y)
        for a, x in _terms(left)
        for b, y in _terms(right)
    )


def variable(name: str) -> Polynomial:
    return _of(Variable(name))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


@cache
def long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder. A number divides each coefficient, and rounds it down."""
    if isinstance(divisor, int):
        quotient = _sum((monomial, each // divisor) for monomial, each in _terms(dividend))
        return quotient, dividend - quotient * divisor
    leading, unit = divisor.terms[0]
    for monomial, coefficient in _terms(dividend):
        if coefficient and coefficient % unit == 0 and Counter(leading) <= Counter(monomial):
            others = tuple((Counter(monomial) - Counter(leading)).elements())
            part = _sum([(others, coefficient // unit)])
            quotient, remainder = long_division(dividend - part * divisor, divisor)
            return part + quotient, remainder
    return 0, dividend


@cache
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, int) and divisor < 0:
        return _floor_divide(-dividend, -divisor)
    quotient, remainder = long_division(dividend, divisor)
    if remainder == 0 or (at_most(0, remainder) and less(remainder, divisor)):
        return quotient
    if isinstance(divisor, Polynomial):
        return quotient + _of(Quotient(remainder, divisor))
    for monomial, coefficient in _terms(remainder):  # a quotient of a quotient is a single one
        match monomial:
            case (Quotient(left, int() as right) as inner,) if coefficient == 1:
                return quotient + (left + (remainder - _of(inner)) * right) // (right * divisor)
            case _:
                pass
    common = math.gcd(divisor, *(each for monomial, each in _terms(remainder) if monomial))
    return quotient + _of(Quotient(long_division(remainder, common)[0], divisor // common))


def maximum(a: Size, b: Size) -> Size:
    if at_most(b, a):
        return a
    return b if at_most(a, b) else _of(Maximum(*sorted((a, b), key=str, reverse=True)))


def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _of(Minimum(*sorted((a, b), key=str, reverse=True)))


def clamp(size: Size, least: int, most: Size) -> Size:
    """`most` prevails. It tries no proofs, which suits a formula that is only evaluated."""
    if isinstance(most, int) and most <= least:
        return most
    raised = max(size, least) if isinstance(size, int) else _of(Maximum(size, least))
    if isinstance(raised, int) and isinstance(most, int):
        return min(raised, most)
    return _of(Minimum(raised, most))


def quotient_of(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, for such a formula."""
    return dividend // divisor if isinstance(divisor, int) else _of(Quotient(dividend, divisor))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is provable."""
    return _lower_bound(b - a) >= 0


def less(a: Size, b: Size) -> bool:
    """Whether `a < b` is provable."""
    return _lower_bound(b - a) > 0


def divides(divisor: Size, size: Size) -> bool:
    """Whether `size` is provably a multiple of `divisor`, which is then `size // divisor` times."""
    if isinstance(divisor, int) and isinstance(size, int):
        return size % divisor == 0
    return long_division(size, divisor)[1] == 0


def _lower_bound(size: Size) -> float:
    """An integer that it is never below, or `-inf`."""
    return size if isinstance(size, int) else _polynomial_bound(size)


@cache
def _polynomial_bound(size: Polynomial) -> float:
    operations = [a for monomial, _ in size.terms for a in monomial if not isinstance(a, Variable)]
    if not operations:
        # With each variable counted from 1, a sum of rising terms is least at the origin.
        shifted = sum(each * product(_of(a) + 1 for a in monomial) for monomial, each in size.terms)
        is_rising = all(each > 0 for monomial, each in _terms(shifted) if monomial)
        return dict(_terms(shifted)).get((), 0) if is_rising else -math.inf
    # The longest text is inside no other atom, so replacing it by its operands makes progress.
    atom = max(operations, key=lambda atom: len(atom.text))
    factor, rest = long_division(size, _of(atom))
    if isinstance(atom, Quotient):
        return max(_quotient_bounds(factor, atom, rest), default=-math.inf)
    cases = [_lower_bound(factor * operand + rest) for operand in (atom.left, atom.right)]
    is_above_both = at_most(0, factor) if isinstance(atom, Maximum) else at_most(factor, 0)
    return max(cases) if is_above_both else min(cases)


def _quotient_bounds(factor: Size, atom: Quotient, rest: Size) -> Iterator[float]:
    """Lower bounds of `factor * atom + rest`."""
    dividend, divisor = atom.left, atom.right
    is_rising = at_most(0, factor)
    if not is_rising and not at_most(factor, 0):
        return
    if is_rising and isinstance(divisor, int) and (least := _lower_bound(dividend)) > -math.inf:
        yield _lower_bound(factor * (int(least) // divisor) + rest)
    elif at_most(0, dividend):
        yield _lower_bound(rest if is_rising else factor * dividend + rest)
    # `divisor * atom` lies between `dividend - divisor + 1` and `dividend`.
    multiple = dividend - divisor + 1 if is_rising else dividend
    if isinstance(divisor, int):
        if (scaled := _lower_bound(factor * multiple + rest * divisor)) > -math.inf:
            yield -(-scaled // divisor)
    elif less(0, divisor) and divides(divisor, factor):
        yield _lower_bound(factor // divisor * multiple + rest)
