"""Compares StoryLM's GPT-2 with the transformers library's: logits, greedy text and fine-tuning.

Needs torch and transformers, and Kina's extras `examples` and `gpt2`.
"""

import argparse
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from common import command, corpus
from common.arrays import zeros
from common.text import Text, python_help
from storylm.checkpoint import Run, open_model
from storylm.model import Model, build
from storylm.team import Team
from storylm.trainer import Trainer

PROMPT = "Once upon a time, in a village by the sea, there lived"
GREEDY_TOKENS = 32
SETTINGS = {"batch": 2, "context": 64, "steps": 10, "warmup": 2, "rate": 1e-4, "seed": 0}
SETTINGS["precision"] = "f32"


def report(subject: str, got: np.ndarray, want: np.ndarray, limit: float) -> bool:
    difference = np.abs(got - want).max()
    print(f"{subject}: largest difference {difference:.2e}, limit {limit:.0e}")
    return bool(difference <= limit)


@torch.no_grad()
def check_logits(model: Model, peer: torch.nn.Module, tokens: np.ndarray) -> bool:
    want = peer(torch.tensor(tokens[None]).long()).logits[0].numpy()
    forward = build(["logits"], **model.sizes, window=len(tokens), batch=1).logits
    full = forward(model.params, tokens[None])[0]
    decode = build(["decode"], **model.sizes).decode
    cache, logits = results = zeros(decode.result)
    cached = []
    for at, token in enumerate(tokens):
        decode(model.params, cache, token, at, out=results)
        cached.append(logits.copy())
    return report("logits", full, want, 2e-3) & report(
        "cached logits", np.array(cached), want, 2e-3
    )


@torch.no_grad()
def check_greedy(model: Model, peer: torch.nn.Module) -> bool:
    prompt = model.tokenizer.encode(PROMPT)
    got = list(islice(model.generate(prompt, temperature=0), GREEDY_TOKENS))
    want = prompt.tolist()
    for _ in range(GREEDY_TOKENS):
        want.append(int(peer(torch.tensor([want])).logits[0, -1].argmax()))
    same = sum(a == b for a, b in zip(got, want[len(prompt) :], strict=True))
    text = "".join(model.tokenizer.stream(got))
    print(f"greedy tokens: {same} of {GREEDY_TOKENS} are the same: {text!r}")
    return same == GREEDY_TOKENS


def check_fine_tuning(model: Model, peer: torch.nn.Module, tokens: corpus.Tokens) -> bool:
    trainer = Trainer(Run(model, SETTINGS, None, np.zeros(0, np.float32)), Team())
    groups = [
        {"params": [p for p in peer.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in peer.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    peak, warmup, steps = SETTINGS["rate"], SETTINGS["warmup"], SETTINGS["steps"]
    got, want = [], []
    for step in range(steps):
        examples = trainer.examples(tokens)
        got.append(trainer.step(examples))

        cosine = (1 + np.cos(np.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimiser.param_groups:
            group["lr"] = peak * ((step + 1) / warmup if step < warmup else 0.1 + 0.9 * cosine)
        rows = torch.tensor(examples[0]).long()
        logits = peer(rows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimiser.step()
        want.append(loss.item())
        print(f"step {step + 1}: Kina {got[-1]:.6f}, PyTorch {want[-1]:.6f}", flush=True)
    return report("fine-tuning losses", np.array(got), np.array(want), 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="openai-community/gpt2")
    source = parser.parse_args().source
    model = open_model(source)
    # Evaluation mode turns dropout off, which StoryLM does not have.
    peer = transformers.GPT2LMHeadModel.from_pretrained(
        source, dtype=torch.float32, use_kernels=False
    ).eval()
    tokens, _ = corpus.split(Text(python_help()[:50_000]), model.tokenizer, (1, 1))
    passed = [
        check_logits(model, peer, tokens.rows(0, SETTINGS["context"])),
        check_greedy(model, peer),
        check_fine_tuning(model, peer, tokens),
    ]
    if not all(passed):
        raise command.Refusal("StoryLM and transformers differ")


if __name__ == "__main__":
    sys.exit(command.run(main))
