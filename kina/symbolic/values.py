"""The value of a size, for given or for typical values of its variables."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeGuard

from kina.symbolic.polynomial import (
    Atom,
    Maximum,
    Minimum,
    Polynomial,
    Quotient,
    Size,
    Variable,
    maximum,
    minimum,
    product,
    variable,
)

_TYPICAL_VALUES = (64, 2**12, 2**18)
"""What every variable is taken to be: the first of these at which a size is positive."""


def is_fixed(sizes: Sequence[Size]) -> TypeGuard[tuple[int, ...]]:
    return all(isinstance(size, int) for size in sizes)


def fixed(size: Size) -> int:
    """For a size that cannot be a run-time one."""
    if isinstance(size, Polynomial):
        raise TypeError(f"{size} is known only at run time")
    return size


def all_fixed(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(fixed, sizes))


def variables(sizes: Iterable[Size]) -> list[str]:
    """The names of those that any of `sizes` depends on, sorted."""
    names: set[str] = set()
    polynomials = (size for size in sizes if isinstance(size, Polynomial))
    for atom in (atom for size in polynomials for monomial, _ in size.terms for atom in monomial):
        names.update(
            [atom.name] if isinstance(atom, Variable) else variables((atom.left, atom.right))
        )
    return sorted(names)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """With these values in place of the variables that they name."""
    if isinstance(size, int):
        return size
    return sum(
        coefficient * product(_substitute_atom(atom, values) for atom in monomial)
        for monomial, coefficient in size.terms
    )


def _substitute_atom(atom: Atom, values: Mapping[str, Size]) -> Size:
    if isinstance(atom, Variable):
        return values[atom.name] if atom.name in values else variable(atom.name)
    left, right = substitute(atom.left, values), substitute(atom.right, values)
    match atom:
        case Quotient():
            return left // right if right else 0
        case Maximum():
            return maximum(left, right)
        case Minimum():
            return minimum(left, right)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    return fixed(substitute(size, values))


def typical(size: Size) -> int:
    """A guess, for a cost or a tile. That of a run-time size is at least 1."""
    return size if isinstance(size, int) else _typical(size)


@cache
def _typical(size: Polynomial) -> int:
    guesses = (evaluate(size, dict.fromkeys(variables([size]), each)) for each in _TYPICAL_VALUES)
    return next((guess for guess in guesses if guess > 0), 1)
