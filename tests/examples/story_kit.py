"""A tiny StoryLM. Its tests use one set of sizes, so that they share their builds."""

import sys

import numpy as np
from kit import ROOT, command

import kina
from storylm import train
from storylm.model import build
from storylm.team import Team

FOLDER = ROOT / "examples" / "storylm"
SIZES = {"vocab": 257, "context": 8, "width": 16, "heads": 2, "layers": 2}
STEPS = 1000
FLAGS = ["--context=8", "--width=16", "--heads=2", "--layers=2", "--batch=4"]
RECIPE = [*FLAGS, f"--steps={STEPS}", "--warmup=10", "--rate=0.01"]

_STORY = "the café is open.\nबिल्ली सो.\n猫が寝る 🐈\n" * 60
# As many characters as a byte-pair tokenizer without merges has tokens.
TEXT = "".join(chr(0x3400 + i) for i in range(SIZES["vocab"] - len(set(_STORY)))) + _STORY


def script(name, *words, **options):
    return command(sys.executable, FOLDER / name, *words, **options)


def train_main():
    train.main(Team())


def forward(model, tokens):
    """The logits after each of up to a context of tokens, with no cache."""
    row = np.zeros((1, SIZES["context"]), np.int32)
    row[0, : len(tokens)] = tokens
    logits = build(["logits"], **model.sizes, window=row.size, batch=1).logits
    return logits(model.params, row)[0, : len(tokens)]


def saved(folder):
    return kina.load_tree(folder / "checkpoint.safetensors")[0]


def last_loss(result):
    *words, loss = result.stdout.splitlines()[-1].split()
    assert words == ["validation", "loss"]
    return float(loss)


def leaves(tree, path=""):
    if not isinstance(tree, dict):
        return {path: tree}
    return {name: leaf for key in tree for name, leaf in leaves(tree[key], f"{path}.{key}").items()}


def log_softmax(z):
    z = z - z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))
