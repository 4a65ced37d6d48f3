"""The syntax tree to S-expressions."""

from collections.abc import Iterable, Sequence

from kina.frontend.diagnostics import Code, Failure
from kina.frontend.source import Source
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.sexp_reader import BINARY_HEADS, SHAPE_FIRST, UNARY_HEADS, read_sexp

_BINARY = {operator: head for head, operator in BINARY_HEADS.items()}
_UNARY = {operator: head for head, operator in UNARY_HEADS.items()}
_UNSPELLED: dict[type[s.Node], str] = {
    s.Record: "a record",
    s.RecordPattern: "a record pattern",
    s.RecordType: "a record type",
    s.Member: "a field",
    s.Splice: "a splice",
    s.Alias: "a type alias",
    s.NamedType: "a type alias",
    s.Import: "an import",
    s.Parameter: "a default",
    s.Argument: "a named argument",
    s.Let: "an annotated `let`",
}

_Fragment = str | s.Node


def write_sexp(file: s.File) -> str:
    """One line for each top-level `let`. Raises `Failure` at what has no such spelling."""
    written: list[str] = []
    pending = _chain(file.steps, file.body, "\n")[::-1]
    while pending:
        fragment = pending.pop()
        if isinstance(fragment, str):
            written.append(fragment)
        else:
            pending += reversed(_fragments(fragment))
    text = "".join(written) + "\n"
    try:
        read_sexp(Source("written.sexp", text))
    except Failure:  # a chain of method calls becomes calls inside each other
        raise _unspelled(file, "a program this long or this deeply nested") from None
    return text


def _unspelled(node: s.Node, what: str) -> Failure:
    message = f"{what} cannot be spelled as an S-expression"
    return Failure.at(node.span, Code.NO_SEXP, message, "keep this program in a `.kina` file")


def _list(items: Iterable[_Fragment], brackets: str = "()") -> list[_Fragment]:
    spaced = [fragment for item in items for fragment in (" ", item)]
    return [brackets[0], *spaced[1:], brackets[1]]


def _chain(steps: Sequence[s.Step], body: s.Expr | None, gap: str) -> list[_Fragment]:
    fragments: list[_Fragment] = [
        fragment for item in (*steps, body) if item for fragment in (gap, item)
    ]
    return [*fragments[1:], ")" * len(steps)]


def _call(node: s.Node, callee: s.Expr, arguments: Sequence[s.Node]) -> list[_Fragment]:
    head = callee.text if isinstance(callee, s.Name) else ""
    if head in BINARY_HEADS or head in UNARY_HEADS or (head in SHAPE_FIRST and len(arguments) != 2):
        raise _unspelled(node, f"this call of `{head}`")
    return _list([callee, *(reversed(arguments) if head in SHAPE_FIRST else arguments)])


def _fragments(node: s.Node) -> list[_Fragment]:
    match node:
        case s.MarkedName():
            return ["?", node.text]
        case s.Name() | s.Literal() | s.Wildcard() | s.OtherAxes():
            return [node.span.text]
        case s.TuplePattern() | s.TupleType():
            return _list(node.parts)
        case s.TensorType():
            return _list(filter(None, ["tensor", node.dtype, node.shape, node.placement]))
        case s.Tuple():
            return _list([",", *node.items])
        case s.List():
            return _list(node.items, "[]")
        case s.Unary():
            return _list([_UNARY[node.operator], node.operand])
        case s.Binary():
            return _list([_BINARY[node.operator], node.left, node.right])
        case s.Index():
            return _list(["[]", node.left, *node.subscripts])
        case s.Slice():
            parts = [part or "_" for part in (node.start, node.stop, node.step)]
            return _list([":", *(parts if node.step else parts[:2])])
        case s.Argument(name=None):
            return [node.value]
        case s.Call():
            return _call(node, node.left, node.arguments)
        case s.MethodCall():  # with no records and no modules, it is a plain call
            return _call(node, node.name, [node.left, *node.arguments])
        case s.Parameter(default=None):
            return _list([node.pattern, node.type or "_"])
        case s.Function():
            generics = [*_list(node.generics, "<>"), " "] if node.generics else []
            head = ["(fn ", *generics, *_list(node.parameters)]
            return [*head, " ", node.result or "_", " ", node.body, ")"]
        case s.If():
            return _list(["if", node.condition, node.on_true, node.on_false])
        case s.Handle(call=s.MethodCall()):
            raise _unspelled(node.call, "a handled method call")
        case s.Handle():
            return _list(["handle", node.call, node.handler, *(node.seeds or ())])
        case s.Let(type=None):
            return ["(let ", node.pattern, " ", node.value]
        case s.Chain():
            return _chain(node.steps, node.body, " ")
        case _:
            raise _unspelled(node, _UNSPELLED[type(node)])
