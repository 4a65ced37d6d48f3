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
