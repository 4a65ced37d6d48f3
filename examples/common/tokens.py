"""From text to token ids, and back as a stream."""

import codecs
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import published
from common.command import Refusal, refusing

_VOCABULARY = ["tokenizer.json", "vocab.json", "merges.txt"]
_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
FILES = [*_VOCABULARY, *_SETTINGS, "chat_template.jinja", "additional_chat_templates/*.jinja"]

# A byte-level tokenizer writes a byte that would not print as a character from U+0100 on.
_BYTES = dict(enumerate((b for b in range(256) if b == 32 or not chr(b).isprintable()), 256))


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


def files_in(folder: Path, patterns: Sequence[str] = FILES) -> dict[Path, Path]:
    """A tokenizer's files, by their paths within the folder."""
    return {path.relative_to(folder): path for name in patterns for path in folder.glob(name)}


def load(source: str, folder: Path, vocab: int, adapter: Path | None = None) -> Any:
    """The tokenizer that transformers makes of a model's files, or of those beside its adapter."""
    own = files_in(adapter) if adapter else {}
    files = files_in(folder, _VOCABULARY if Path(_SETTINGS[0]) in own else FILES) | own
    if not files.keys() & map(Path, _VOCABULARY):
        raise Refusal(f"{folder} has no {_VOCABULARY[0]}")
    failure = f"transformers cannot read the tokenizer of {adapter or folder}"
    with tempfile.TemporaryDirectory() as merged, refusing(failure):
        for name, path in files.items():
            with refusing(f"{path} is not UTF-8"):
                text = path.read_text("utf-8-sig")  # transformers takes a byte-order mark for text.
            Path(merged, name).parent.mkdir(exist_ok=True)
            Path(merged, name).write_text(text, "utf-8")
        # The model's type and its name help to choose the tokenizer's class.
        saved = {"model_type": "gpt2"} | published.Config.load(folder / published.CONFIG).values
        config = published.transformers().AutoConfig.for_model(**saved | {"name_or_path": source})
        read = published.transformers().AutoTokenizer.from_pretrained
        found = read(merged, config=config, trust_remote_code=False)
    if found.vocab_size > vocab:
        raise Refusal(f"the tokenizer has {found.vocab_size} tokens, and the model {vocab}")
    return found


class Pieces:
    """The tokens of a published model, as a `Tokenizer` of the tokenizers library has them."""

    def __init__(self, inner: Any) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner, self.size = inner, inner.get_vocab_size()
        self.start = inner.token_to_id("<|endoftext|>") or 0  # stands for an empty prompt
        self._added = set(inner.get_added_tokens_decoder())
        self._is_byte_level = "ByteLevel" in repr(inner.decoder)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.inner.encode(text, add_special_tokens=False).ids, np.int32)

    def spelling(self, token: int) -> bytes:
        """The bytes of a token within a text, which need not be whole characters."""
        name = self.inner.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if token in self._added:
            return name.encode()
        if self._is_byte_level:
            return name.translate(_BYTES).encode("latin-1", "replace")
        return self.inner.decode([token] * 2).removeprefix(self.inner.decode([token])).encode()

    def stream(self, tokens: Iterable[int], is_start: bool = False) -> Iterator[str]:
        """Holds back part of a character. Some tokenizers drop the space that starts a text."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for n, token in enumerate(tokens):
            is_dropped = is_start and n == 0 and not self.inner.decode([token]).startswith(" ")
            yield decoder.decode(self.spelling(token).removeprefix(b" " * is_dropped))
        yield decoder.decode(b"", final=True)

    def saved(self) -> dict[str, str]:
        return {"tokenizer": self.inner.to_str()}


Tokenizer = Characters | Pieces


def show(pieces: Iterable[str]) -> str:
    """Prints each piece as it comes, and then ends the line. Gives the whole text."""
    shown: list[str] = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
