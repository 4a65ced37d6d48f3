"""Terms as source. A value gets a name if it is used twice, or if a line would be too long."""

import functools
import importlib.resources
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from kina.names import as_name
from kina.torch.arrays import Array
from kina.torch.terms import (
    OPERATORS,
    Literal,
    Name,
    Option,
    Part,
    Precedence,
    Term,
    Variable,
    named_operands,
    reachable,
)
from kina.torch.text.functions import Call, Function, default_hint

_WIDTH = 78
"""Of an expression, so that its `let` fits a line."""
_MODULES = ("nn", "random")
_FREE_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?![\w:]| =[^=])|(?<=\.)\w+(?=\()|(?<=\.\.)\w+")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z]{2})")


class Parameter(NamedTuple):
    name: Name
    type: Term


class Export(NamedTuple):
    name: str
    generics: Sequence[Name]
    parameters: Sequence[Parameter]
    checks: Sequence[Term]
    result: Term


@functools.cache
def _prelude() -> dict[str, str]:
    """Each helper, with the comment above it."""
    source = importlib.resources.files("kina.torch").joinpath("prelude.kina").read_text("utf-8")
    found = ((re.search(r"^let (\w+)", part, re.MULTILINE), part) for part in source.split("\n\n"))
    return {match[1]: part.strip() for match, part in found if match}


def _names_in(code: str) -> set[str]:
    return set(_FREE_NAME.findall(re.sub(r"//.*|\b(nn|random)\.\w+", r"\1", code)))


def print_program(
    functions: Sequence[Function], export: Export, types: str = "", reserved: Collection[str] = ()
) -> str:
    """`reserved` has names to leave as they are, besides those that the program uses."""
    roots = [export.result, *export.checks, *(function.result for function in functions)]
    used = _names_in(" ".join({term.template for term in reachable(roots)}))
    helpers: list[str] = []
    for name, code in reversed(_prelude().items()):
        if name in used:
            helpers.insert(0, code)
            used |= {each for each in _names_in(code) if each in _MODULES or each in _prelude()}
    taken = {*used, *reserved, *_MODULES, export.name, "Weights"}
    signatures: dict[Function, _Signature] = {}
    for function in functions:
        name = _fresh(_function_hint(function), taken)
        taken.add(name)
        signatures[function] = _Signature(name, {})
    definitions = [_Printer(taken, signatures).function(function) for function in functions]
    imports = "\n".join(f"import {module} in" for module in _MODULES if module in used)
    parts = imports, types, *helpers, *definitions, _Printer(taken, signatures).export(export)
    return "\n\n".join(filter(None, parts)) + "\n"


def _function_hint(function: Function) -> str:
    _, path, kind = function.module
    if kind in ("Sequential", "ModuleList") and path[-1].isidentifier():
        kind = f"{path[-1]}_sequence"
    # A function with no parameters would be an export.
    return "_" * (not function.parameters) + _WORD_BREAK.sub("_", kind).lower()


def _fresh(hint: str, taken: Collection[str]) -> str:
    name = as_name(hint)
    numbered = (f"{name}_{count}" for count in itertools.count(2))
    choices = itertools.chain("xyz" if name == "x" else [name], numbered)
    return next(choice for choice in choices if choice not in taken)


class _Signature(NamedTuple):
    name: str
    constants: dict[int, str]
    """The parameter for each constant that differs between calls, by its position."""


