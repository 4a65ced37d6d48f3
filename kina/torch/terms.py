"""Expressions of Kina as a graph, which the rules build and `text/` turns into source."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Self

_serials = itertools.count()


class Precedence(IntEnum):
    OR = 1
    AND = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    POSTFIX = 7


_SYMBOLS = {
    "||": Precedence.OR,
    "&&": Precedence.AND,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), Precedence.COMPARISON),
    **dict.fromkeys("+-", Precedence.SUM),
    **dict.fromkeys("*/%", Precedence.PRODUCT),
}
OPERATORS = {f"$ {symbol} $": precedence for symbol, precedence in _SYMBOLS.items()}


class Term:
    """A template with a `$` for each operand. No text of the user's is ever in a template."""

    def __init__(
        self, template: str, *operands: "Term", hint: str = "", inline: bool = False
    ) -> None:
        assert template.count("$") == len(operands), template
        self.template, self.operands = template, operands
        self.hint = hint
        """What to call it, if it gets a name."""
        self.variables = frozenset[Term]().union(*(operand.variables for operand in operands))
        """Those of enclosing lambdas that it uses."""
        self.inline = inline or bool(self.variables)
        """Whether it is written out at each use, and never named."""
        self.type: tuple[str, tuple[object, ...]] | None = None
        """Its dtype and shape, if it is known to be a tensor."""
        self.serial = next(_serials)

    @property
    def precedence(self) -> Precedence:
        if self.template[:1] in ("-", "!"):
            return Precedence.UNARY
        return OPERATORS.get(self.template, Precedence.POSTFIX)

    def with_operands(self, operands: Iterable["Term"]) -> Self:
        changed = copy.copy(self)
        changed.operands = tuple(operands)
        changed.serial = next(_serials)  # only now, so that it comes after the operands
        return changed


class Literal(Term):
    """A constant. One that differs between two uses of a module becomes a parameter."""

    def __init__(self, text: str, hint: str = "constant") -> None:
        super().__init__(text, hint=hint, inline=True)


class Option(Literal):
    """A named argument, with the comma before it. It is left out if it has its default."""

    def __init__(self, name: str, text: str, default: str | None = None) -> None:
        super().__init__(text, name)
        self.default = default


class Name(Term):
    """A parameter of a function."""

    def __init__(self, hint: str) -> None:
        super().__init__("", hint=hint)


class Variable(Name):
    """A parameter of a lambda."""

    def __init__(self, hint: str) -> None:
        super().__init__(hint)
        self.variables = frozenset([self])


class Key(Term):
    """A random key that nothing else uses."""

    def __init__(self) -> None:
        super().__init__("", hint="key", inline=True)


class Part(Term):
    """A component of a tuple."""

    def __init__(self, whole: Term, index: int, count: int, hint: str = "") -> None:
        super().__init__("$", whole, hint=hint)
        self.index, self.count = index, count


def text(template: str, *operands: Term) -> Term:
    return Term(template, *operands, inline=True)


def slots(count: int) -> str:
    return ", ".join("$" * count)


def listed(items: Sequence[Term]) -> Term:
    return text(f"[{slots(len(items))}]", *items)


def tupled(items: Sequence[Term]) -> Term:
    """Kina has no tuple of one."""
    return items[0] if len(items) == 1 else text(f"({slots(len(items))})", *items)


def lambda_of(patterns: Sequence[Term], body: Term) -> Term:
    function = text(f"fn({slots(len(patterns))}) {{ $ }}", *patterns, body)
    function.variables = body.variables.difference(*(each.variables for each in patterns))
    return function


def call_template(function: str, operands: Sequence[Term]) -> str:
    options = sum(isinstance(operand, Option) for operand in operands)
    return f"{function}({slots(len(operands) - options)}{'$' * options})"


def reachable(roots: Iterable[Term]) -> list[Term]:
    """Each term comes after its operands."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        fresh = {operand for operand in pending.pop().operands if operand not in seen}
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda term: term.serial)


def named_operands(term: Term) -> list[Term]:
    """What a term reads, through all that is written in line: once for each mention."""
    found: list[Term] = []
    for operand in term.operands:
        found += named_operands(operand) if operand.inline else [operand]
    return found
