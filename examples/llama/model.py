"""A published model's weights as `model.kina` takes them, and the tokens that it writes."""

import math
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kina
from common import published
from common.arrays import place
from common.command import Refusal, key_of, optional
from llama.architecture import MODULES, Architecture

SOURCE = Path(__file__).with_name("model.kina")
# The tokens that one call may read. The most bounds its memory, and the wait for Ctrl-C.
_LENGTHS = {"host": range(512, 0, -1), "device": (64, 8, 1)}  # A GPU needs a build for each.


class Model(NamedTuple):
    architecture: Architecture
    weights: dict[str, Any]
    precision: np.dtype  # of the activations that go into products, and of the cache

    @property
    def settings(self) -> dict[str, Any]:
        """What `model.kina` calls `s`."""
        a = self.architecture
        return {"eps": a.eps, "scale": a.scale, "window": a.window, "precision": self.precision}

    def cache(self, positions: int) -> dict[str, np.ndarray]:
        a = self.architecture
        shape = (a.layers, a.groups, positions, 2 * len(a.frequencies))
        # A page takes memory once the text reaches it. NumPy asks for huge ones, all reached soon.
        size = math.prod(shape) * self.precision.itemsize
        blocks = {name: mmap.mmap(-1, size, mmap.MAP_PRIVATE) for name in "kv"}
        return {name: np.ndarray(shape, self.precision, block) for name, block in blocks.items()}


def load(folder: Path, a: Architecture, bits: int, precision: str | None = None) -> Model:
    """Each matrix takes its final form as it is read, so that the model is never held wider."""
    bf16 = np.dtype(optional("ml_dtypes", "llama").bfloat16)
    pack = kina.jit(SOURCE).pack

    def convert(tensor: np.ndarray) -> Any:
        if tensor.ndim == 1 or bits == 32:
            return tensor.astype(np.float32, copy=False)
        if bits == 16:
            return tensor if tensor.itemsize == 2 else tensor.astype(bf16)
        return _packed(pack, tensor, bits)

    tied = ["embed_tokens", "lm_head"] * a.is_tied
    tree = published.load_weights(folder, a.shapes(), "model", tied, convert)
    if isinstance(layers := tree["layers"], tuple):
        raise Refusal(f"the layers in {folder} have different dtypes: pass --bits 32")

    def matrix(module: dict[str, Any]) -> dict[str, Any]:
        return module if bits >= 16 else {"packed": module.pop("weight"), **module}

    table = matrix(tree["embed_tokens"])
    weights = {"tokens": table, "norm": tree["norm"]["weight"], "frequencies": a.frequencies}
    if "lm_head" in tree:
        weights["head"] = matrix(tree["lm_head"])
    modules = layers["self_attn"] | layers["mlp"]
    weights["layers"] = {name: matrix(modules[f"{name}_proj"]) for name in MODULES} | {
        "norm1": layers["input_layernorm"]["weight"],
        "norm2": layers["post_attention_layernorm"]["weight"],
    }
    if precision is None:
        # Rounding F16 weights to BF16 would lose bits, and F16 activations can overflow.
        is_f16 = bits == 16 and table["weight"].dtype == np.float16
        precision = "f32" if bits == 32 or is_f16 else "bf16"
    return Model(a, weights, bf16 if precision == "bf16" else np.dtype(np.float32))


def _packed(pack: Callable[..., Any], matrix: np.ndarray, bits: int) -> dict[str, np.ndarray]:
    """A few rows at a time, since 4 bits take a workspace of twice their source."""
    parts = [pack(rows, bits) for rows in np.array_split(matrix, math.ceil(len(matrix) / 128))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Sampler(NamedTuple):
    temperature: float
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int = 0


@dataclass
class Rate:
    """Tokens, and the time that compiled code took over them."""

    tokens: int = 0
    seconds: float = 0

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {self.tokens / (self.seconds or 1):,.1f} tokens/s"


class Decoder:
    """A model with a cache, which keeps what a text shares with the one before it."""

    def __init__(self, model: Model, context: int, sampler: Sampler, placement: str = "host"):
        self.context, self._sampler, self._placement = context, sampler, placement
        self._library, self._settings = kina.jit(SOURCE, placement=placement), model.settings
        cache, logits = model.cache(context), np.zeros(model.architecture.vocab, np.float32)
        self._weights, self._results = place((model.weights, (cache, logits)), placement)
        self._key, self._picked = place(key_of(sampler.seed), placement), 0
        self._cached: list[int] = []
        self.reading, self.writing = Rate(), Rate()

    def build(self) -> None:
        """Compiles what `generate` needs, so that its first text is as prompt as the others."""
        self.read([0])
        self._pick()
        self._cached, self._picked, self.reading = [], 0, Rate()

    def read(self, tokens: Sequence[int]) -> Any:
        """The logits after `tokens`, in an array that the next call writes over."""
        pairs = zip(self._cached, tokens[:-1], strict=False)
        shared = min(len(self._cached), len(tokens) - 1)
        del self._cached[next((n for n, (a, b) in enumerate(pairs) if a != b), shared) :]
        self.reading.tokens = len(tokens) - len(self._cached)
        while rest := tokens[len(self._cached) :]:
            self._append(rest[: next(n for n in _LENGTHS[self._placement] if n <= len(rest))])
        return self._results[1]

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The tokens that follow `prompt`, until the context is full."""
        started = time.perf_counter()
        self.read(prompt)
        self.reading.seconds = time.perf_counter() - started
        while len(self._cached) < self.context:
            started = time.perf_counter()
            self._append([token := self._pick()])
            self.writing.tokens += 1
            self.writing.seconds += time.perf_counter() - started
            yield token

    def _append(self, tokens: Sequence[int]) -> None:
        ids, start = place(np.array(tokens, np.int32), self._placement), len(self._cached)
        out = self._results
        self._library.read(self._weights, self._settings, out[0], ids, start, out=out)
        self._cached += tokens

    def _pick(self) -> int:
        logits, s = self._results[1], self._sampler
        self._picked += 1
        if s.repetition_penalty != 1:
            seen = place(np.bincount(self._cached, minlength=logits.shape[0]) > 0, self._placement)
            logits = self._library.penalise(logits, seen, s.repetition_penalty)
        cuts = s.top_k, s.top_p, s.min_p
        token = self._library.pick(logits, self._key, self._picked, s.temperature, *cuts)
        if (token := int(kina.to_host(token))) < 0:
            raise Refusal("the model's logits are not finite: its weights or adapter are damaged")
        return token
