"""Sizes and numbers, which PyTorch gives as constants or as SymPy's expressions."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kina.torch.modules import Refusal, sympy, torch
from kina.torch.terms import Literal, Name, Term, listed, text

_floor_division = torch.utils._sympy.functions.FloorDiv


@dataclass(frozen=True)
class Symbolic:
    """A number that depends on dynamic dimensions. Two are equal only if that is plain to see."""

    expression: Any

    def __add__(self, other: "Size") -> "Size":
        return from_sympy(self.expression + to_sympy(other))

    def __mul__(self, other: "Size") -> "Size":
        return from_sympy(self.expression * to_sympy(other))

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return from_sympy(_floor_division(self.expression, to_sympy(other)))

    def __rfloordiv__(self, other: int) -> "Size":
        return from_sympy(_floor_division(sympy.Integer(other), self.expression))

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]
Scalar: TypeAlias = bool | int | float | Symbolic


class Symbol(Name):
    """A dynamic dimension."""

    def __init__(self, symbol: Any) -> None:
        super().__init__("length")
        self.symbol = symbol


symbol_term = functools.cache(Symbol)


def to_sympy(size: Size) -> Any:
    return size.expression if isinstance(size, Symbolic) else sympy.Integer(size)


def from_sympy(expression: Any) -> Size:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else Symbolic(expanded)


def size_of(size: Any) -> Size:
    return size if isinstance(size, int) else from_sympy(size.node.expr)


def scalar_of(value: Any) -> Scalar:
    """Of a number of PyTorch's tracer."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, torch.SymInt):
        return size_of(value)
    expression = value.node.expr
    if expression.free_symbols:
        return Symbolic(expression)
    return bool(expression) if isinstance(value, torch.SymBool) else float(expression)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def largest(a: Size, b: Size) -> Size:
    return from_sympy(sympy.Max(to_sympy(a), to_sympy(b)))


def fixed(size: Scalar, what: str) -> int:
    if not isinstance(size, int):
        raise Refusal(f"with a dynamic {what}")
    return size


def as_traced(expression: Any) -> Any:
    """In symbols that start at 0, since PyTorch traces as if no dimension were below 2."""
    counts = {s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in expression.free_symbols}
    return sympy.expand(expression.xreplace(counts))


def is_negative(position: Size) -> bool:
    if isinstance(position, int):
        return position < 0
    if (answer := as_traced(position.expression).is_negative) is None:
        raise Refusal("with a dynamic position that may have either sign")
    return answer


_TEMPLATES = {
    **dict.fromkeys(("Mod", "PythonMod"), "$ % $"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv", "CleanDiv"), "$ / $"),
    **dict.fromkeys(("FloatPow", "PowByNatural", "Pow"), "pow($, $)"),
    **dict.fromkeys(("FloorToInt", "floor", "TruncToInt"), "floor($)"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil($)"),
    "Max": "maximum($, $)",
    "Min": "minimum($, $)",
    "Mul": "$ * $",
    "And": "$ && $",
    "Or": "$ || $",
    "Not": "!$",
    "Equality": "$ == $",
    "Unequality": "$ != $",
    "LessThan": "$ <= $",
    "StrictLessThan": "$ < $",
    "GreaterThan": "$ >= $",
    "StrictGreaterThan": "$ > $",
    "OpaqueUnaryFn_sqrt": "sqrt($)",
}
_FOR_NATURALS_ONLY = ("PythonMod", "TruncToInt")


def expression_term(expression: Any) -> Term:
    kind, operands = type(expression).__name__, expression.args
    if expression.is_Symbol:
        return symbol_term(expression)
    if expression.is_Number:
        return text(spell(int(expression) if expression.is_Integer else float(expression)))
    if kind == "Add":
        first, *rest = sorted(
            expression.as_ordered_terms(), key=lambda part: part.could_extract_minus_sign()
        )
        total = expression_term(first)
        for part in rest:
            sign, amount = ("-", -part) if part.could_extract_minus_sign() else ("+", part)
            total = text(f"$ {sign} $", total, expression_term(amount))
        return total
    terms = [expression_term(operand) for operand in operands]
    if kind in ("ToFloat", "Identity"):
        return terms[0]
    if kind == "FloorDiv":
        return text("floor($)", text("$ / $", *terms))
    if kind == "Pow" and operands[1].is_Integer and operands[1] > 0:
        kind, terms = "Mul", terms[:1] * int(operands[1])
    may_be_negative = kind in _FOR_NATURALS_ONLY and any(map(_may_be_negative, operands))
    if kind not in _TEMPLATES or may_be_negative:
        raise Refusal(f"with a size that is worked out by `{kind}`")
    if len(terms) == 1:
        return text(_TEMPLATES[kind], terms[0])
    return functools.reduce(lambda a, b: text(_TEMPLATES[kind], a, b), terms)


def _may_be_negative(expression: Any) -> bool:
    if type(expression).__name__ in ("ToFloat", "IntTrueDiv", "FloatTrueDiv", "Mul"):
        return any(map(_may_be_negative, expression.args))
    return not as_traced(expression).is_nonnegative


def spell(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, str):
        return f'"{value}"'
    return str(value).replace("e-0", "e-").replace("e+", "e").removesuffix(".0")


def spell_list(values: Iterable[object]) -> str:
    return f"[{', '.join(map(spell, values))}]"


def number(value: Scalar, hint: str = "constant") -> Term:
    if isinstance(value, Symbolic):
        return expression_term(value.expression)
    is_negative_zero = value == 0 and math.copysign(1, value) < 0
    return Literal("-0.0" if is_negative_zero else spell(value), hint)


def numbers(values: Sequence[Scalar], hint: str = "width") -> Term:
    return listed([number(value, hint) for value in values])


def element(value: Scalar, dtype: str) -> Term:
    """A number as it is converted to `dtype`."""
    if isinstance(value, Symbolic):
        if value.expression.is_Boolean or value.expression.is_Relational:
            raise Refusal("with a comparison of dynamic sizes")
        return number(value)
    if dtype == "Bool":
        return number(bool(value))
    if dtype[0] in "IU":
        bits = int(dtype[1:])
        least = -(2 ** (bits - 1)) if dtype[0] == "I" else 0
        return number((int(value) - least) % 2**bits + least)
    if dtype == "F64":
        return number(float(value))
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    # The shortest digits of the largest number would be above it.
    return number(float(rounded if abs(rounded) > 3.4e38 else str(rounded)))
