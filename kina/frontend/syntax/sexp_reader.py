"""S-expressions to the syntax tree."""

from collections.abc import Callable
from typing import TypeVar

from kina.frontend.diagnostics import Code, Failure
from kina.frontend.source import Source, Span
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.cursor import Cursor, require_several
from kina.frontend.syntax.lexer import Token, literal_value, tokenize

T = TypeVar("T")

BINARY_HEADS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"} | {
    symbol: symbol for symbol in ("==", "!=", "<", "<=", ">", ">=", "&&", "||")
}
UNARY_HEADS = {"neg": "-", "!": "!"}
SHAPE_FIRST = ("broadcast", "reshape")


def read_sexp(source: Source) -> s.File:
    return _Reader(tokenize(source)).file()


class _Reader(Cursor):
    def file(self) -> s.File:
        openings, steps = self.lets()
        body = None if self.token.kind == (")" if steps else "end") else self.expression()
        for opening in reversed(openings):
            self.close(")", opening)
        if self.token.kind != "end":
            raise self.unexpected("the end of the file", "a file is one expression")
        return s.File(self.tokens[0].span.to(self.token.span), steps, body)

    def at_list(self, *heads: str) -> bool:
        return self.token.kind == "(" and self.ahead(1).text in heads

    def until(self, closing: str, opening: Token, item: Callable[[], T]) -> list[T]:
        items: list[T] = []
        while self.token.kind not in (")", "]", "end"):
            items.append(item())
        self.close(closing, opening)
        return items

    def lets(self) -> tuple[list[Token], list[s.Step]]:
        """Read up to the innermost body of a run of lets, whose lists stay open."""
        openings: list[Token] = []
        steps: list[s.Step] = []
        while self.at_list("let"):
            openings.append(self.take())
            start, pattern = self.take().span, self.pattern()
            s.require_distinct(s.bound_names(pattern), "pattern")
            value = self.expression()
            steps.append(s.Let(self.since(start), pattern, None, value))
        return openings, steps

    @recursive
    def pattern(self) -> s.Pattern:
        token = self.token
        if self.accept("_"):
            return s.Wildcard(token.span)
        if not self.accept("("):
            return self.name()
        with self.nested():
            parts = self.until(")", token, self.pattern)
        require_several(parts, self.since(token.span), "a tuple pattern")
        return s.TuplePattern(self.since(token.span), parts)

    @recursive
    def type(self) -> s.Type:
        if not self.at_list("tensor", "("):
            raise self.unexpected("a type", "write it as in `(tensor F32 [4 8] @host)`")
        opening = self.take()
        with self.nested():
            if self.accept("tensor"):
                return self.tensor_type(opening)
            parts = self.until(")", opening, self.type)
        require_several(parts, self.since(opening.span), "a tuple type")
        return s.TupleType(self.since(opening.span), parts)

    def tensor_type(self, opening: Token) -> s.TensorType:
        dtype, shape = self.expression(), self.expression()
        placement = None if self.token.kind == ")" else self.expression()
        return s.TensorType(self.closed(opening), dtype, shape, placement)

    def closed(self, opening: Token) -> Span:
        self.close(")", opening)
        return self.since(opening.span)

    @recursive
    def expression(self) -> s.Expr:
        with self.nested():
            openings, steps = self.lets()
            body = self.operators()
        for opening in reversed(openings):
            self.close(")", opening)
        return s.Chain(self.since(openings[0].span), steps, body) if steps else body

    def operators(self) -> s.Expr:
        """Left operands are read in a loop, since `a + b + c + ...` nests to the left."""
        pending: list[tuple[Token, str]] = []
        while self.at_list(*BINARY_HEADS):
            pending.append((self.take(), BINARY_HEADS[self.take().text]))
        left = self.expression() if self.at_list("let") else self.operand()
        for opening, operator in reversed(pending):
            right = self.expression()
            left = s.Binary(self.closed(opening), left, operator, right)
        return left

    def operand(self) -> s.Expr:
        token = self.token
        if token.kind == "name":
            return self.name()
        if token.kind == "literal":
            return s.Literal(token.span, literal_value(self.take()))
        if token.kind == "-" and self.ahead(1).text == "inf":
            self.take()
            infinity = self.operand()
            return s.Unary(self.since(token.span), "-", infinity)
        if self.accept("["):
            items: list[s.Expr | s.Splice] = [*self.until("]", token, self.expression)]
            return s.List(self.since(token.span), items)
        if not self.accept("("):
            is_operator = token.kind in BINARY_HEADS.values()
            help = "the operators are `add sub mul div rem neg`" if is_operator else ""
            raise self.unexpected("an expression", help)
        return self.form(token)

    def form(self, opening: Token) -> s.Expr:
        if self.token.text in UNARY_HEADS:
            operator, operand = UNARY_HEADS[self.take().text], self.expression()
            return s.Unary(self.closed(opening), operator, operand)
        if self.accept("tensor"):
            return self.tensor_type(opening)
        if self.accept("fn"):
            return self.function(opening)
        if self.accept("if"):
            condition, on_true, on_false = self.expression(), self.expression(), self.expression()
            return s.If(self.closed(opening), condition, on_true, on_false)
        if self.accept("handle"):
            call, handler, seeds = self.expression(), self.name(), self.arguments(opening)
            return s.Handle(self.since(opening.span), call, handler, seeds or None)
        if self.token.kind == "[" and self.ahead(1).kind == "]":
            self.position += 2
            left, first = self.expression(), self.subscript()
            others = self.until(")", opening, self.subscript)
            return s.Index(self.since(opening.span), left, [first, *others])
        if self.accept(","):
            items = self.until(")", opening, self.expression)
            require_several(items, self.since(opening.span), "a tuple")
            return s.Tuple(self.since(opening.span), items)

        callee, arguments = self.expression(), self.arguments(opening)
        if isinstance(callee, s.Name) and callee.text in SHAPE_FIRST:
            if len(arguments) != 2:
                message = f"`{callee.text}` takes a shape and then a tensor"
                raise Failure.at(self.since(opening.span), Code.SYNTAX, message)
            arguments.reverse()
        return s.Call(self.since(opening.span), callee, arguments)

    def subscript(self) -> s.Subscript:
        if dots := self.accept("..."):
            return s.OtherAxes(dots.span)
        if not self.at_list(":"):
            return self.expression()
        opening, _ = self.take(), self.take()
        start, stop, step = self.slice_part(), self.slice_part(), self.slice_part()
        return s.Slice(self.closed(opening), start, stop, step)

    def slice_part(self) -> s.Expr | None:
        return None if self.token.kind == ")" or self.accept("_") else self.expression()

    def arguments(self, opening: Token) -> list[s.Argument]:
        return [s.Argument(e.span, None, e) for e in self.until(")", opening, self.expression)]

    def function(self, opening: Token) -> s.Function:
        generics: list[s.Name] = []
        if self.accept("<"):
            while not self.accept(">"):
                generics.append(self.generic())
        parameters = self.until(")", self.expect("("), self.parameter)
        names = [name for parameter in parameters for name in s.bound_names(parameter.pattern)]
        s.require_distinct([*generics, *names], "function's parameters")
        result = self.optional_type()
        body = self.expression()
        return s.Function(self.closed(opening), generics, parameters, result, body)

    def parameter(self) -> s.Parameter:
        opening = self.expect("(", "a parameter is written `(name TYPE)`")
        pattern, annotation = self.pattern(), self.optional_type()
        return s.Parameter(self.closed(opening), pattern, annotation, None)

    def optional_type(self) -> s.Type | None:
        return None if self.accept("_") else self.type()
