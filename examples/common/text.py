"""Text as people save it, read in pieces so that its size does not matter."""

import argparse
import codecs
import hashlib
import io
import re
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.command import Refusal

PIECE_BYTES = 1 << 16

# The mark of UTF-32 starts with that of UTF-16, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NAME_THE_ENCODING = "if it is text, name its encoding, such as --encoding cp1252 or utf-16-le"
_LONGEST_WORD = 1024


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")


def clean(text: str) -> str:
    """The same text for every way of saving it: no marks, plain line ends, composed accents."""
    lines = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "")) if "\r" in text else text
    return unicodedata.normalize("NFC", lines.replace("\ufeff", ""))


def typed(text: str) -> str:
    """What the user typed as a flag or at a prompt, cleaned."""
    if re.search("[\0\ud800-\udfff]", text):
        raise Refusal(f"the prompt is not valid {sys.getfilesystemencoding()} text")
    return clean(text)


def python_help() -> str:
    """Half a megabyte of English that every Python has."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


class Text:
    """A file or a string. Iterating gives it cleaned, in pieces that end where a word does."""

    def __init__(self, source: Path | str, encoding: str | None = None) -> None:
        self.name = str(source) if isinstance(source, Path) else "the text"
        self._file = _open(source) if isinstance(source, Path) else io.BytesIO(source.encode())
        start = self._file.read(4)
        marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
        self._encoding = next(marked, encoding or "utf-8")
        try:
            "a".encode(self._encoding)
        except LookupError:
            raise Refusal(f"there is no text encoding named {self._encoding!r}") from None

        self.length, self.digest, is_blank = 0, "", True
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece.encode())
            self.length += len(piece)
            is_blank &= not piece.strip()
        if is_blank:
            raise Refusal(f"{self.name} is empty" + (", but for white space" * bool(self.length)))
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[str]:
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece.encode())
            yield piece
        if digest.hexdigest() != self.digest:
            raise Refusal(f"{self.name} changed while it was being read")

    def _pieces(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(self._encoding)()
        self._file.seek(0)
        # What follows can change the end of a piece: an accent composes, and LF joins a CR.
        held, lines = "", 1
        while True:
            data = self._file.read(PIECE_BYTES)
            text = held + self._decode(decoder, data, held, lines)
            if not data:
                yield clean(text)
                return
            settled = text.rstrip("\r\ufeff")
            cleaned = clean(settled)
            cut = _last_word_end(cleaned)
            held, lines = cleaned[cut:] + text[len(settled) :], lines + cleaned.count("\n", 0, cut)
            yield cleaned[:cut]

    def _decode(self, decoder: codecs.IncrementalDecoder, data: bytes, held: str, line: int) -> str:
        failure = f"cannot decode {self.name} as {self._encoding}"
        try:
            text = decoder.decode(data, final=not data)
            text.encode()  # Some codecs let half of a surrogate pair through.
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self._encoding, "replace")
            line += clean(held + before).count("\n")
            fault = f"line {line} has the byte 0x{error.object[error.start]:02x}"
            raise Refusal(f"{failure}: {fault}; {_NAME_THE_ENCODING}") from None
        except UnicodeError as error:
            raise Refusal(f"{failure}: {error}") from None
        if "\0" in text:
            raise Refusal(f"{failure}: it has NUL bytes; {_NAME_THE_ENCODING}")
        return text


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """Only LF ends a line, since JSON lets a string hold the other characters that might."""
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from lines
    yield rest


def _open(path: Path) -> io.BufferedIOBase:
    """A pipe is copied, since the text is read more than once."""
    file = path.open("rb")
    if file.seekable():
        return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _last_word_end(text: str) -> int:
    """No byte-pair token spans such a place. In a script with no spaces, any place has to do."""
    start = max(len(text) - _LONGEST_WORD, 0)
    found = re.match(r"(?s).*\S(?= )|.*\S(?=\n)", text[start:])
    return start + found.end() if found else start
