"""Renders diagnostics as text, and raises them as the public `CompileError`."""

import unicodedata
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

from kina.errors import CompileError, DeviceSizesError
from kina.frontend.diagnostics import Code, Diagnostic, Failure, Label

_WIDTH = 160  # of a longer source line, only a window is shown
_CALLS = 6  # of a longer trace, only the two ends are shown


class ProgramError(CompileError):
    """A `CompileError` that keeps the diagnostics that its text was rendered from."""

    diagnostics: tuple[Diagnostic, ...] = ()


class _DeviceError(ProgramError, DeviceSizesError):
    pass


@contextmanager
def reporting() -> Generator[None]:
    """Turn the frontend's own `Failure` into a `ProgramError`."""
    try:
        yield
    except Failure as failure:
        codes = {diagnostic.code for diagnostic in failure.diagnostics}
        kind = _DeviceError if codes == {Code.RUN_TIME_SIZE_ON_DEVICE} else ProgramError
        error = kind("\n\n".join(map(render, failure.diagnostics)))
        error.diagnostics = failure.diagnostics
        raise error from None


def render(diagnostic: Diagnostic) -> str:
    where = diagnostic.span or diagnostic.file
    lines = [f"{where}: error: {diagnostic.message} [{diagnostic.code.value}]"]
    calls, labels = diagnostic.calls, diagnostic.labels
    numbers = [label.span.source.position(label.span.start)[0] for label in (*calls, *labels)]
    margin = " " * (len(str(max(numbers, default=0))) + 1)

    hidden = len(calls) - _CALLS
    for depth, call in enumerate(calls):
        if not _CALLS // 2 <= depth < _CALLS // 2 + hidden:
            lines += _excerpts([call], margin, is_located=depth == 0)
        elif depth == _CALLS // 2:
            lines.append(f"{margin}... and {hidden} more")
    lines += _excerpts(labels, margin, is_located=not calls)
    lines += [f"{margin} = note: {note}" for note in diagnostic.notes]
    if diagnostic.help:
        lines.append(f"{margin} = help: {diagnostic.help}")
    return "\n".join(_printable(line).rstrip() for line in lines)


def _excerpts(labels: Sequence[Label], margin: str, is_located: bool) -> Iterator[str]:
    """Each labelled line with its marks, under its position unless that was just printed."""
    by_line: dict[tuple[object, int], list[Label]] = {}
    for label in dict.fromkeys(labels):
        source = label.span.source
        by_line.setdefault((source, source.position(label.span.start)[0]), []).append(label)

    for index, ((_, number), group) in enumerate(by_line.items()):
        first = group[0].span
        if index > 0 or not is_located:
            yield f"{margin}--> {first}"
        line, offset = first.source.line(number), first.source.line_starts[number - 1]
        skipped = max(min(first.start - offset - _WIDTH // 2, len(line) - _WIDTH), 0)
        line, offset = line[skipped : skipped + _WIDTH], offset + skipped
        yield f"{number:>{len(margin)}} | {line}"
        for label in group:
            start, end = max(label.span.start - offset, 0), label.span.end - offset
            if end >= 0 and start <= len(line):
                mark = ("^" if label is labels[0] else "-") * max(_columns(line[start:end]), 1)
                yield f"{margin} | {' ' * _columns(line[:start])}{mark} {label.text}"


def _printable(text: str) -> str:
    """`text` with nothing in it that could move a terminal's cursor."""
    return "".join("    " if c == "\t" else c if c.isprintable() else "\ufffd" for c in text)


def _columns(text: str) -> int:
    """The width of `text` in a terminal."""
    visible = [c for c in _printable(text) if not unicodedata.combining(c)]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)
