"""Results that fit their dtype, although a number or a step on the way would not."""

import numpy as np
import pytest
from kit import f32, i32, inf, same
from ml_dtypes import bfloat16

from hard.engines import Cases, everywhere

HALF = np.float16([0, 0.25, 3e-4, -0.5])
ALTERNATING = np.tile(f32([2, 0.5]), 401)


def rounded(x):
    return np.asarray(x).astype(np.float16)


# The body, its argument, and the leaves of the result.
RIGHT = {
    "unsigned bytes": (
        "(sum(x), cumsum(x, 0)[-1], prod(x[:4]), sum(x[0], []), prod(x[:0]), max(x))",
        np.full(300, 200, np.uint8),
        (i32(60000), i32(60000), i32(200**4), i32(200), i32(1), np.uint8(200)),
    ),
    "signed bytes": (
        "(sum(x, 1, keepdims = true), map(fn(row) { prod(row[:3]) }, x))",
        np.full((2, 70), -128, np.int8),
        (i32([[-128 * 70]] * 2), i32([-(128**3)] * 2)),
    ),
    "large numbers": (
        "(x * 100000, x / 70000, 70000 * x, 100000 / (x + 4), x * inf > 70000)",
        HALF,
        (
            rounded(f32(HALF) * 100000),
            rounded(f32(HALF) / 70000),
            rounded(70000 * f32(HALF)),
            rounded(100000 / f32(HALF + 4)),
            HALF > 0,
        ),
    ),
    "small numbers": (
        "(x * 60000 * 1e-8, 1e-8 / (x + 0.001), x < 1e-8, x == 1e-8, where(x > 0, x, -1e9))",
        HALF,
        (
            rounded(f32(HALF * 60000) * f32(1e-8)),
            rounded(f32(1e-8) / f32(HALF + 0.001)),
            HALF <= 0,
            np.zeros(4, bool),
            np.where(HALF > 0, HALF, -inf),
        ),
    ),
    "a number in range is rounded first": ("x * 0.1", HALF + 3, ((HALF + 3) * np.float16(0.1),)),
    "the gradient beside a large number": (
        "handle (fn(x) { x * 100000 })(x) with reverseMode(0.25)",
        HALF,
        (rounded(f32(HALF) * 100000), rounded([25000] * 4)),
    ),
    "a number below BF16's range": (
        "x * 1e-40",
        np.array([2.0**100], bfloat16),
        ((f32([2.0**100]) * f32(1e-40)).astype(bfloat16),),
    ),
    "alternating factors": (
        "(prod(x), prod(x[:-1]), prod(x[:800].reshape([2, 400]).transpose(), 0), ad.grad(prod)(x))",
        ALTERNATING,
        (f32(1), f32(2), f32([1, 1]), 1 / ALTERNATING),
    ),
}
CASES = Cases("import ad in", {name: (body, {"x": x}) for name, (body, x, _) in RIGHT.items()})


@everywhere
@pytest.mark.parametrize("name", RIGHT)
def test_value(engine, name):
    same(CASES.run(engine, name), RIGHT[name][2])


def norms(x, eps, centre):
    """A norm, the gradient of its first column, and the size of a typical element of that."""
    x = x.astype(np.longdouble)
    x = x - x[:, :1] - (x - x[:, :1]).mean(1, keepdims=True) if centre else x
    factor = 1 / np.sqrt((x * x).mean(1, keepdims=True) + eps)
    y, first = x * factor, np.eye(1, x.shape[1])
    return y, (first - centre / x.shape[1] - y * y[:, :1] / x.shape[1]) * factor, factor


def rows_of(dtype, exponents):
    """For each power of two: a row around 0, one far from 0, and a constant one."""
    row = np.random.default_rng(0).uniform(-1, 1, 24)
    kinds = [1.99 * row, 1.5 + row / 4096, np.full(24, 1.7)]
    return np.array([np.ldexp(kind, n) for n in exponents for kind in kinds]).astype(dtype)


NORMS = {
    "F32": (rows_of(np.float32, [0, 31, 33, 63, 64, 79, 81, 100, 120, 127]), 1e-5),
    "F64": (rows_of(np.float64, [0, 255, 257, 512, 639, 641, 1000, 1023]), 1e-5),
    "no eps": (rows_of(np.float32, [-31, -33, -70, -81, -100, 0, 90])[::3], 0),
    "F64, no eps": (rows_of(np.float64, [-255, -257, -639, -641, -1000])[::3], 0),
}
NORM = """let one = ones_like(x[0]) in
let first = (iota(I32, shape(x), 1) == 0).cast(dtype(x)) in
(handle (fn(x) { nn.rms_norm(x, one, EPS) })(x) with reverseMode(first),
 handle (fn(x) { nn.layer_norm(x, one, one * 0, EPS) })(x) with reverseMode(first))"""
NORM_CASES = Cases(
    "import nn in",
    {name: (NORM.replace("EPS", str(eps)), {"x": x}) for name, (x, eps) in NORMS.items()},
)


@everywhere
@pytest.mark.parametrize("name", NORMS)
def test_norms_of_rows_of_any_size(engine, name):
    (x, eps), results = NORMS[name], NORM_CASES.run(engine, name)
    limits = np.finfo(x.dtype)
    for centre, got, gradient in (False, *results[:2]), (True, *results[2:]):
        y, want, size = norms(x, eps, centre)
        assert (abs(got - y) <= 8 * limits.eps).all()
        assert (abs(gradient - want) <= 8 * (limits.eps * size + limits.smallest_subnormal)).all()
