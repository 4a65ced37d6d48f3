"""A model's sizes, weights and tokenizer, and the text that it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import kina
from common.arrays import place, zeros
from common.command import Refusal, key_of
from common.tokens import Tokenizer

SOURCE = Path(__file__).with_name("model.kina")


def build(exports: list[str], placement: str = "host", **defines: int) -> kina.Library:
    return kina.compile(SOURCE, defines=defines, exports=exports, placement=placement)


@dataclass
class Model:
    sizes: dict[str, int]  # vocab, context, width, heads, layers and perhaps tables
    params: dict[str, Any]
    tokenizer: Tokenizer

    def generate(
        self,
        prompt: Sequence[int] | np.ndarray,
        temperature: float,
        top_k: int = 0,
        seed: int = 0,
        placement: str = "host",
    ) -> Iterator[int]:
        """The tokens that follow `prompt`, without end. Building is done before this returns."""
        size, most = ("?", self.sizes["context"]) if placement == "host" else (1, 1)
        read = build([f"text=read<{size}>"], placement, **self.sizes).text
        pick = build(["pick"], vocab=self.sizes["vocab"], top=top_k).pick
        params, (cache, logits) = place(self.params, placement), zeros(read.result)
        context, key = self.sizes["context"], key_of(seed)

        def tokens() -> Iterator[int]:
            seen, cached = [int(token) for token in prompt[-context:]] or [self.tokenizer.start], 0
            for n in count():
                if len(seen) > context:
                    # Keys depend on their positions, so the newer half is read again from 0.
                    seen, cached = seen[-((context + 1) // 2) :], 0
                for at in range(cached, len(seen), most):
                    ids = place(np.array(seen[at : at + most], np.int32), placement)
                    read(params, cache, ids, at, out=(cache, logits))
                cached = len(seen)
                if not np.isfinite(latest := kina.to_host(logits)).all():
                    raise Refusal("the model's logits are not finite: its training diverged")
                seen.append(int(pick(latest, key, n, temperature)))
                yield seen[-1]

        return tokens()
