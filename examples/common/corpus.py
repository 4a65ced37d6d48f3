"""A text's tokens, made once and kept in a file that is mapped into memory."""

import hashlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.command import Refusal
from common.text import Text
from common.tokens import Tokenizer
from kina.files import replacing

PADDING = -1

_FORMAT = 1
_HEADER_BYTES = 16  # the counts of the tokens for training and for validation, which follow
_FILES_KEPT = 8
_RESIDENT_BYTES = 1 << 26


class Tokens:
    """A run of tokens in the mapped file."""

    def __init__(self, memory: mmap.mmap, ids: np.ndarray) -> None:
        self._memory, self._ids = memory, ids

    def __len__(self) -> int:
        return len(self._ids)

    def rows(self, starts: np.ndarray, size: int) -> np.ndarray:
        """The `size` tokens from each start, with `PADDING` past the end."""
        places = np.asarray(starts)[..., None] + np.arange(size)
        rows = self._ids.take(places, mode="clip").astype(np.int32)
        rows[places >= len(self)] = PADDING
        if len(self._memory) > _RESIDENT_BYTES:
            # The pages stay in the system's cache, and stop counting as this process's memory.
            self._memory.madvise(mmap.MADV_DONTNEED)
        return rows


def split(text: Text, tokenizer: Tokenizer, least: tuple[int, int]) -> tuple[Tokens, Tokens]:
    """The tokens of the first nine tenths and of the last, with at least `least` in each."""
    dtype = np.min_scalar_type(tokenizer.size - 1)
    memory = _mapped(text, tokenizer, dtype)
    training, validation = np.frombuffer(memory, "<i8", 2).tolist()
    if training < least[0] or validation < least[1]:
        raise Refusal(
            f"the text is too short: its first nine tenths need {least[0]} tokens and have "
            f"{training}, and its last tenth needs {least[1]} and has {validation}"
        )
    ids = np.frombuffer(memory, dtype, offset=_HEADER_BYTES)
    return Tokens(memory, ids[:training]), Tokens(memory, ids[training:])


def batches(starts: range, size: int) -> Iterator[np.ndarray]:
    """The starts in groups of `size`. The last is filled with starts past the end of any text."""
    for first in range(0, len(starts), size):
        group = starts[first : first + size]
        yield np.array([*group, *[2**62] * (size - len(group))])


def cache_folder() -> Path:
    """Beside Kina's own cache of built libraries."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kina")
    return Path(os.environ.get("KINA_CACHE_DIR") or usual, "tokens").expanduser()


def _mapped(text: Text, tokenizer: Tokenizer, dtype: np.dtype) -> mmap.mmap:
    key = json.dumps([_FORMAT, text.digest, tokenizer.saved()])
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.tokens"
    with suppress(OSError, ValueError), path.open("rb") as file:
        memory = _map(file, dtype)
        path.touch()
        return memory
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict(path.parent)
        with replacing(path) as draft, draft.open("r+b") as file:
            _write(file, text, tokenizer, dtype)
            return _map(file, dtype)
    with tempfile.TemporaryFile() as file:  # The cache cannot be written.
        _write(file, text, tokenizer, dtype)
        return _map(file, dtype)


def _write(file: BinaryIO, text: Text, tokenizer: Tokenizer, dtype: np.dtype) -> None:
    counts, left = np.zeros(2, "<i8"), text.length * 9 // 10
    file.seek(_HEADER_BYTES)
    for piece in text:
        for part, characters in enumerate([piece[:left], piece[left:]]):
            ids = tokenizer.encode(characters).astype(dtype)
            file.write(ids.tobytes())
            counts[part] += len(ids)
        left = max(left - len(piece), 0)
    file.seek(0)
    file.write(counts.tobytes())
    file.flush()


def _map(file: BinaryIO, dtype: np.dtype) -> mmap.mmap:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if _HEADER_BYTES + np.frombuffer(memory, "<i8", 2).sum() * dtype.itemsize != len(memory):
        raise ValueError("the file of tokens was cut short")
    return memory


def _evict(folder: Path) -> None:
    """Makes room for one more file. A run that has mapped a removed one can still read it."""
    with suppress(FileNotFoundError):  # Another run is doing the same.
        for path in sorted(folder.iterdir(), key=os.path.getmtime)[: 1 - _FILES_KEPT]:
            path.unlink()
