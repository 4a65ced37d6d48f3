"""Text as people save it, read in pieces so that its size does not matter."""

import argparse
import hashlib
import io
import json
import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.command import Refusal

PIECE_CHARACTERS = 1 << 16

_NAME_THE_ENCODING = "if it is text, name its encoding, such as --encoding cp1252 or utf-16-le"
_LONGEST_WORD = 1024
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # A byte that cannot be decoded becomes a surrogate.


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")


def clean(text: str) -> str:
    """The same text for every way of saving it: no marks, plain line ends, composed accents."""
    lines = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "")) if "\r" in text else text
    return unicodedata.normalize("NFC", lines.replace("\ufeff", ""))


def typed(text: str) -> str:
    """What the user typed as a flag or at a prompt, cleaned."""
    if _NOT_TEXT.search(text):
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
        # A private copy can be read again, also if the source is a pipe or changes meanwhile.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._sizes: list[int] = []
        self.length, digest, is_blank = 0, hashlib.sha256(), True
        raw = io.FileIO(source) if isinstance(source, Path) else io.BytesIO(source.encode())
        with io.BufferedReader(raw) as file:
            for piece in self._pieces(file, encoding):
                digest.update(data := piece.encode())
                self._sizes.append(self._copy.write(data))
                self.length += len(piece)
                is_blank &= not piece.strip()
        if is_blank:
            raise Refusal(f"{self.name} is empty" + (", but for white space" * bool(self.length)))
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[str]:
        self._copy.seek(0)
        return (self._copy.read(size).decode() for size in self._sizes)

    def _pieces(self, file: "io.BufferedReader[Any]", named: str | None) -> Iterator[str]:
        marked = json.detect_encoding(file.peek(4))
        encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else named or "utf-8"
        failure, held, line = f"cannot decode {self.name} as {encoding}", "", 1
        try:
            decoded = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
            while block := decoded.read(PIECE_CHARACTERS):
                # What follows can change the end: an accent composes, and LF joins a CR.
                settled = (text := held + block).rstrip("\r\ufeff")
                cleaned = clean(settled)
                if bad := _NOT_TEXT.search(cleaned):
                    line += cleaned.count("\n", 0, bad.start())
                    fault = f"line {line} has the byte 0x{ord(bad[0]) % 256:02x}"
                    raise Refusal(f"{failure}: {fault}; {_NAME_THE_ENCODING}")
                cut = _last_word_end(cleaned)
                held = cleaned[cut:] + text[len(settled) :]
                line += cleaned.count("\n", 0, cut)
                yield cleaned[:cut]
        except LookupError:
            raise Refusal(f"there is no text encoding named {encoding!r}") from None
        except UnicodeError as error:
            raise Refusal(f"{failure}: {error}") from None
        yield clean(held)


def _last_word_end(text: str) -> int:
    """No byte-pair token spans such a place. In a script with no spaces, any place has to do."""
    start = max(len(text) - _LONGEST_WORD, 0)
    found = re.match(r"(?s).*\S(?= )|.*\S(?=\n)", text[start:])
    return start + found.end() if found else start
