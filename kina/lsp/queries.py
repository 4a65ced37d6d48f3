"""What an editor asks about a place in a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kina.frontend.builtins import PREDEFINED
from kina.frontend.diagnostics import Diagnostic
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.calls import is_export
from kina.frontend.elaborate.describe import show
from kina.frontend.elaborate.names import has_member
from kina.frontend.elaborate.values import Value
from kina.frontend.source import Span
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.lexer import CONSTANTS
from kina.frontend.syntax.recovery import HOLE
from kina.lsp.analysis import Analysis
from kina.names import KEYWORDS

_WIDTH = 2_000
_VARIANTS = 8
"""Of more types than this for one expression, the rest are left out."""


class Description(NamedTuple):
    span: Span
    variants: list[str]
    """One for each type at which the code was elaborated."""


class Completion(NamedTuple):
    name: str
    value: Value | None


def brief(value: Value) -> str:
    """As a program would spell it, with the default placement left out."""
    return show(value, _WIDTH).replace("], @host>", "]>")


def describe(analysis: Analysis, values: Iterable[Value]) -> list[str]:
    distinct: dict[str, None] = {}
    for text in (text for value in values for text in _texts(analysis, value)):
        distinct[text] = None
        if len(distinct) > _VARIANTS:
            return [*list(distinct)[:_VARIANTS], "..."]
    return list(distinct)


def _texts(analysis: Analysis, value: Value) -> Iterator[str]:
    if isinstance(value, v.Builtin):
        yield f"fn({', '.join(value.parameters)}{', ...' if value.is_variadic else ''})"
    elif isinstance(value, v.Closure) and analysis.calls[value.node]:
        for arguments, result in analysis.calls[value.node]:
            parameters = ", ".join(
                f"{' '.join(parameter.pattern.span.text.split())}: {brief(argument)}"
                for parameter, argument in zip(value.node.parameters, arguments, strict=True)
            )
            yield f"fn({parameters}) -> {brief(result)}"
    else:
        yield brief(value)


def hover(analysis: Analysis, offset: int) -> Description | None:
    *outer, node = analysis.path_to(offset)
    if not outer:
        return None
    is_member_name = isinstance(outer[-1], s.Member) and node is outer[-1].name
    if is_member_name or isinstance(node, s.Slice | s.OtherAxes):
        node = outer[-1]
    variants = describe(analysis, analysis.values[node.span])
    return Description(node.span, variants) if variants else None


def hints(analysis: Analysis, start: int, end: int) -> Iterator[Description]:
    """For each name that a `let` between the offsets defines, unless its text says as much."""
    pending: list[s.Node] = [analysis.file]
    while pending:
        node = pending.pop()
        inner = s.children(node)
        pending += [x for x in reversed(inner) if x.span.start <= end and start <= x.span.end]
        if not isinstance(node, s.Let) or node.type or _shows_its_type(node.value):
            continue
        for name in s.bound_names(node):
            values = analysis.values[name.span]
            called = [x for x in values if not isinstance(x, v.Closure) or analysis.calls[x.node]]
            variants = describe(analysis, called)
            if start <= name.span.end <= end and variants not in ([], [node.value.span.text]):
                yield Description(name.span, variants)


def _shows_its_type(node: s.Expr) -> bool:
    if isinstance(node, s.Function):
        return is_export(node)
    return isinstance(node, s.Literal | s.TensorType)


def definition(analysis: Analysis, offset: int) -> Span | None:
    *outer, node = analysis.path_to(offset)
    if isinstance(node, s.Import):
        node = node.name
    if not isinstance(node, s.Name):
        return None
    if node.span in analysis.definitions:
        return analysis.definitions[node.span]

    # What remains is in code that nothing calls, or is no use of a name.
    match outer[-1]:
        case s.Member(left=left, name=name) | s.MethodCall(left=left, name=name) if name is node:
            owners = [owner for owner in analysis.values_of(left) if has_member(owner, node)]
            for owner in owners:
                if isinstance(owner, v.Module) and node.text in owner.held:
                    return owner.held[node.text].definition
            if owners or isinstance(outer[-1], s.Member):
                return None
        case parent if not _is_use(node, parent):
            return None
        case _:
            pass
    return analysis.names_at(offset).get(node.text)


def _is_use(name: s.Name, parent: s.Node) -> bool:
    match parent:
        case s.Let(value=use) | s.Field(value=use) | s.Argument(value=use):
            return name is use
        case s.Function(body=use) | s.Parameter(default=use) | s.Handle(call=use):
            return name is use
        case _:
            return not isinstance(
                parent, s.TuplePattern | s.FieldPattern | s.FieldType | s.Alias | s.Import
            )


def completions(analysis: Analysis, offset: int) -> list[Completion]:
    names: dict[str, Value | None] = {**PREDEFINED}
    for name, span in analysis.names_at(offset).items():
        names[name] = next(iter(analysis.values[span]), None)
    names.pop(HOLE, None)

    left = _before_the_point(analysis, offset)
    if left is None:
        words = sorted({*KEYWORDS, *CONSTANTS} - {"_", "while"})
        return [Completion(*item) for item in (dict.fromkeys(words) | names).items()]

    members: dict[str, Value | None] = {}
    for owner in analysis.values_of(left):
        if isinstance(owner, v.Module):
            return [Completion(name, binding.value) for name, binding in owner.held.items()]
        if isinstance(owner, v.Record):
            members |= owner.fields
    # After any other value, `x.f(a)` is `f(x, a)`.
    functions = {name: x for name, x in names.items() if isinstance(x, v.FUNCTIONS)}
    return [Completion(*item) for item in (members or functions).items()]


def _before_the_point(analysis: Analysis, offset: int) -> s.Expr | None:
    """The `x` of the `x.name` whose name is being written at `offset`."""
    for node in reversed(analysis.path_to(offset)):
        if isinstance(node, s.Member | s.MethodCall) and offset <= node.name.span.end:
            between = analysis.source.text[node.left.span.end : offset]
            return node.left if "." in between else None
    return None


def place_of(analysis: Analysis, error: Diagnostic) -> Span:
    """Where to mark `error`. One that lies wholly in another file is marked at an import."""
    source = analysis.source
    for span, _ in (*error.calls, *error.labels):
        if span.source is source:
            return span
    imports = [step for step in analysis.file.steps if isinstance(step, s.Import) and step.path]
    guilty = error.span and error.span.source.path
    for step in imports:
        if guilty and guilty.name == Path(step.path or "").name:
            return step.span
    return imports[0].span if imports else Span(source, 0, 0)
