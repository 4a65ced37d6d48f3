"""From text to token ids, and back as a stream."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from common.command import Refusal, optional
from common.published import read_text


class Tokenizer(Protocol):
    size: int
    start: int  # the token that stands for an empty prompt

    def encode(self, text: str) -> np.ndarray: ...

    def stream(self, tokens: Iterable[int]) -> Iterator[str]: ...

    def saved(self) -> dict[str, str]: ...


class Characters:
    """One token for each character that the pieces of a text have."""

    def __init__(self, pieces: Iterable[str]) -> None:
        is_used = np.zeros(0x110000, bool)
        for piece in pieces:
            is_used[_code_points(piece)] = True
        self.alphabet = "".join(map(chr, np.flatnonzero(is_used)))
        self.size, self.start = len(self.alphabet), max(self.alphabet.find("\n"), 0)
        self._ids = np.where(is_used, np.cumsum(is_used) - 1, -1).astype(np.int32)

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(_code_points(text))
        if (ids < 0).any():
            unknown = sorted(set(text) - set(self.alphabet))
            listed = ", ".join(map(repr, unknown[:8])) + (" and more" if unknown[8:] else "")
            raise Refusal(f"the model has no token for {listed}")
        return ids

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return (self.alphabet[token] for token in tokens)

    def saved(self) -> dict[str, str]:
        return {"alphabet": self.alphabet}


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Pieces:
    """The tokens of a published model, from the text of its `tokenizer.json`."""

    def __init__(self, definition: str, extra: str = "gpt2") -> None:
        self._definition = definition
        self._package = optional("tokenizers", extra)
        try:
            self.inner = self._package.Tokenizer.from_str(definition)
        except Exception as error:  # The package raises nothing narrower.
            raise Refusal(f"tokenizer.json is damaged: {error}") from None
        self.inner.no_truncation()
        self.inner.no_padding()
        self.start = self.inner.token_to_id("<|endoftext|>") or 0
        self.size = self.inner.get_vocab_size()

    @classmethod
    def of_model(cls, folder: Path, vocab: int, extra: str) -> "Pieces":
        path = folder / "tokenizer.json"
        pieces = cls(read_text(path), extra)
        if pieces.size > vocab:
            raise Refusal(f"{path} has {pieces.size} tokens, and the model {vocab}")
        return pieces

    def encode(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        ids = self.inner.encode(text, add_special_tokens=add_special_tokens).ids
        return np.array(ids, np.int32)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Holds back a token that ends inside a character, until the next one or the end.

        Some tokenizers drop the space that starts a text, so `after` says what came before.
        """
        stream = self._package.decoders.DecodeStream(skip_special_tokens=False)
        for token in after:
            stream.step(self.inner, token)
        held: list[int] = []
        for token in tokens:
            text = stream.step(self.inner, token)
            held = [] if text else [*held, token]
            yield text or ""
        if held:
            yield self.inner.decode(held, skip_special_tokens=False)

    def saved(self) -> dict[str, str]:
        return {"tokenizer": self._definition}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Pieces, (self._definition,)


def show(pieces: Iterable[str]) -> str:
    """Prints each piece as it comes, and then ends the line. Gives the whole text."""
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
