"""A tree for a half-written file.

A broken top-level step is cut at its error, and finished with a hole and with whatever closes it.
A hole is a name that nothing defines. So all before it is elaborated as usual, and the step then
fails, which silences the errors of whatever uses it.
"""

from typing import NamedTuple

from kina import limits
from kina.frontend.diagnostics import Diagnostic, Failure
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.lexer import Token, stray_failure, tokenize
from kina.frontend.syntax.parser import STEP_KEYWORDS, Parser

HOLE = "?"

# In the order in which they are tried: what closes something comes before what opens something.
_ENDINGS = ("in", ")", "]", "}", "then", "else", "with", ">", HOLE, "=", "{", ":", ",", "(")
_TRIALS = 200
_TRIED_TOKENS = 100_000


class Recovered(NamedTuple):
    file: s.File
    errors: list[Diagnostic]
    holes: list[Span]


def parse_recovering(source: Source) -> Recovered:
    tokens = tokenize(source, strays=True)
    file = s.File(Span(source, 0, len(source.text)), [], None)
    recovered, parser = Recovered(file, [], []), Parser([*tokens])
    while parser.token.kind != "end" and len(recovered.errors) < limits.ERRORS:
        start = parser.position
        try:
            if parser.token.kind in STEP_KEYWORDS:
                file.steps.append(parser.step())
            else:
                file.body = parser.file().body
        except Failure as failure:
            _fix(recovered, tokens, start, failure)
            parser.position, parser.nesting = _next_step(tokens, start, parser.position), 0
    return recovered


def _fix(recovered: Recovered, tokens: list[Token], start: int, failure: Failure) -> None:
    source, at, _ = failure.diagnostics[0].labels[0].span
    cut = next(i for i in range(start, len(tokens)) if tokens[i].span.start >= at)
    if tokens[cut].kind == "stray":
        failure = stray_failure(tokens[cut].span)
    recovered.errors.extend(failure.diagnostics)
    # Failing all else, `let name` is enough to define the name.
    for end in cut, min(cut, start + 2):
        resume = len(source.text) if tokens[end].kind == "end" else tokens[end].span.start
        hole = Span(source, tokens[end - 1].span.end, resume)
        if end > start and (step := _finished(tokens[start:end], hole)):
            recovered.file.steps.append(step)
            recovered.holes.append(hole)
            return


def _finished(tokens: list[Token], hole: Span) -> s.Step | None:
    """The step that starts with `tokens`, if the parser can be led to an end of it."""

    def token(text: str) -> Token:
        return Token("name" if text == HOLE else text, text, hole)

    # After a whole expression, the hole is a member of it.
    trials = [[HOLE], [".", HOLE], *([ending] for ending in _ENDINGS)]
    end = Token("end", "", hole._replace(start=hole.end))
    for _ in range(min(_TRIALS, _TRIED_TOKENS // len(tokens))):
        if not trials:
            break
        longer = [*tokens, *map(token, trials.pop(0))]
        try:
            file = Parser([*longer, end]).file()
        except Failure as failure:
            if failure.diagnostics[0].labels[0].span is end.span:
                tokens, trials = longer, [[ending] for ending in _ENDINGS]
        else:
            body = file.body
            step = s.Let(body.span, s.Wildcard(hole), None, body) if body else file.steps[0]
            if isinstance(step, s.Let) and token("{") in longer:
                # A function that has lost some of its parameters must not be called.
                step.value = s.Member(step.value.span, step.value, s.Name(hole, HOLE))
            return step
    return None


def _next_step(tokens: list[Token], start: int, failed: int) -> int:
    """Where to go on: at a line that begins a step, or follows one, and is indented no further."""
    source = tokens[start].span.source
    _, margin = source.position(tokens[start].span.start)
    for index in range(max(failed, start + 1), len(tokens) - 1):
        before, token = tokens[index - 1], tokens[index]
        line, column = source.position(token.span.start)
        is_outer = column <= margin and source.position(before.span.start)[0] < line
        if is_outer and (token.kind in STEP_KEYWORDS or before.kind == "in"):
            return index
    return len(tokens) - 1
