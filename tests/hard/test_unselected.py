"""What a `where` did not select adds nothing to a derivative, and nothing else is hidden."""

import numpy as np
import pytest
from kit import f32, inf, nan, same
from ops.oracles import compiled, interpreted
from sampling import long_param

from hard.engines import Cases, on_device

pytestmark = pytest.mark.parametrize("engine", [interpreted, compiled, long_param(on_device)])

X, ROOT = f32([-1, 0, 4]), [0, 0, 0.25]
BEFORE = """import ad in import nn in
let positive = fn(x, y) { where(x > 0, y, 0) } in
let twice = zeros(I32, [2]) in
let over_rows = fn(f, xs) { let (_, ys) = scan(fn(c, x) { (c, f(x)) }, 0, xs) in ys } in
let tangent = fn(f) { fn(x) { let (_, dy) = handle f(x) with forwardMode(1) in dy } } in
let jvp_root = custom_jvp(sqrt, fn(x, y, dx) { dx / (2 * y) }) in
let vjp_root = custom_vjp(sqrt, fn(x, y, ct) { ct / (2 * y) }) in
"""
# A function of `x`, and its gradient at `X`.
GRADIENTS = {
    "positive(x, sqrt(x))": ROOT,
    "where(x <= 0, 1, sqrt(x) * sqrt(x) / 4)": ROOT,
    "let y = sqrt(x) in where(isnan(y) || y == 0, 0, abs(y))": ROOT,
    "positive(x, sqrt(x.cast(F16)).cast(F32))": ROOT,
    "where(x > 0, log(x), where(x < 0, sqrt(-x), x))": [-0.5, 1, 0.25],
    "where(x > 0, where(x < 9, sqrt(x), 1), 2)": ROOT,
    "let y = log(x) in positive(x, y) + where(x > 1, y * 2, x)": [1, 1, 0.75],
    "let y = sqrt(x) in sum(positive(x, y)) + y[2]": [0, 0, 0.5],
    # Views
    "positive(x[::-1], sqrt(x)[::-1])": ROOT,
    "positive(x[1:], sqrt(x)[1:])": ROOT,
    "positive(x[none].transpose(), sqrt(x)[none].transpose())": ROOT,
    "positive(x.broadcast([2, 3]), sqrt(x).broadcast([2, 3]))": [0, 0, 0.5],
    "positive(x.windows(0, 2), sqrt(x).windows(0, 2))": ROOT,
    "positive(concat((x, x), 0), concat((sqrt(x), log(x)), 0))": [0, 0, 0.5],
    "positive(x.update_slice(0, 2, x[:1]), sqrt(x).update_slice(0, 2, log(x)[:1]))": [0, 0, 0],
    "let i = constant(I32, [2, 0, 2]) in positive(x[i], sqrt(x)[i])": [0, 0, 0.5],
    "let at = fn(y) { y.take_along_axis(constant(I32, [2, 0, 1, 1, 0]), 0) } in"
    " positive(at(x), at(sqrt(x)))": ROOT,
    "let at = fn(y) { y[none].take_along_axis(constant(I32, [[2, 0]]), 1) } in"
    " positive(at(x), at(sqrt(x.cast(F16))).cast(F32))": ROOT,
    "positive(x, sqrt(x).scatter_add(constant(I32, [0, 2]), log(x)[::2]))": [0, 0, 0.5],
    # Regions
    "map(fn(a) { positive(a, sqrt(a)) }, x)": ROOT,
    "map(fn(a) { positive(x * a.broadcast([3]), sqrt(x)) }, ones(F32, [2]))": [0, 0, 0.5],
    "positive(x, over_rows(sqrt, x))": ROOT,
    "over_rows(fn((a, y)) { positive(a, y) }, (x, sqrt(x)))": ROOT,
    "let y = sqrt(x) in over_rows(fn(i) { positive(x[i], y[i]) }, iota(I32, [3], 0))": ROOT,
    "fold(fn(c, _) { c + positive(x + c, sqrt(x)) }, zeros_like(x), twice)": [0, 0, 0.5],
    "positive(x, fold(fn(c, _) { sqrt(c) }, x * abs(x), twice))": ROOT,
    "fold(fn(c, _) { positive(c, c) }, sqrt(x), twice)": ROOT,
    "positive(x, fold(fn(c, _) { log(positive(c, c) * 16) }, x, twice)) * log(64)": ROOT,
    "let (_, ys) = scan(fn(c, _) { (sqrt(c), c) }, x, twice) in positive(x, ys[1])": ROOT,
    "let (_, t) = fold(fn((c, t), _) { (sqrt(c), positive(x, c)) }, (x, x), twice) in t": ROOT,
    "let (a, _) = fold(fn((a, b), _) { (b, sqrt(a)) }, (x, x), twice) in positive(x, a)": ROOT,
    "fold(fn(c, _) { fold(fn(c, _) { positive(c, c) }, c, twice) }, sqrt(x), twice)": ROOT,
    "fold(fn(c, _) { if x[2] > 0 then positive(c, c) else cumsum(c, 0) }, sqrt(x), twice)": ROOT,
    "let y = sqrt(x) in if x[2] > 0 then positive(x, y) else y": ROOT,
    "positive(x, if x[2] > 0 then sqrt(x) else log(x))": ROOT,
    "let y = sqrt(x) in if x[2] > 0 then positive(x, y) else x": ROOT,
    "positive(x, checkpoint(sqrt)(x))": ROOT,
    "checkpoint(positive)(x, sqrt(x))": ROOT,
    "positive(x, jvp_root(x) + vjp_root(x) + nn.silu(sqrt(x)) * 0)": [0, 0, 0.5],
    "let root = custom_vjp(fn(x, w) { sqrt(x) }, fn((_, w), y, ct) { (ct / (2 * y), w * 0) }) in"
    " positive(x, root(x, x[1:]))": ROOT,
    # Second derivatives
    "ad.grad(fn(x) { positive(x, fold(fn(c, _) { sqrt(c) }, x * 4, twice)) })(x)": [0, 0, -3 / 128],
    "ad.grad(fn(x) { positive(x, sqrt(x)) })(x)": [0, 0, -1 / 32],
    "tangent(fn(x) { positive(x, sqrt(x)) })(x)": [0, 0, -1 / 32],
    "ad.grad(fn(x) { positive(x, over_rows(sqrt, x)) })(x)": [0, 0, -1 / 32],
    "ad.grad(ad.grad(fn(x) { positive(x, log(x)) }))(x)": [0, 0, 1 / 32],
    # What is selected
    "where(x >= 0, sqrt(x), 0)": [0, inf, 0.25],
    "let y = sqrt(x) in if x[2] < 0 then positive(x, y) else y": [nan, inf, 0.25],
    "fold(fn(c, _) { positive(x, c) + c }, sqrt(x), twice)": [nan, inf, 1],
    "pow(where(x >= 0, sqrt(x), 0), 2)": [0, nan, 1],
    "let y = sqrt(x) in positive(x, y) + y": [nan, inf, 0.5],
    "let y = sqrt(x) in where(x > 0, y, -y)": [nan, -inf, 0.25],
}
KEYS = np.tile(X, 16)
ATTENTION = """let k = sin(iota(F32, [768], 0)).reshape([1, 48, 16]) in
ad.grad(fn(x) { nn.attention(k, k, k, mask = x > 0, bias = log(%s)) })(x)"""
CASES = Cases(
    BEFORE,
    {
        **{body: (f"ad.grad(fn(x) {{ {body} }})(x)", {"x": X}) for body in GRADIENTS},
        "forward": ("tangent(ad.grad(fn(x) { positive(x, sqrt(x)) }))(x)", {"x": X}),
        "bias": (ATTENTION % "x", {"x": KEYS}),
        "guarded bias": (ATTENTION % "where(x > 0, x, 1)", {"x": KEYS}),
    },
)


@pytest.mark.parametrize("body", GRADIENTS)
def test_gradient(engine, body):
    same(CASES.run(engine, body), (f32(GRADIENTS[body]),), 1e-6)


def test_forward_over_reverse(engine):
    same(CASES.run(engine, "forward"), (f32([0, 0, -1 / 32]),))


def test_a_masked_bias_of_attention(engine):
    (got,), (want,) = CASES.run(engine, "bias"), CASES.run(engine, "guarded bias")
    assert np.isfinite(want).all() and want.any()
    same(got, want)
