"""Tokens to the syntax tree, by recursive descent. Chains of steps and operators are loops."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kina.frontend.diagnostics import Code, Failure, Label
from kina.frontend.diagnostics.hints import syntax_fix
from kina.frontend.source import Source, Span
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.cursor import Cursor, require_several
from kina.frontend.syntax.lexer import Token, literal_value, tokenize
from kina.frontend.syntax.sexp_reader import read_sexp

T = TypeVar("T")

COMPARISON, SUM = 3, 4
PRECEDENCE = {
    "||": 1,
    "&&": 2,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), COMPARISON),
    **dict.fromkeys("+-", SUM),
    **dict.fromkeys("*/%", 5),
}
STEP_KEYWORDS = ("let", "type", "import")
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}
_ATOM_HELP = {
    **{
        keyword: f"put an operand that starts with `{keyword}` in parentheses"
        for keyword in ("let", "if", "handle")
    },
    "while": "`while` is reserved: loop with `fold` or `scan`",
    "*": "a power is written `pow(a, b)`",
    ".": "a number starts with a digit, as in `0.5`",
    "...": "`...` is a subscript, as in `x[..., 0]`; a splice has two points: `[..sizes, 1]`",
    "_": "`_` discards a value, and cannot be read",
}


def parse_file(source: Source) -> s.File:
    """The tree of a `.kina` or `.sexp` file. Raises `Failure`."""
    return read_sexp(source) if source.is_sexp else Parser(tokenize(source)).file()


class Parser(Cursor):
    def unexpected(self, wanted: str, help: str = "", also: Sequence[Label] = ()) -> Failure:
        help = syntax_fix(self.tokens, self.position, wanted) or help
        return super().unexpected(wanted, help, also)

    def file(self) -> s.File:
        steps = self.steps()
        body = None if self.token.kind == "end" else self.expression()
        if self.token.kind != "end":
            help = "a file is a chain of `let name = value in`, and then at most one expression"
            raise self.unexpected("the end of the file", help)
        return s.File(self.tokens[0].span.to(self.token.span), steps, body)

    def commas(self, opening: str, item: Callable[[], T]) -> list[T]:
        """A bracketed comma list, which may end in a comma."""
        first, closing = self.expect(opening), _CLOSING[opening]
        items: list[T] = []
        while self.token.kind != closing:
            items.append(item())
            if not self.accept(","):
                break
        if closing == ">" and self.token.kind == ">=":
            self.split_token()
        if not self.accept(closing):
            raise self.unexpected(f"`,` or `{closing}`", also=[Label(first.span, "in this list")])
        return items

    def split_token(self) -> None:
        """Read `>=` as `>` and `=`, writing the first over the token before it."""
        source, start, end = self.token.span
        self.tokens[self.position] = Token("=", "=", Span(source, start + 1, end))
        self.position -= 1
        self.tokens[self.position] = Token(">", ">", Span(source, start, start + 1))

    def steps(self) -> list[s.Step]:
        steps: list[s.Step] = []
        while self.token.kind in STEP_KEYWORDS:
            steps.append(self.step())
        return steps

    def step(self) -> s.Step:
        keyword = self.take()
        readers = {"let": self.let, "type": self.alias, "import": self.import_}
        step = readers[keyword.kind](keyword.span)
        if not self.accept("in"):
            also = [Label(keyword.span, f"to end this `{keyword.text}`")]
            raise self.unexpected("`in`", f"each `{keyword.text}` ends with `in`", also)
        return step

    def let(self, start: Span) -> s.Let:
        pattern = self.pattern()
        s.require_distinct(s.bound_names(pattern), "pattern")
        annotation = self.type() if self.accept(":") else None
        is_call = self.token.kind == "("
        self.expect("=", "a function is written `let f = fn(x) { ... } in`" if is_call else "")
        value = self.expression()
        return s.Let(self.since(start), pattern, annotation, value)

    def alias(self, start: Span) -> s.Alias:
        name, generics = self.name(), self.generics(self.name)
        s.require_distinct(generics, "list of generics")
        self.expect("=")
        body = self.type()
        return s.Alias(self.since(start), name, generics, body)

    def import_(self, start: Span) -> s.Import:
        help = 'write `import nn in` or `import "model.kina" as model in`'
        path = None
        if self.token.text.startswith('"'):
            path = str(literal_value(self.take()))
            self.expect("as", help)
        name = self.name(help)
        return s.Import(self.since(start), name, path)

    def generics(self, item: Callable[[], T]) -> list[T]:
        return self.commas("<", item) if self.token.kind == "<" else []

    @recursive
    def pattern(self) -> s.Pattern:
        start = self.token.span
        if self.accept("_"):
            return s.Wildcard(start)
        if self.token.kind == "{":
            with self.nested():
                fields = self.commas("{", self.field_pattern)
            s.require_distinct((field.name for field in fields), "pattern")
            return s.RecordPattern(self.since(start), fields)
        if self.token.kind != "(":
            return self.name()
        with self.nested():
            parts = self.commas("(", self.pattern)
        require_several(parts, self.since(start), "a tuple pattern")
        return s.TuplePattern(self.since(start), parts)

    def field_pattern(self) -> s.FieldPattern:
        name = self.name()
        pattern = self.pattern() if self.accept(":") else name
        return s.FieldPattern(self.since(name.span), name, pattern)

    @recursive
    def type(self) -> s.Type:
        start, kind = self.token.span, self.token.kind
        with self.nested():
            if kind == "tensor":
                return self.tensor_type()
            if kind == "(":
                parts = self.commas("(", self.type)
                require_several(parts, self.since(start), "a tuple type")
                return s.TupleType(self.since(start), parts)
            if kind == "{":
                fields = self.commas("{", self.field_type)
                s.require_distinct((field.name for field in fields), "record type")
                return s.RecordType(self.since(start), fields)
            if kind != "name":
                help = "a scalar is a `tensor<F32, []>`; compile-time values have no type"
                if kind == "[":
                    help = "a list has no type: write a tuple, as in `(Layer, Layer)`"
                raise self.unexpected("a type", help)
            return self.named_type(self.sum)

    def named_type(self, argument: Callable[[], s.Expr]) -> s.NamedType:
        start, alias = self.token.span, self.name()
        if self.accept("."):
            member = self.name()
            alias = s.Member(self.since(start), alias, member)
        arguments = self.generics(argument)
        return s.NamedType(self.since(start), alias, arguments)

    def tensor_type(self) -> s.TensorType:
        start = self.take().span
        parts = self.commas("<", self.sum)
        if len(parts) not in (2, 3):
            message = "a tensor type has a dtype, a list of sizes and perhaps a placement"
            help = "write it as in `tensor<F32, [4, 8]>` or `tensor<F32, [4, 8], @host>`"
            raise Failure.at(self.since(start), Code.SYNTAX, message, help)
        return s.TensorType(self.since(start), parts[0], parts[1], parts[2] if parts[2:] else None)

    def field_type(self) -> s.FieldType:
        name = self.name()
        self.expect(":")
        field = self.type()
        return s.FieldType(self.since(name.span), name, field)

    @recursive
    def expression(self) -> s.Expr:
        start = self.token.span
        with self.nested():
            steps = self.steps()
            if self.accept("if"):
                body = self.branch()
            elif self.accept("handle"):
                body = self.handle()
            else:
                body = self.operators(1)
        return s.Chain(self.since(start), steps, body) if steps else body

    def branch(self) -> s.If:
        start, help = self.ahead(-1).span, "write `if condition then a else b`"
        condition = self.expression()
        self.expect("then", help)
        on_true = self.expression()
        self.expect("else", help)
        on_false = self.expression()
        return s.If(self.since(start), condition, on_true, on_false)

    def handle(self) -> s.Handle:
        start, call = self.ahead(-1).span, self.postfix()
        self.expect("with", "what is handled is one call: `handle f(x) with reverseMode`")
        handler = self.name()
        seeds = self.arguments() if self.token.kind == "(" else None
        return s.Handle(self.since(start), call, handler, seeds)

    @recursive
    def sum(self) -> s.Expr:
        with self.nested():
            return self.operators(SUM)

    def operators(self, loosest: int) -> s.Expr:
        start, left = self.token.span, self.unary()
        while (level := PRECEDENCE.get(self.token.kind, 0)) >= loosest:
            operator, right = self.take().kind, self.operators(level + 1)
            left = s.Binary(self.since(start), left, operator, right)
            if level == COMPARISON == PRECEDENCE.get(self.token.kind):
                help = "write `a < b && b < c`"
                if (operator, self.token.kind) == ("<", ">"):
                    help += "; if this is a type, name it first: `type Layer = Linear<3> in`"
                raise Failure.at(self.token.span, Code.SYNTAX, "comparisons do not chain", help)
        return left

    def unary(self) -> s.Expr:
        if self.token.kind not in ("-", "!"):
            return self.postfix()
        operator = self.take()
        with self.nested():
            operand = self.unary()
        return s.Unary(self.since(operator.span), operator.kind, operand)

    def postfix(self) -> s.Expr:
        start, left = self.token.span, self.atom()
        while True:
            if self.token.kind == "(":
                arguments = self.arguments()
                left = s.Call(self.since(start), left, arguments)
            elif self.token.kind == "[":
                subscripts = self.subscripts()
                left = s.Index(self.since(start), left, subscripts)
            elif self.accept("."):
                left = self.member(start, left)
            else:
                return left

    def subscripts(self) -> list[s.Subscript]:
        if self.ahead(1).kind == "]":
            self.take()
            raise self.unexpected("a subscript", "write `:` for a whole axis")
        return self.commas("[", self.subscript)

    def subscript(self) -> s.Subscript:
        start = self.token.span
        if self.accept("..."):
            return s.OtherAxes(start)
        first = None if self.token.kind == ":" else self.expression()
        if first and self.token.kind != ":":
            return first
        stop, step = self.slice_part(), self.slice_part()
        return s.Slice(self.since(start), first, stop, step)

    def slice_part(self) -> s.Expr | None:
        is_written = self.accept(":") and self.token.kind not in (":", ",", "]")
        return self.expression() if is_written else None

    def member(self, start: Span, left: s.Expr) -> s.Expr:
        if isinstance(left, s.Literal):
            name = self.name("a point has a digit on each side, as in `1.0`")
        else:
            name = self.name("a tuple is taken apart by a pattern: `let (a, b) = pair in`")
        if self.token.kind != "(":
            return s.Member(self.since(start), left, name)
        arguments = self.arguments()
        return s.MethodCall(self.since(start), left, name, arguments)

    def arguments(self) -> list[s.Argument]:
        return self.commas("(", self.argument)

    def argument(self) -> s.Argument:
        start, name = self.token.span, None
        if self.ahead(1).kind == "=":
            name = self.name()
            self.take()
        value = self.expression()
        return s.Argument(self.since(start), name, value)

    def atom(self) -> s.Expr:
        token = self.token
        match token.kind:
            case "name":
                return self.name()
            case "literal":
                return s.Literal(token.span, literal_value(self.take()))
            case "tensor":
                return self.tensor_type()
            case "fn":
                return self.function()
            case "(":
                parts = self.commas("(", self.expression)
                if len(parts) == 1 and self.ahead(-2).kind != ",":
                    return parts[0]
                require_several(parts, self.since(token.span), "a tuple")
                return s.Tuple(self.since(token.span), parts)
            case "[":
                items = self.commas("[", lambda: self.splice() or self.expression())
                return s.List(self.since(token.span), items)
            case "{":
                fields = self.commas("{", lambda: self.splice() or self.field())
                s.require_distinct((f.name for f in fields if isinstance(f, s.Field)), "record")
                return s.Record(self.since(token.span), fields)
            case kind:
                raise self.unexpected("an expression", _ATOM_HELP.get(kind, ""))

    def splice(self) -> s.Splice | None:
        if not (dots := self.accept("..")):
            return None
        value = self.expression()
        return s.Splice(self.since(dots.span), value)

    def field(self) -> s.Field:
        name = self.name("braces make a record; group with parentheses")
        value = self.expression() if self.accept(":") else name
        return s.Field(self.since(name.span), name, value)

    def function(self) -> s.Function:
        start, generics = self.take().span, self.generics(self.generic)
        if self.token.kind == "name":
            raise self.unexpected("`(`", "a function is named by `let f = fn(x) { ... } in`")
        parameters = self.commas("(", self.parameter)
        names = [name for parameter in parameters for name in s.bound_names(parameter.pattern)]
        s.require_distinct([*generics, *names], "function's parameters")
        result = self.type() if self.accept("->") else None
        opening = self.expect("{", "a function's body is in braces: `fn(x) { ... }`")
        body = self.expression()
        self.close("}", opening)
        return s.Function(self.since(start), generics, parameters, result, body)

    def parameter(self) -> s.Parameter:
        pattern = self.pattern()
        annotation = self.type() if self.accept(":") else None
        default = self.expression() if self.accept("=") else None
        return s.Parameter(self.since(pattern.span), pattern, annotation, default)
