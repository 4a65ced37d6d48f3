"""Trains a LoRA adapter for a Llama, Mistral or Qwen2 model on a JSON file of conversations."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import kina
from common import command, runs, tokens
from common.arrays import all_finite, place
from common.command import Refusal, count, note
from common.text import Text, add_encoding_flag
from llama import adapters, conversations, model
from llama.architecture import MODULES
from llama.conversations import IGNORED, Example
from llama.flags import add_model_flags, open_model

SOURCE = Path(__file__).with_name("lora.kina")

# A gradient keeps the layers' activations while they fit in this, and else computes them again.
_KEPT_BYTES = 1 << 30
# An adapter has diverged if its loss on this many examples is this far above where it started.
_PROBED_EXAMPLES, _DIVERGED_NATS = 8, 1


class Trainer:
    """Updates `adapter` in place. The examples of a batch run one at a time."""

    def __init__(self, base: model.Model, adapter: adapters.Adapters, placement: str = "host"):
        self.library, self._placement = kina.jit(SOURCE, placement=placement), placement
        self._sizes, self.adapter = base.architecture, adapter
        self._settings = base.settings | {"lora_scale": adapter.scale}
        self._weights, adapter.tree = place((base.weights, adapter.tree), placement)
        self._state, self._total = self.library.start(adapter.tree)

    def arguments(self, example: Example, count: int) -> tuple[Any, ...]:
        """Those of `add_gradient`, for a batch that has `count` targets."""
        ids, targets = example
        if self._placement == "device":  # A GPU needs a build for each length, so few are used.
            extra = 0, -len(ids) % min(max(1 << (len(ids) - 1).bit_length(), 64), 512)
            ids, targets = np.pad(ids, extra), np.pad(targets, extra, constant_values=IGNORED)
        widths = sum(outputs for outputs, _ in self._sizes.matrices.values())
        floats = 2 * self._sizes.layers * widths
        is_large = 4 * len(ids) * (floats + self._sizes.vocab) > _KEPT_BYTES
        settings = self._settings | {"recompute": is_large}
        ids, targets = place((ids, targets), self._placement)
        return self._weights, settings, self.adapter.tree, ids, targets, count, self._total

    def step(self, batch: Sequence[Example], rate: float) -> float:
        """Gives the mean loss over the batch's targets, before the update."""
        count, tree = sum(example.learned for example in batch), self.adapter.tree
        for example in batch:
            self.library.add_gradient(*self.arguments(example, count), out=self._total)
        loss, grads = self._total
        value = float(kina.to_host(loss))
        self.library.update(tree, self._state, grads, rate, out=(tree, self._state, self._total))
        return value

    def loss(self, *examples: Example) -> float:
        """The mean over the examples' targets."""
        scores = (self.library.score(*self.arguments(example, 1)[:5]) for example in examples)
        return sum(float(kina.to_host(s)) for s in scores) / sum(e.learned for e in examples)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, length = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="JSON Lines, or a JSON array")
    add_encoding_flag(parser)
    add("--out", type=Path, metavar="DIR", help="default: a new folder, runs/1, runs/2 and so on")
    add_model_flags(parser)
    add("--precision", type=str.lower, choices=command.PRECISIONS, help="of the activations")
    add("--rank", type=count, help="of each adapter (default: 8)")
    add("--alpha", type=command.positive, help="over the rank, their scale (default: 2 x rank)")
    add("--targets", nargs="+", choices=MODULES, help="the matrices to adapt (default: all)")
    length("--epochs", type=count, default=3, help="passes over the data (default: 3)")
    length("--steps", type=count, help="the steps in all, in place of --epochs")
    add("--batch", type=count, default=4, help="conversations in a step (default: 4)")
    add("--rate", type=command.amount, default=1e-3, help="the peak learning rate (default: 1e-3)")
    add("--context", type=count, default=2048, help="the most tokens in one (default: 2048)")
    add("--save-every", type=count, default=50, metavar="STEPS", help="default: 50")
    add("--seed", type=command.seed, default=0, help="default: 0")
    command.add_device_flag(parser)
    flags = parser.parse_args()
    if flags.adapter and (flags.rank or flags.alpha or flags.targets):
        parser.error("--adapter has its own --rank, --alpha and --targets")
    return flags


def batches(examples: Sequence[Example], size: int, seed: int) -> Iterator[list[Example]]:
    """Pass after pass over the examples, each in a new order."""
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(len(examples))
        for first in range(0, len(order), size):
            yield [examples[n] for n in order[first : first + size]]


def rate_at(step: int, steps: int, peak: float) -> float:
    """It rises over the first twentieth of the steps, and then falls in a line."""
    warmup = math.ceil(steps / 20)
    return peak * min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


def train(trainer: Trainer, examples: list[Example], flags: argparse.Namespace) -> list[float]:
    steps = flags.steps or flags.epochs * math.ceil(len(examples) / flags.batch)
    losses: list[float] = []
    advice = lower = f"lower the --rate from {flags.rate:g}"
    probe = examples[:: math.ceil(len(examples) / _PROBED_EXAMPLES)]
    limit = trainer.loss(*probe) + _DIVERGED_NATS
    with command.progress(0, steps) as advance:
        for step, batch in enumerate(islice(batches(examples, flags.batch, flags.seed), steps), 1):
            losses.append(trainer.step(batch, rate_at(step - 1, steps, flags.rate)))
            if not math.isfinite(losses[-1]):
                raise Refusal(f"the loss is {losses[-1]} at step {step}: {advice}")
            advance(losses[-1], sum(len(example.ids) for example in batch))
            if step % flags.save_every and step < steps:
                continue
            # A step's loss is that of the adapter before it, so the new one is tried here.
            is_finite = all_finite(kina.to_host(trainer.adapter.tree))
            if is_finite and trainer.loss(*probe) < limit:
                adapters.save(flags.out, trainer.adapter, flags.source, flags.adapter)
                advice = f"{lower}, with a new --out; {flags.out} keeps the adapter of step {step}"
            elif step == steps:
                raise Refusal(f"the adapter has diverged by step {step}: {advice}")
    return losses


def main() -> None:
    flags = parse_flags()
    with runs.claimed(flags.out) as flags.out:
        # A tokenizer there would be taken for the new adapter's own.
        for name in tokens.files_in(flags.out, ["adapter_*", *tokens.FILES]):
            raise Refusal(f"{flags.out} has an adapter or a model ({name}): choose another --out")
        text = Text(flags.data, flags.encoding)
        folder, sizes, template = open_model(flags.source, flags.adapter)
        examples = conversations.read(text, template, min(flags.context, sizes.context))
        if flags.adapter:
            adapter = adapters.load(flags.adapter, sizes)
        else:
            rank, targets = flags.rank or 8, flags.targets or list(MODULES)
            adapter = adapters.new(sizes, targets, rank, flags.alpha or 2 * rank, flags.seed)
        learned = sum(example.learned for example in examples)
        note(f"Training on {len(examples)} examples, which have {learned} tokens of replies.")
        note(f"Saving to {flags.out}. The first run with a model compiles it.")
        base = model.load(folder, sizes, flags.bits, flags.precision)
        trainer = Trainer(base, adapter, flags.placement)
        del base  # With --device, this frees the host's copy.
        losses = train(trainer, examples, flags)
    print(f"loss {losses[0]:.4f} at the first step and {losses[-1]:.4f} at the last")


if __name__ == "__main__":
    sys.exit(command.start(main))
