"""What an exported program assumes of its dynamic dimensions, as `static_assert`s."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kina.errors import KinaError
from kina.torch.modules import Refusal, sympy, torch
from kina.torch.sizes import as_traced, expression_term, size_of, to_sympy
from kina.torch.terms import Term

_FUNCTIONS = torch.utils._sympy.functions
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: sympy.Pow,
    ast.USub: operator.neg,
    ast.Div: _FUNCTIONS.IntTrueDiv,
    ast.FloorDiv: _FUNCTIONS.FloorDiv,
    ast.Mod: _FUNCTIONS.Mod,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
}
_CALLS = {
    "max": sympy.Max,
    "min": sympy.Min,
    "math.floor": _FUNCTIONS.FloorToInt,
    "math.ceil": _FUNCTIONS.CeilToInt,
    "math.trunc": _FUNCTIONS.TruncToInt,
    "float": _FUNCTIONS.ToFloat,
    "torch.sym_float": _FUNCTIONS.ToFloat,
}


def assertion(condition: Term, message: str) -> Term:
    return Term(f'static_assert($, "{message}")', condition)


def range_checks(exported: Any, sizes: Mapping[Any, str]) -> Iterator[Term]:
    """`sizes` describes each dimension. As in PyTorch, a least size of 2 stands for none."""
    for size, description in sizes.items():
        if (bounds := exported.range_constraints.get(size)) is None:
            continue
        if bounds.lower > 2:
            condition = expression_term(sympy.Ge(size, bounds.lower, evaluate=False))
            yield assertion(condition, f"{description} was exported for {bounds.lower} or more")
        if isinstance(bounds.upper, sympy.Integer) and bounds.upper < 2**62:
            condition = expression_term(sympy.Le(size, bounds.upper, evaluate=False))
            yield assertion(condition, f"{description} was exported for up to {bounds.upper}")


def assumed(condition: Any) -> list[Term]:
    """Nothing, if the condition holds for all the sizes that PyTorch traces for."""
    if as_traced(condition) == sympy.true:
        return []
    return [assertion(expression_term(condition), "the export assumed this of the sizes")]


def guard_checks(exported: Any, inputs: Sequence[Any], named: Mapping[str, Any]) -> Iterator[Term]:
    """The branches that the model took on sizes. A saved program has them only as Python's text."""
    arguments, keywords = exported.call_spec.in_spec.unflatten(inputs)
    scope: dict[str, Any] = {"flat_args": inputs, "args": arguments, "kwargs": keywords, **named}
    for name, value in named.items():  # `*inputs` gives the names `inputs_0` and so on
        stem, _, position = name.rpartition("_")
        if position.isdecimal() and stem not in named:
            scope[stem] = [*scope.get(stem, ())[: int(position)], value]
    for code in dict.fromkeys(exported._guards_code):
        try:
            yield from assumed(_value(ast.parse(code, mode="eval").body, scope))
        except (Refusal, LookupError, AttributeError, TypeError, SyntaxError):
            raise KinaError(
                f"the program assumes {code!r}, which Kina cannot check: export it with a `Dim` "
                "that states each range, or with fixed sizes"
            ) from None


def _value(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    def of(*nodes: ast.AST) -> list[Any]:
        return [sympy.sympify(_value(each, scope), strict=True) for each in nodes]

    match node:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return scope
        case ast.Subscript(whole, ast.Constant(key)):
            return _value(whole, scope)[key]
        case ast.Call(ast.Attribute(tensor, "size")):
            return [to_sympy(size_of(size)) for size in _value(tensor, scope).shape]
        case ast.Attribute(whole, name):
            return getattr(_value(whole, scope), name)
        case ast.Call(function, operands):
            return _CALLS[ast.unparse(function)](*of(*operands))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*of(operand))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return _OPERATORS[type(op)](*of(a, b))
        case ast.BoolOp(op, operands):
            return _OPERATORS[type(op)](*of(*operands))
        case _:
            raise Refusal
