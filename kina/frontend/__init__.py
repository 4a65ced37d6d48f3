"""Source text to syntax tree to typed tree to the `kina` dialect."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from kina.dialects.kina import Placement
from kina.frontend.diagnostics.report import ProgramError, reporting
from kina.frontend.elaborate.context import Observer
from kina.frontend.elaborate.program import elaborate_program
from kina.frontend.emit import emit
from kina.frontend.imports import possible_imports
from kina.frontend.source import Source, Span
from kina.frontend.syntax import lexer
from kina.frontend.syntax import tree as syntax
from kina.frontend.syntax.parser import parse_file
from kina.frontend.syntax.sexp_writer import write_sexp
from kina.signature import Type
from kina.specialisation import Call, Outline

__all__ = [
    "Emitted",
    "Observer",
    "ProgramError",
    "Source",
    "Span",
    "emit_module",
    "parse",
    "possible_imports",
    "to_sexp",
    "tokenize",
]


class Emitted(NamedTuple):
    module: ModuleOp
    files: tuple[Source, ...]
    """Every file that was read, the entry file first."""
    routes: dict[Path, Path]
    """From the path of each import, before links are followed, to the file that it led to."""
    outline: Outline


def emit_module(
    source: Source,
    *,
    defines: Mapping[str, float] | None = None,
    exports: Sequence[str] | None = None,
    placement: Placement = Placement.HOST,
    observer: Observer | None = None,
    call: Call | None = None,
    like: Mapping[str, Type] | None = None,
) -> Emitted:
    """Check a program, and emit its exports (all unless some are named), or else `call`.

    `like` has types for the exports' parameters of those names, where the source gives none.
    Like every function here, it raises `ProgramError` for a fault in the program.
    """
    with reporting():
        file = parse_file(source)
        program = elaborate_program(file, defines or {}, exports, placement, observer, call, like)
    return Emitted(emit(program.exports), program.files, program.routes, program.outline)


def tokenize(source: Source) -> list[lexer.Token]:
    """The tokens of a file, comments included."""
    with reporting():
        return lexer.tokenize(source, comments=True)


def parse(source: Source) -> syntax.File:
    with reporting():
        return parse_file(source)


def to_sexp(source: Source) -> str:
    """The file as an S-expression."""
    with reporting():
        return write_sexp(parse_file(source))
