"""The tokens of a file in order, with the comments and blank lines that stand before each."""

import re

from kina.frontend.format.layout import BlankLine, Comment, Layout, Row, Text
from kina.frontend.source import Source
from kina.frontend.syntax.lexer import Token, tokenize

_LINE_END = re.compile(r"\r\n?|\n")


class Tokens:
    """Commas are left out, since the layout decides where they go."""

    def __init__(self, source: Source):
        self._text = source.text
        self._rest = [token for token in tokenize(source, comments=True) if token.kind != ","][::-1]
        self._end: int | None = None
        """Where the last thing that was taken ended."""

    @property
    def next(self) -> Token:
        return next(token for token in reversed(self._rest) if token.kind != "comment")

    def comments(self, *, with_blank_lines: bool = False) -> Row:
        """Takes the comments before the next token."""
        parts: list[Layout] = []
        while True:
            token = self._rest[-1]
            between = self._text[self._end or 0 : token.span.start]
            line_ends = len(_LINE_END.findall(between))
            if with_blank_lines and line_ends > 1:
                parts.append(BlankLine())
            if token.kind != "comment":
                return Row(*parts)
            has_own_line = self._end is None or line_ends > 0
            parts.append(Comment(token.text.rstrip(), has_own_line=has_own_line))
            self._end = self._rest.pop().span.end

    def take(self) -> Layout:
        """The next token as it was written, after any comments that are still before it."""
        comments = self.comments() if self._rest[-1].kind == "comment" else None
        token = self._rest.pop()
        self._end = token.span.end
        return Row(comments, token.text) if comments else Text(token.text)

    def take_closing(self) -> Layout:
        """A closing bracket, which may be the first half of `>=`."""
        if (token := self._rest[-1]).kind == ">=":
            self._rest[-1:] = [token._replace(kind=half, text=half) for half in "=>"]
        return self.take()
