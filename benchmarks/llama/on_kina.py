"""The model of `llama.kina`, on random weights."""

from pathlib import Path

import ml_dtypes
import numpy as np
import workload as W

import kina


def prepare(bits, folder):
    """A function that times one round."""
    model = kina.jit(Path(__file__).with_name("llama.kina"), defines={"bits": bits})
    gains = np.ones((W.LAYERS, W.WIDTH), np.float32)
    blocks = {name: model.store(W.normal(W.LAYERS, *shape)) for name, shape in W.MATRICES.items()}
    weights = {
        "tokens": model.store(W.normal(W.VOCAB, W.WIDTH)),
        "norm": gains[0],
        "blocks": blocks | {"norm1": gains, "norm2": gains},
    }
    shape = W.LAYERS, W.GROUPS, W.CONTEXT, W.HEAD
    cache = {name: W.normal(*shape).astype(ml_dtypes.bfloat16) for name in "kv"}
    out = cache, np.zeros(W.VOCAB, np.float32)
    caches = {name: np.stack([x] * len(W.LENGTHS)) for name, x in cache.items()}
    outs = caches, np.zeros((len(W.LENGTHS), W.VOCAB), np.float32)

    def run(tokens, start):
        model.run(weights, cache, tokens, start, out=out)

    def run_each(tokens, starts):
        model.run_each(weights, caches, tokens[:, None], starts, out=outs)

    return lambda: W.speeds(run) | W.batch_speed(run_each)
