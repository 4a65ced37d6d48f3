"""What the two parsers share: a position among the tokens, and their errors."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager

from kina import limits
from kina.frontend.diagnostics import Code, Failure, Label
from kina.frontend.source import Span
from kina.frontend.syntax import tree as syntax
from kina.frontend.syntax.lexer import CONSTANTS, Token
from kina.names import KEYWORDS


class Cursor:
    def __init__(self, tokens: list[Token]):
        self.tokens = tokens
        self.position: int = 0
        self.nesting = 0

    @property
    def token(self) -> Token:
        return self.tokens[self.position]

    def ahead(self, count: int) -> Token:
        return self.tokens[min(self.position + count, len(self.tokens) - 1)]

    def take(self) -> Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, kind: str) -> Token | None:
        return self.take() if self.tokens[self.position].kind == kind else None

    def expect(self, kind: str, help: str = "", also: Sequence[Label] = ()) -> Token:
        if token := self.accept(kind):
            return token
        raise self.unexpected(f"`{kind}`", help, also)

    def close(self, kind: str, opening: Token) -> None:
        if not self.accept(kind):
            raise self.unexpected(f"`{kind}`", also=[Label(opening.span, "to close this")])

    def name(self, help: str = "") -> syntax.Name:
        token = self.token
        if self.accept("name"):
            return syntax.Name(token.span, token.text)
        if token.text in KEYWORDS or token.text in CONSTANTS:
            help = f"`{token.text}` is reserved: choose another name"
        raise self.unexpected("a name", help)

    def generic(self) -> syntax.Name:
        """One of a function, which may be marked."""
        if not self.accept("?"):
            return self.name()
        name = self.name("the mark goes before a name: `fn<?n>`")
        return syntax.MarkedName(name.span, name.text)

    def since(self, start: Span) -> Span:
        """The span from `start` to the last token taken."""
        return start.to(self.tokens[self.position - 1].span)

    def unexpected(self, wanted: str, help: str = "", also: Sequence[Label] = ()) -> Failure:
        token = self.token
        found = "the end of the file" if token.kind == "end" else f"`{token.text[:40]}`"
        message = f"expected {wanted}, but found {found}"
        return Failure.at(token.span, Code.SYNTAX, message, help, also)

    @contextmanager
    def nested(self) -> Generator[None]:
        self.nesting += 1
        if self.nesting > limits.NESTING:
            message = f"this is nested more than {limits.NESTING} deep"
            raise Failure.at(self.token.span, Code.NESTING, message, "name its parts with `let`")
        yield
        self.nesting -= 1


def require_several(parts: Sequence[object], span: Span, what: str) -> None:
    if len(parts) < 2:
        help = "there is no tuple of one: leave out the parentheses"
        raise Failure.at(span, Code.SYNTAX, f"{what} needs two or more components", help)
