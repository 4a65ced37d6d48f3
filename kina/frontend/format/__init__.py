"""The formatter."""

from collections.abc import Iterator
from typing import cast

from kina import frontend
from kina.errors import CompileError, KinaError
from kina.frontend.format.layout import render
from kina.frontend.format.style import Styler
from kina.frontend.format.tokens import Tokens
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as syntax


def format_source(source: Source) -> str:
    """The text of `source` in the one style, checked to have the same tree and comments."""
    if source.is_sexp:
        raise KinaError(f"{source.name} is an S-expression, and only Kina syntax is formatted")
    file = frontend.parse(source)
    text = render(Styler(Tokens(source)).chain(file))
    if text == source.text:
        return text
    try:
        is_same = list(_content(frontend.parse(Source(source.name, text)))) == list(_content(file))
    except CompileError as error:
        reason = str(error).partition("\n")[0]
        raise KinaError(f"{source.name} would not parse once formatted: {reason}") from None
    if not is_same:
        raise KinaError(f"formatting would change {source.name}, which is a bug in Kina")
    return text


def _content(file: syntax.File) -> Iterator[object]:
    """Everything in a file but its layout."""
    tokens = frontend.tokenize(file.span.source)
    yield [token.text.rstrip() for token in tokens if token.kind == "comment"]
    pending: list[object] = [file]
    while pending:
        part = pending.pop()
        if isinstance(part, syntax.Node):
            yield type(part)
            pending += vars(part).values()
        elif isinstance(part, list):
            items = cast(list[object], part)
            yield len(items)
            pending += items
        elif not isinstance(part, Span):
            yield repr(part)
