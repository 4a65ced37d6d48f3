"""Sizes and starting values that every engine shares."""

import numpy as np

GPT2 = {"vocab": 50257, "width": 768, "heads": 12, "layers": 12}
SIZES = {
    "nano": {"vocab": 65, "context": 64, "width": 128, "heads": 4, "layers": 4, "batch": 12},
    "gpt2": dict(GPT2, context=64, batch=4),
    "long": {"vocab": 65, "context": 1024, "width": 256, "heads": 4, "layers": 4, "batch": 2},
    "decode": dict(GPT2, context=256, batch=1),
}
LLAMA = {
    "vocab": 301,
    "context": 50,
    "width": 168,
    "heads": 7,
    "hidden": 444,
    "layers": 3,
    "batch": 9,
}
LSTM = {"vocab": 83, "context": 70, "width": 200, "batch": 20}
NAMES = ["tiny", "mlp", *SIZES, "llama", "lstm"]
LR = 1e-4


def tree_map(f, tree):
    return {k: tree_map(f, v) for k, v in tree.items()} if isinstance(tree, dict) else f(tree)


def first_leaf(tree):
    return first_leaf(next(iter(tree.values()))) if isinstance(tree, dict) else tree


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32) * np.float32(0.02)


def tiny():
    return np.arange(32, dtype=np.float32).reshape(4, 8), np.full((1, 1), 0.5, np.float32)


def mlp():
    rng = np.random.default_rng(0)
    weights = [normal(rng, 784, 512), normal(rng, 512, 512), normal(rng, 512, 10)]
    return weights, normal(rng, 128, 784) * 50, rng.integers(0, 10, 128, dtype=np.int32)


def gpt(vocab, context, width, heads, layers, batch):
    rng = np.random.default_rng(0)

    def norm(*lead):
        return {
            "gain": np.ones((*lead, width), np.float32),
            "bias": np.zeros((*lead, width), np.float32),
        }

    def linear(i, o):
        return {
            "w": normal(rng, layers, i * width, o * width),
            "b": np.zeros((layers, o * width), np.float32),
        }

    blocks = {
        "norm1": norm(layers),
        "qkv": linear(1, 3),
        "out": linear(1, 1),
        "norm2": norm(layers),
        "up": linear(1, 4),
        "down": linear(4, 1),
    }
    params = {
        "tokens": normal(rng, vocab, width),
        "positions": normal(rng, context, width),
        "blocks": blocks,
        "norm": norm(),
    }
    tokens, targets = rng.integers(0, vocab, (2, batch, context), dtype=np.int32)
    return params, tokens, targets


def llama(vocab, context, width, heads, hidden, layers, batch):
    rng = np.random.default_rng(0)
    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    blocks = {name: normal(rng, layers, *shape) for name, shape in shapes.items()}
    blocks |= {name: np.ones((layers, width), np.float32) for name in ("norm1", "norm2")}
    params = {
        "tokens": normal(rng, vocab, width),
        "blocks": blocks,
        "norm": np.ones(width, np.float32),
    }
    return params, *rng.integers(0, vocab, (2, batch, context), dtype=np.int32)


def rotary_angles(context, width, heads, **_):
    half = width // heads // 2
    return np.outer(np.arange(context), 10000 ** (-np.arange(half) / half)).astype(np.float32)


def lstm(vocab, context, width, batch):
    rng = np.random.default_rng(0)
    shapes = {
        "tokens": (vocab, width),
        "input": (width, 4 * width),
        "recurrent": (width, 4 * width),
        "bias": (4 * width,),
        "out": (width, vocab),
    }
    params = {name: normal(rng, *shape) * 4 for name, shape in shapes.items()}
    return params, *rng.integers(0, vocab, (2, context, batch), dtype=np.int32)


def unstack(params):
    """One record per layer, which is how the peers run fastest."""
    layers = len(first_leaf(params["blocks"]))
    blocks = {i: tree_map(lambda a, i=i: a[i].copy(), params["blocks"]) for i in range(layers)}
    return dict(params, blocks=blocks)
