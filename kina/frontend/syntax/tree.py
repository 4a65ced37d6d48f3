"""The syntax tree. Every node has the span of its text, and nodes compare by identity."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from kina.frontend.diagnostics import Code, Failure, Label
from kina.frontend.source import Span
from kina.frontend.syntax.lexer import Constant


@dataclass(eq=False)
class Node:
    span: Span


@dataclass(eq=False)
class Name(Node):
    """A use of a name, or in a pattern its definition."""

    text: str


@dataclass(eq=False)
class MarkedName(Name):
    """The generic `?n`, a size that is read from the arguments of each call. The span is of `n`."""


@dataclass(eq=False)
class Wildcard(Node):
    pass


@dataclass(eq=False)
class TuplePattern(Node):
    parts: list["Pattern"]


@dataclass(eq=False)
class FieldPattern(Node):
    """`name: pattern`. In the short form `{name}`, the pattern is the name's own node."""

    name: Name
    pattern: "Pattern"


@dataclass(eq=False)
class RecordPattern(Node):
    parts: list[FieldPattern]


Pattern = Name | Wildcard | TuplePattern | RecordPattern


@dataclass(eq=False)
class TensorType(Node):
    """A type, or as the value of a top-level `let` the declaration of an input."""

    dtype: "Expr"
    shape: "Expr"
    placement: "Expr | None"


@dataclass(eq=False)
class TupleType(Node):
    parts: list["Type"]


@dataclass(eq=False)
class FieldType(Node):
    name: Name
    type: "Type"


@dataclass(eq=False)
class RecordType(Node):
    fields: list[FieldType]


@dataclass(eq=False)
class NamedType(Node):
    alias: "Name | Member"
    arguments: list["Expr"]


Type = TensorType | TupleType | RecordType | NamedType


@dataclass(eq=False)
class Literal(Node):
    value: Constant


@dataclass(eq=False)
class Splice(Node):
    """`..value` in a list or a record."""

    value: "Expr"


@dataclass(eq=False)
class Field(Node):
    """`name: value`. In the short form `{name}`, the value is the name's own node."""

    name: Name
    value: "Expr"


@dataclass(eq=False)
class Tuple(Node):
    items: list["Expr"]


@dataclass(eq=False)
class List(Node):
    items: list["Expr | Splice"]


@dataclass(eq=False)
class Record(Node):
    fields: list[Field | Splice]


@dataclass(eq=False)
class Unary(Node):
    operator: str
    operand: "Expr"


@dataclass(eq=False)
class Argument(Node):
    name: Name | None
    value: "Expr"


@dataclass(eq=False)
class Suffixed(Node):
    """An expression that starts with another. Walk `left` in a loop: chains may be very long."""

    left: "Expr"


@dataclass(eq=False)
class Binary(Suffixed):
    operator: str
    right: "Expr"


@dataclass(eq=False)
class Call(Suffixed):
    arguments: list[Argument]


@dataclass(eq=False)
class MethodCall(Suffixed):
    """`left.name(arguments)`: a call of a module's or a record's member, or else of `name`."""

    name: Name
    arguments: list[Argument]


@dataclass(eq=False)
class Member(Suffixed):
    name: Name


@dataclass(eq=False)
class Slice(Node):
    """The subscript `start:stop:step`."""

    start: "Expr | None"
    stop: "Expr | None"
    step: "Expr | None"


@dataclass(eq=False)
class OtherAxes(Node):
    """The subscript `...`."""


@dataclass(eq=False)
class Index(Suffixed):
    subscripts: list["Subscript"]


@dataclass(eq=False)
class Parameter(Node):
    pattern: Pattern
    type: Type | None
    default: "Expr | None"


@dataclass(eq=False)
class Function(Node):
    generics: list[Name]
    parameters: list[Parameter]
    result: Type | None
    body: "Expr"


@dataclass(eq=False)
class If(Node):
    condition: "Expr"
    on_true: "Expr"
    on_false: "Expr"


@dataclass(eq=False)
class Handle(Node):
    call: "Expr"
    handler: Name
    seeds: list[Argument] | None


@dataclass(eq=False)
class Let(Node):
    pattern: Pattern
    type: Type | None
    value: "Expr"


@dataclass(eq=False)
class Alias(Node):
    name: Name
    generics: list[Name]
    type: Type


@dataclass(eq=False)
class Import(Node):
    name: Name
    path: str | None
    """None for a module of the library."""


Step = Let | Alias | Import


@dataclass(eq=False)
class Chain(Node):
    """`let`, `type` and `import` steps, each in the scope of those before it, and then a body."""

    steps: list[Step]
    body: "Expr"


@dataclass(eq=False)
class File(Node):
    steps: list[Step]
    body: "Expr | None"


Expr = (
    Name | Literal | TensorType | Tuple | List | Record | Function | If | Handle | Chain
    | Unary | Binary | Call | MethodCall | Member | Index
)  # fmt: skip
Subscript = Expr | Slice | OtherAxes


def children(node: Node) -> list[Node]:
    parts: list[object] = []
    for part in vars(node).values():
        parts += cast(list[object], part) if isinstance(part, list) else [part]
    return [part for part in parts if isinstance(part, Node)]


def bound_names(binder: Pattern | Step) -> Iterator[Name]:
    """The names that a pattern or a step defines, from left to right."""
    pending: list[Pattern | FieldPattern | Step] = [binder]
    while pending:
        match pending.pop():
            case (Name() as name) | Alias(name=name) | Import(name=name):
                yield name
            case Let(pattern=pattern) | FieldPattern(pattern=pattern):
                pending.append(pattern)
            case TuplePattern(parts=parts) | RecordPattern(parts=parts):
                pending += reversed(parts)
            case Wildcard():
                pass


def require_distinct(names: Iterable[Name], place: str) -> None:
    seen: dict[str, Name] = {}
    for name in names:
        if (first := seen.setdefault(name.text, name)) is not name:
            message = f"the name `{name.text}` is repeated in this {place}"
            also = [Label(first.span, "first written here")]
            raise Failure.at(name.span, Code.REPEATED_NAME, message, "rename one of them", also)
