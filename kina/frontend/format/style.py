"""The one style: a layout for each syntax node.

The tree says what comes next, and the text is taken from the tokens. So literals and parentheses
stay as they were written, and each comment stays between the same two tokens.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from kina.frontend.format.layout import (
    Break,
    Fill,
    Group,
    Hang,
    Hug,
    Indent,
    Layout,
    NewLine,
    Row,
    TrailingComma,
    Unbroken,
    joined,
)
from kina.frontend.format.tokens import Tokens
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.parser import PRECEDENCE

_SHORT = 60
"""The widest item that shares its line with others in a list of several lines."""

_BRACKETED = s.Tuple | s.List | s.Record | s.TupleType | s.RecordType


class _Item(NamedTuple):
    comments: Row
    layout: Layout


class _Function(Group):
    def __init__(self, header: Layout, *body: Layout):
        super().__init__(header, *body)
        self.lead = header.width + len("{")


class Styler:
    """Each method takes the tokens of its node, so calls must be made in the order of the text."""

    def __init__(self, tokens: Tokens):
        self.tokens, self.take = tokens, tokens.take

    def chain(self, node: s.File | s.Chain) -> Layout:
        lines: list[Layout] = []
        is_file = isinstance(node, s.File)
        for part in filter(None, [*node.steps, node.body]):
            comments = self.tokens.comments(with_blank_lines=is_file or bool(lines))
            lines.append(Row(comments, self.node(part)))
        if is_file:
            lines.append(self.tokens.comments(with_blank_lines=True))
        return joined(NewLine(), lines)

    @recursive
    def node(self, node: s.Node) -> Layout:
        """`node`, in the parentheses that it was written in."""
        comments = self.tokens.comments()
        if isinstance(node, s.MarkedName):
            layout = Row(self.take(), self.take())
        elif self.tokens.next.span.start < node.span.start:
            opening, inside = (
                self.take(),
                Indent(Break(""), self.node(node), self.tokens.comments()),
            )
            layout = Group(opening, inside, Break(""), self.take())
        else:
            layout = self.bare(node)
        return Row(comments, layout) if comments.parts else layout

    def bare(self, node: s.Node) -> Layout:
        take = self.take
        match node:
            case s.Chain():
                return self.chain(node)
            case s.Let():
                head = Row(take(), " ", self.node(node.pattern), self.annotation(node.type))
                return Row(head, " ", take(), self.value(node.value), " ", take())
            case s.Alias():
                head = Row(take(), " ", take(), self.generics(node.generics))
                return Row(head, " ", take(), self.value(node.type), " ", take())
            case s.Import():
                return joined(" ", [take() for _ in range(3 if node.path is None else 5)])
            case s.Binary():
                return self.operators(node)
            case s.Call() | s.MethodCall() | s.Member() | s.Index():
                return self.suffixes(node)
            case s.Function():
                return self.function(node)
            case s.If():
                return self.branches(node)
            case s.Handle():
                call = Row(take(), " ", self.node(node.call))
                handler = Row(take(), " ", take())
                seeds = Row() if node.seeds is None else self.arguments(node.seeds)
                return Row(call, Indent(Fill(" ", handler, seeds)))
            case s.Unary(operand=operand) | s.Splice(value=operand):
                return Row(take(), self.node(operand))
            case s.Parameter():
                head = Row(self.node(node.pattern), self.annotation(node.type))
                return (
                    Row(head, " ", take(), " ", self.node(node.default)) if node.default else head
                )
            case s.Argument(name=None, value=value):
                return self.node(value)
            case s.Argument():
                return Row(take(), " ", take(), " ", self.node(node.value))
            case s.Slice():
                return self.slice(node)
            case (
                s.Field(name=name, value=value)
                | s.FieldType(name=name, type=value)
                | s.FieldPattern(name=name, pattern=value)
            ):
                return Row(take(), self.annotation(None if value is name else value))
            case s.TensorType():
                parts = [node.dtype, node.shape, *filter(None, [node.placement])]
                return Row(take(), Group(self.commas(parts)))
            case s.NamedType():
                return Row(self.node(node.alias), self.generics(node.arguments))
            case s.List(items=items):
                has_rows = any(isinstance(item, _BRACKETED) for item in items)
                return Group(self.commas(items, fills=not has_rows))
            case s.TuplePattern(parts=items) | s.RecordPattern(parts=items):
                return Group(self.commas(items))
            case s.Tuple(items=items) | s.TupleType(parts=items):
                return Group(self.commas(items))
            case s.Record(fields=items) | s.RecordType(fields=items):
                return Group(self.commas(items))
            case _:
                return take()

    def annotation(self, node: s.Node | None) -> Layout:
        return Row(self.take(), " ", self.node(node)) if node else Row()

    def generics(self, items: Sequence[s.Node]) -> Layout:
        """What is in `<>`, if they were written."""
        return Group(self.commas(items)) if self.tokens.next.kind == "<" else Row()

    def value(self, node: s.Node) -> Layout:
        """What follows the `=` of a step."""
        comments, layout = self.tokens.comments(), self.node(node)
        if comments.parts or isinstance(node, s.Chain | s.If | s.Binary | s.Handle):
            return Group(Indent(Break(" "), comments, layout))
        return Row(" ", layout) if isinstance(node, s.Function | _BRACKETED) else Hang(layout)

    def function(self, node: s.Function) -> Layout:
        start = Row(self.take(), self.generics(node.generics))
        parameters = self.commas(node.parameters)
        result = Row(" ", self.take(), " ", self.node(node.result)) if node.result else Row()
        header = Row(start, Group(parameters, result), " ", self.tokens.comments())
        opening, body = self.take(), self.node(node.body)
        inside = Indent(Break(" "), body, self.tokens.comments())
        return _Function(header, opening, inside, Break(" "), self.take())

    def branches(self, first: s.If) -> Layout:
        """An `if`, with each `else if` that follows it."""
        parts: list[Layout] = []
        node: s.Expr = first
        while isinstance(node, s.If) and self.tokens.next.kind == "if":
            test = Row(self.take(), " ", self.node(node.condition), " ", self.take())
            on_true = Group(Indent(Break(" "), self.node(node.on_true)))
            space = " " if parts else ""
            parts.append(Row(space, test, on_true, Break(" "), self.take()))
            node = node.on_false
        return Group(*parts, Group(Indent(Break(" "), self.node(node))))

    def operators(self, node: s.Binary) -> Layout:
        """A run of operators of one precedence. A line that continues it starts with one."""
        spine, level = [node], PRECEDENCE[node.operator]
        while isinstance(left := _unbracketed_left(spine[-1]), s.Binary):
            if PRECEDENCE[left.operator] != level:
                break
            spine.append(left)
        first = self.node(spine[-1].left)
        rest = [Fill(" ", self.take(), " ", self.node(step.right)) for step in reversed(spine)]
        return Row(first, Indent(*rest))

    def suffixes(self, node: s.Suffixed) -> Layout:
        """Calls, members and indices. A line that continues them starts with a method call."""
        spine = [node]
        while isinstance(left := _unbracketed_left(spine[-1]), s.Suffixed):
            spine.append(left)
        segments = [[self.node(spine[-1].left)]]
        is_path = isinstance(spine[-1].left, s.Name)
        for step in reversed(spine):
            has_comments = bool((comments := self.tokens.comments()).parts)
            if has_comments or (isinstance(step, s.MethodCall) and not is_path):
                segments.append([])
            is_path &= isinstance(step, s.Member)
            segments[-1] += comments, self.suffix(step)
        return Row(*segments[0], Indent(*(Fill("", *segment) for segment in segments[1:])))

    def suffix(self, node: s.Suffixed) -> Layout:
        if isinstance(node, s.Index):
            if len(node.subscripts) > 1:
                return Group(self.commas(node.subscripts))
            return Row(self.take(), self.node(node.subscripts[0]), self.take())
        name = Row() if isinstance(node, s.Call) else Row(self.take(), self.take())
        if isinstance(node, s.Call | s.MethodCall):
            return Row(name, self.arguments(node.arguments))
        return name

    def slice(self, node: s.Slice) -> Layout:
        """A colon binds more loosely than any operator, so beside one it has spaces too."""
        parts = node.start, node.stop, node.step
        space = " " if any(isinstance(part, s.Binary) for part in parts) else ""
        layouts = [self.node(node.start)] if node.start else []
        for before, part in pairwise(parts):
            if self.tokens.next.span.start < node.span.end:  # the second colon may be left out
                layouts.append(Row(space if before else "", self.take()))
            if part:
                layouts.append(Row(space, self.node(part)))
        return Row(*layouts)

    def arguments(self, nodes: Sequence[s.Argument]) -> Layout:
        """A function among short arguments, or a lone list or tree, opens on the call's line."""
        opening, items, comments, closing = self.items(nodes)
        block = Group(_block(opening, items, comments, closing, fills=True))
        if comments.parts or any(item.comments.parts for item in items):
            return block
        layouts = [item.layout for item in items]
        hugged = Row(opening, joined(", ", layouts), closing)
        if len(nodes) == 1 and isinstance(nodes[0].value, _BRACKETED):
            return Hug(hugged, hugged.head, block)
        functions = [layout for layout in layouts if isinstance(layout, _Function)]
        if len(functions) != 1 or hugged.width - functions[0].width > _SHORT:
            return block
        before = joined(", ", [*layouts[: layouts.index(functions[0])], Row()])
        parts = [layout if layout is functions[0] else Unbroken(layout) for layout in layouts]
        hugged = Row(opening, joined(", ", parts), closing)
        return Hug(hugged, opening.width + before.width + functions[0].lead, block)

    def commas(self, nodes: Sequence[s.Node], *, fills: bool = True) -> Layout:
        return _block(*self.items(nodes), fills=fills)

    def items(self, nodes: Sequence[s.Node]) -> tuple[Layout, list[_Item], Row, Layout]:
        """The opening bracket, the items, the comments after them and the closing bracket."""
        opening = self.take()
        items = [_Item(self.tokens.comments(), self.node(node)) for node in nodes]
        return opening, items, self.tokens.comments(), self.tokens.take_closing()


def _block(
    opening: Layout, items: Sequence[_Item], comments: Row, closing: Layout, *, fills: bool
) -> Layout:
    """Items between brackets: on one line, or else with short ones sharing lines if it `fills`."""
    if not items:
        return Row(opening, Indent(comments), Break("") if comments.parts else "", closing)
    parts: list[Layout] = [*items[0]]
    for before, item in pairwise(items):
        may_share = fills and max(before.layout.width, item.layout.width) <= _SHORT
        parts.append(Row(",", Fill(" ", *item) if may_share else Row(Break(" "), *item)))
    inside = Indent(Break(""), Group(*parts), TrailingComma(), comments)
    return Row(opening, inside, Break(""), closing)


def _unbracketed_left(node: s.Suffixed) -> s.Expr | None:
    return node.left if node.left.span.start == node.span.start else None
