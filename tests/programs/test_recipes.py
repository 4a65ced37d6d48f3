"""Each recipe of the manual does what its text says."""

import re

import numpy as np
import pytest
from kit import ROOT, f64, i32, normal, same

import kina

PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M))


def block(title, language="kina"):
    return re.search(rf"^```{language}\n(.*?)^```", SECTIONS[title], re.S | re.M)[1]


def single(*shape):
    return normal(*shape, dtype=np.float32)


def attention(q, k, v):
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1], dtype=q.dtype))
    return weights / weights.sum(-1, keepdims=True) @ v


def any_length(module):
    for x in single(1, 1, 8), single(3, 37, 8):
        same(module.encode(x), attention(x, x, x).mean(1), 1e-4, 1e-6)


def masks(module):
    x = single(2, 6, 8)
    x[0, 4:] = x[1] = np.nan
    want = attention(*[x[0, :4]] * 3).mean(0)
    same(module.encode(x, i32([4, 0])), np.stack([want, 0 * want]), 1e-4, 1e-6)


def cache(module):
    q, k, v = single(3, 2, 5, 8)
    state = {name: np.zeros((2, 64, 8), np.float32) for name in ("keys", "values")}
    y = np.empty((2, 1, 8), np.float32)
    state, read = module.decode(state, i32(0), *(x[:, :3].copy() for x in (q, k, v)))
    same(read[:, 1:2], attention(q[:, 1:2], k[:, :2], v[:, :2]), 1e-4, 1e-6)
    for n in 3, 4:
        module.decode(state, i32(n), *(x[:, n : n + 1].copy() for x in (q, k, v)), out=(state, y))
    same(y, attention(q[:, 4:], k, v), 1e-4, 1e-6)


def conversations(module):
    w, caches, positions, xs = single(8, 8), single(3, 64, 8), i32([0, 63, 5]), single(3, 1, 8)
    want = caches.copy()
    want[range(3), positions] = xs[:, 0] @ w
    _, y = module.step_each(w, caches, positions, xs, out=(caches, np.empty_like(xs)))
    same(caches, want, 1e-4, 1e-6)
    seen = [cache[: position + 1] for cache, position in zip(want, positions, strict=True)]
    same(y, np.stack([attention(rows[-1:], rows, rows) for rows in seen]), 1e-4, 1e-6)


def mixed_precision(module):
    params, x = {"first": single(8, 16) / 4, "second": single(16, 1) / 4}, single(32, 8)
    for _ in range(200):
        params, loss = module.train_step(params, x, x[:, :1].copy())
    assert loss < 0.05


def gradient_for_each(module):
    w, xs, ys = single(8, 1), single(32, 8), single(32, 1)
    each = 2 * (xs @ w - ys) * xs
    want = (each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1)).mean(0)
    same(module.clipped(w, xs, ys), want[:, None], 1e-4, 1e-6)


def implicit(module):
    same(module.sensitivity(f64([2, 10, 30])), (f64([1, 2, 3]), 1 / f64([4, 13, 28])), 1e-10)


def long_loop(module):
    """The steps follow `dx/dt = -k sin(x)` up to t = 1, whose solution is known."""
    x, k = np.linspace(0.1, 3, 1000), np.ones(1000)
    end = 2 * np.arctan(np.tan(x / 2) * np.exp(-k))
    same(module.sensitivity(x, k), (end, -np.sin(end)), 1e-3)


WEIGHTS = "Loading someone else's weights"
CHECKS = {
    "Sequences of any length": any_length,
    "Different lengths in one batch": masks,
    "A KV cache": cache,
    "Several conversations at once": conversations,
    "Mixed precision": mixed_precision,
    "A gradient for each example": gradient_for_each,
    "An implicit derivative": implicit,
    "A long loop in bounded memory": long_loop,
}


@pytest.mark.parametrize("title", [title for title in SECTIONS if title != WEIGHTS])
def test_recipe(title):
    CHECKS[title](kina.compile_source(block(title)))


def test_loading_weights(tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    monkeypatch.chdir(tmp_path)
    saved = {"embed.weight": single(5, 4)}
    want = saved["embed.weight"][[3, 1, 2]]
    for layer in range(2):
        weight = saved[f"layers.{layer}.proj.weight"] = single(4, 4)
        bias = saved[f"layers.{layer}.proj.bias"] = single(4)
        want = want + np.tanh(want @ weight.T + bias)
    save_file(saved, "model.safetensors")
    (tmp_path / "model.kina").write_text(block(WEIGHTS))
    names = {"kina": kina, "np": np}
    exec(block(WEIGHTS, "python"), names)
    same(names["hidden"], want, 1e-4, 1e-6)
