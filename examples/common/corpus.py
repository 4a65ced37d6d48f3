"""A text's tokens, in a file that has no name and is mapped into memory."""

import mmap
import tempfile
from collections.abc import Iterator

import numpy as np

from common.command import Refusal
from common.text import Text
from common.tokens import Tokenizer

PADDING = -1

_RESIDENT_BYTES = 1 << 26


class Tokens:
    """A run of tokens in the mapped file."""

    def __init__(self, memory: mmap.mmap, ids: np.ndarray) -> None:
        self._memory, self._ids = memory, ids

    def __len__(self) -> int:
        return len(self._ids)

    def rows(self, starts: np.ndarray | int, size: int) -> np.ndarray:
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
    dtype, left = np.min_scalar_type(tokenizer.size - 1), text.length * 9 // 10
    training = validation = 0
    with tempfile.TemporaryFile() as file:
        for piece in text:
            first, last = (tokenizer.encode(part) for part in (piece[:left], piece[left:]))
            file.write(np.concatenate([first, last]).astype(dtype).tobytes())
            training, validation = training + len(first), validation + len(last)
            left = max(left - len(piece), 0)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if training < least[0] or validation < least[1]:
        raise Refusal(
            f"the text is too short: its first nine tenths need {least[0]} tokens and have "
            f"{training}, and its last tenth needs {least[1]} and has {validation}"
        )
    ids = np.frombuffer(memory, dtype)
    return Tokens(memory, ids[:training]), Tokens(memory, ids[training:])


def batches(starts: range, size: int) -> Iterator[np.ndarray]:
    """The starts in groups of `size`. The last is filled with starts past the end of any text."""
    for first in range(0, len(starts), size):
        group = starts[first : first + size]
        yield np.array([*group, *[2**62] * (size - len(group))])