class _Printer:
    """Prints one function."""

    def __init__(self, reserved: Collection[str], signatures: dict[Function, _Signature]) -> None:
        self._reserved, self._signatures = set(reserved), signatures
        self._names: dict[Term, str] = {}
        self._live: dict[str, Term] = {}

    def function(self, function: Function) -> str:
        signature = self._signatures[function]
        shown = [self._name(parameter) for parameter in function.parameters]
        names: dict[tuple[str, ...], str] = {}
        for position, values in enumerate(zip(*function.uses, strict=True)):
            constant = function.constants[position]
            if len(set(values)) > 1:
                if (key := (constant.hint, *values)) not in names:
                    names[key] = signature.constants[position] = self._name(constant)
                    self._reserved.add(names[key])
                    default = constant.default if isinstance(constant, Option) else None
                    shown.append(f"{names[key]} = {default}" if default else names[key])
                self._names[constant] = names[key]
        shown.sort(key=lambda parameter: "=" in parameter)
        body = self._block([], function.result)
        return f"let {signature.name} = fn({', '.join(shown)}) {{\n{body}\n}} in"

    def export(self, export: Export) -> str:
        for name, _ in export.parameters:
            self._name(name)
        marked = ", ".join(f"?{self._name(generic)}" for generic in export.generics)
        typed = ", ".join(f"{self._names[name]}: {self._text(t)}" for name, t in export.parameters)
        header = f"fn<{marked}>({typed})" if marked else f"fn({typed})"
        body = self._block(export.checks, export.result)
        return f"let {export.name} = {header} {{\n{body}\n}} in"

    def _name(self, term: Term) -> str:
        source = term
        while not source.hint and isinstance(source, Array) and (source.view or source.inline):
            source = source.operands[0]
        is_usable = source.hint not in self._reserved or isinstance(term, Name | Literal)
        hint = source.hint if source.hint and is_usable else default_hint(term)
        self._names[term] = name = _fresh(hint, self._reserved | self._live.keys())
        self._live[name] = term
        return name

    def _block(self, checks: Sequence[Term], result: Term) -> str:
        last = Term("$", result)
        terms = [t for t in reachable([*checks, last]) if not t.inline and not isinstance(t, Name)]
        named = self._worth_naming(terms) | {*checks, last}
        statements = [term for term in terms if term in named and not isinstance(term, Part)]
        parts: dict[Term, list[Part]] = {}
        for term in terms:
            if isinstance(term, Part):
                parts.setdefault(term.operands[0], []).append(term)
        last_uses = {x: i for i, term in enumerate(statements) for x in _reads(term, named)}
        lines: list[str] = []
        for position, term in enumerate(statements[:-1]):
            value = self._text(term)
            self._live = {n: t for n, t in self._live.items() if last_uses.get(t, -1) > position}
            if term in parts:
                names = {part.index: self._name(part) for part in parts[term]}
                pattern = f"({', '.join(names.get(i, '_') for i in range(parts[term][0].count))})"
            else:
                pattern = "_" if term in checks else self._name(term)
            lines.append(f"let {pattern} = {value} in")
        return "\n".join([*lines, self._text(last)])

    def _worth_naming(self, terms: Sequence[Term]) -> set[Term]:
        counts = Counter(operand for term in terms for operand in named_operands(term))
        named = {term for term in terms if counts[term] > 1 or isinstance(term, Part)}
        lengths: dict[Term, int] = {}
        for term in terms:
            named.update(_captured(term), term.operands if isinstance(term, Part) else ())
            inlined = [x for x in named_operands(term) if x in lengths and x not in named]
            length = self._own_length(term) + sum(lengths[x] for x in inlined)
            for operand in sorted(inlined, key=lambda x: -lengths[x]):
                if length > _WIDTH and lengths[operand] > 16 and term.template != "$":
                    named.add(operand)
                    length -= lengths[operand]
            lengths[term] = length
        return named

    def _own_length(self, term: Term) -> int:
        """With a short name for each operand that is not written in line."""
        own, operands = len(term.template), term.operands
        if isinstance(term, Option):
            return len(self._text(term))
        if isinstance(term, Call):
            name, constants = self._signatures[term.function]
            operands = operands[: len(term.function.parameters)]
            own = len(name) + 12 * len(constants) + 2 * len(operands)
        return own + sum(self._own_length(x) if x.inline else 2 for x in operands)

    def _text(self, term: Term, least: int = 0) -> str:
        """In brackets if it binds less tightly than `least`."""
        if isinstance(term, Variable) and term not in self._names:
            self._name(term)
        if isinstance(term, Option):
            value = self._names.get(term, term.template)
            return "" if value == term.default else f", {term.hint} = {value}"
        if term in self._names:
            return self._names[term]
        if isinstance(term, Call):
            return f"{self._signatures[term.function].name}({', '.join(self._arguments(term))})"
        if term.template == "$":
            return self._text(term.operands[0], least)
        first, *rest = term.template.split("$")
        filled = map(self._text, term.operands, _least_precedences(term))
        code = first + "".join(operand + after for operand, after in zip(filled, rest, strict=True))
        return f"({code})" if term.precedence < least else code

    def _arguments(self, call: Call) -> Iterator[str]:
        count = len(call.function.parameters)
        yield from map(self._text, call.operands[:count])
        for position, name in self._signatures[call.function].constants.items():
            constant = call.operands[count + position]
            value = self._names.get(constant, constant.template)
            if not isinstance(constant, Option) or value != constant.default:
                yield f"{name} = {value}"


def _least_precedences(term: Term) -> Iterable[int]:
    if own := OPERATORS.get(term.template):
        return own + (own == Precedence.COMPARISON), own + 1
    return (
        Precedence.POSTFIX if after[:1] in (".", "[") or before in ("-", "!") else 0
        for before, after in itertools.pairwise(term.template.split("$"))
    )


def _reads(term: Term, named: Collection[Term]) -> Iterator[Term]:
    for operand in named_operands(term):
        if operand in named or isinstance(operand, Name):
            yield operand
        else:
            yield from _reads(operand, named)


def _captured(term: Term) -> Iterator[Term]:
    """What its lambdas read, which must not move into them."""
    for operand in term.operands:
        if operand.inline:
            yield from named_operands(operand) if operand.variables else _captured(operand)
