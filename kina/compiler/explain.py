"""Shows an error that a transform found in the way that the frontend shows its own."""

import re
from collections.abc import Sequence

from xdsl.dialects.builtin import FileLineColLoc, LocationAttr

from kina.errors import CompileError
from kina.frontend import Source, Span
from kina.frontend.diagnostics import Code, Diagnostic, Label
from kina.frontend.diagnostics.report import render
from kina.transforms.errors import TransformError

_FIRST_WORD = re.compile(r"\w*")


def with_source(error: TransformError, files: Sequence[Source]) -> CompileError:
    """`error`, with the lines that it speaks of."""
    sources = {source.name: source for source in files}

    def labels(*places: tuple[LocationAttr | None, str]) -> tuple[Label, ...]:
        return tuple(
            Label(_span(sources[at.filename.data], at), remark)
            for at, remark in places
            if isinstance(at, FileLineColLoc) and at.filename.data in sources
        )

    if not labels(*error.places):  # IR may give the positions of a source that is not at hand
        return error
    asked = labels((error.handler, "this derivative is being worked out"))
    diagnostic = Diagnostic(
        Code(error.code), error.message, labels(*error.places), error.help, calls=asked
    )
    return CompileError(render(diagnostic))


def _span(source: Source, at: FileLineColLoc) -> Span:
    """An op knows only where its expression starts."""
    start = source.line_starts[at.line.data - 1] + at.column.data - 1
    word = _FIRST_WORD.match(source.text, start)
    return Span(source, start, word.end() if word else start)
