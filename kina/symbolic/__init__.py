"""Sizes that may be known only at run time.

A `Size` is an `int`, or a `Polynomial` in the marked generics, each of which is at least 1. It has
arithmetic, but no order and no conversion. Code asks one of two questions in their place:

- What is *provable*: `==`, `at_most`, `less` and `divides`. "No" means only "not for every size".
- What is *typical*: a guess, which may choose a tile or weigh a cost, and never decide a result.
"""

from kina.symbolic.parsing import parse_size
from kina.symbolic.polynomial import (
    Atom,
    Maximum,
    Minimum,
    Polynomial,
    Quotient,
    Size,
    Variable,
    at_most,
    clamp,
    divides,
    less,
    long_division,
    maximum,
    minimum,
    product,
    quotient_of,
    variable,
)
from kina.symbolic.requirements import Requirement, RunTimeSizes
from kina.symbolic.values import (
    all_fixed,
    evaluate,
    fixed,
    is_fixed,
    substitute,
    typical,
    variables,
)

__all__ = [
    "Atom",
    "Maximum",
    "Minimum",
    "Polynomial",
    "Quotient",
    "Requirement",
    "RunTimeSizes",
    "Size",
    "Variable",
    "all_fixed",
    "at_most",
    "clamp",
    "divides",
    "evaluate",
    "fixed",
    "is_fixed",
    "less",
    "long_division",
    "maximum",
    "minimum",
    "parse_size",
    "product",
    "quotient_of",
    "substitute",
    "typical",
    "variable",
    "variables",
]
