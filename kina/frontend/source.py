"""Source files, and positions in them."""

import re
from bisect import bisect_right
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kina import limits
from kina.frontend.diagnostics import Code, Diagnostic, Failure, Label
from kina.frontend.diagnostics.report import reporting
from kina.model_files import kind_of

BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class Source:
    """The text of one file. Messages call it `name`, and its imports are found beside `path`."""

    name: str
    text: str = field(repr=False)
    path: Path | None = None

    @staticmethod
    def read(path: str | PathLike[str]) -> "Source":
        """Read a UTF-8 file, or raise a `CompileError` that says why not."""
        with reporting():
            return read_source(Path(path), str(path))

    @staticmethod
    def read_stream(stream: BinaryIO, name: str) -> "Source":
        """As `read`. Its imports are found in the working folder."""
        with reporting():
            return Source(name, read_source(Path(name), name, stream=stream).text)

    @property
    def is_sexp(self) -> bool:
        return self.name.lower().endswith(".sexp")

    @property
    def is_ir(self) -> bool:
        return self.name.lower().endswith(".mlir")

    @cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line. The first begins after a byte-order mark."""
        first = int(self.text.startswith(BYTE_ORDER_MARK))
        return [first, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column of `offset`, from 1. A column counts characters."""
        line = max(bisect_right(self.line_starts, offset), 1)
        return line, max(offset - self.line_starts[line - 1], 0) + 1

    def line(self, number: int) -> str:
        starts = self.line_starts
        end = starts[number] if number < len(starts) else len(self.text)
        return self.text[starts[number - 1] : end].rstrip("\r\n")


class Span(NamedTuple):
    """The characters of `source` from `start` up to `end`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)

    def contains(self, other: "Span") -> bool:
        return self.source is other.source and self.start <= other.start <= other.end <= self.end

    def __str__(self) -> str:
        line, column = self.source.position(self.start)
        return f"{self.source.name}:{line}:{column}"


def read_source(
    path: Path, name: str, asked_at: Span | None = None, stream: BinaryIO | None = None
) -> Source:
    """Read a file for the import at `asked_at`, or else for the command line."""

    def failure(code: Code, message: str, help: str) -> Failure:
        labels = (Label(asked_at),) if asked_at else ()
        return Failure(Diagnostic(code, message, labels, help, file=name))

    if kind := None if stream else kind_of(path):
        raise failure(Code.UNREADABLE, f"`{name}` is {kind.description}", kind.for_a_program)
    most = 4 * limits.SOURCE_CHARACTERS  # a character takes up to four bytes
    try:
        with nullcontext(stream) if stream else path.open("rb") as file:
            data = file.read(most + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        help = "an import's path is relative to the file that has it" if asked_at else ""
        raise failure(Code.UNREADABLE, f"cannot read `{name}`: {reason}", help) from None
    if len(data) > most:
        message = f"`{name}` is longer than {limits.SOURCE_CHARACTERS:,} characters"
        raise failure(Code.SOURCE_SIZE, message, "pass data as inputs, and split code into files")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:2]:
        message = f"`{name}` is UTF-16 or UTF-32, and Kina source is UTF-8"
        raise failure(Code.ENCODING, message, "save the file as UTF-8")
    try:
        return Source(name, data.decode(), path.absolute())
    except UnicodeDecodeError as error:
        offset = len(data[: error.start].decode())
        span = Span(Source(name, data.decode(errors="replace"), path), offset, offset + 1)
        message = f"the byte 0x{data[error.start]:02X} is not valid UTF-8"
        raise Failure.at(span, Code.ENCODING, message, "save the file as UTF-8") from None
