"""All that the frontend finds in one version of a file, however broken."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kina.dialects.kina import Placement
from kina.frontend.diagnostics import Diagnostic, Failure
from kina.frontend.elaborate.program import elaborate_program
from kina.frontend.elaborate.values import Value
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.parser import parse_file
from kina.frontend.syntax.recovery import parse_recovering


class Call(NamedTuple):
    arguments: Sequence[Value]
    result: Value


class Analysis:
    """It is the elaborator's observer. Code that nothing calls has no values."""

    def __init__(self, source: Source):
        self.source = source
        self.file = s.File(Span(source, 0, len(source.text)), [], None)
        self.errors: list[Diagnostic] = []
        self.values: defaultdict[Span, list[Value]] = defaultdict(list)
        self.calls: defaultdict[s.Function, list[Call]] = defaultdict(list)
        self.definitions: dict[Span, Span] = {}
        holes: list[Span] = []
        try:
            if source.is_sexp:
                self.file = parse_file(source)
            else:
                self.file, self.errors, holes = parse_recovering(source)
            elaborate_program(self.file, {}, None, Placement.HOST, self)
        except Failure as failure:
            self.errors += [error for error in failure.diagnostics if not _is_at(error, holes)]

    def value(self, span: Span, value: Value) -> None:
        if span.source is self.source:
            self.values[span].append(value)

    def call(self, function: s.Function, arguments: Sequence[Value], result: Value) -> None:
        self.calls[function].append(Call(arguments, result))

    def use(self, span: Span, definition: Span) -> None:
        if span.source is self.source:
            self.definitions[span] = definition

    def path_to(self, offset: int) -> list[s.Node]:
        """The nodes around `offset`, outermost first. Between two, it is in the later."""
        path: list[s.Node] = [self.file]
        while inner := [
            child for child in s.children(path[-1]) if child.span.start <= offset <= child.span.end
        ]:
            path.append(inner[-1])
        return path

    def names_at(self, offset: int) -> dict[str, Span]:
        """The names in scope, and where each is defined."""
        names: list[s.Name] = []
        for node in self.path_to(offset):
            binders: list[tuple[s.Node, s.Pattern | s.Step]] = []
            if isinstance(node, s.Function | s.Alias):
                names += node.generics
            if isinstance(node, s.Function):
                binders = [(parameter, parameter.pattern) for parameter in node.parameters]
            elif isinstance(node, s.File | s.Chain):
                binders = [(step, step) for step in node.steps]
            for whole, binder in binders:
                if whole.span.end < offset:
                    names += s.bound_names(binder)
        return {name.text: name.span for name in names}

    def values_of(self, node: s.Node) -> list[Value]:
        """In code that nothing calls, a name still has the values of its definition."""
        if not self.values[node.span] and isinstance(node, s.Name):
            definition = self.names_at(node.span.start).get(node.text)
            return self.values[definition] if definition else []
        return self.values[node.span]


def _is_at(error: Diagnostic, holes: Sequence[Span]) -> bool:
    return any(
        span.source is hole.source and span.start <= hole.start <= span.end
        for span, _ in error.labels[:1]
        for hole in holes
    )
