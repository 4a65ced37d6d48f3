"""Derivatives and library functions where a step could overflow, cancel or meet a singularity."""

import numpy as np
import pytest
from kit import inf, nan
from ops.oracles import DTYPES, compiled, interpreted

PRELUDE = """import nn in import optim in import random in
let d = fn(f) { fn(x) { let (_, g) = handle f(x) with reverseMode in g } } in
let along = fn(f, t) { fn(x) { let (_, dy) = handle f(x) with forwardMode(t) in dy } } in
let adamw = fn(g) { let (w, _) = optim.adamw(g * 0, g, optim.adamw_init(g), 1) in w } in
let key = constant(U32, [1, 2]) in
"""

# An expression, the dtype and value of `x`, and the result.
CASES = [
    # Half types are worked out in F32.
    ("d(fn(x) { 0.0009765625 / x * 1024 })(x)", "F16", [2**-7], [-16384]),
    ("d(fn(x) { rsqrt(x) / 1024 })(x)", "F16", [2**-14], [-1024]),
    ("d(fn(x) { exp(x) * 1024 })(x)", "F16", [-20], [1024 * np.exp(-20)]),
    ("along(fn(x) { x * (258 - x) }, 255)(x)", "BF16", [128], [510]),
    ("along(fn(x) { x / x }, 1024)(x)", "F16", [2**-10], [0]),
    ("d(nn.silu)(x)", "BF16", [-1.28125], [-6.06e-4]),
    ("nn.silu(x)", "F16", [-18], [-2.7e-7]),
    # No factor is larger than the result needs.
    ("d(fn(y) { y / x[0].broadcast([2]) * 1e-10 })(x)", "F32", [2**-130, 0], [2**130 / 1e10] * 2),
    ("d(fn(x) { 0 / x })(x)", "F32", [1e-39], [0]),
    ("d(fn(x) { rsqrt(x) * 1e-20 })(x)", "F32", [1e-30], [-0.5e25]),
    ("d(fn(x) { pow(x, -2) * 1e-20 })(x)", "F32", [1e-15], [-2e25]),
    ("d(d(tanh))(x)", "F32", [1e-8], [-2e-8]),
    ("d(d(sigmoid))(x)", "F32", [1e-8, 30], [-1.25e-9, -np.exp(-30)]),
    # Singular points and infinities.
    ("d(fn(x) { atan2(x, x * 2) + atan2(x, 1) })(x)", "F32", [0, inf], [1, 0]),
    ("d(fn(x) { pow(x, 0.25) })(x)", "F32", [0, inf], [inf, 0]),
    ("d(fn(x) { pow(full(F32, [1], inf), x) })(x)", "F32", [-1], [0]),
    ("d(d(erf))(x)", "F32", [inf, -3e38], [0, 0]),
    ("nn.gelu(x) + nn.silu(x) + nn.gelu(x, true)", "F32", [-inf, inf, nan], [0, inf, nan]),
    ("d(fn(x) { nn.gelu(x) + nn.silu(x) })(x)", "F32", [-inf, -1e30, 1e30, inf], [0, 0, 2, 2]),
    ("d(adamw)(x)", "F32", [0], [-1e8]),
    ("d(fn(g) { optim.clip_by_global_norm(g, 1) })(x)", "F32", [0, 0], [1, 1]),
    ("optim.clip_by_global_norm(x, 1)", "F32", [3e30, 4e30], [0.6, 0.8]),
    ("d(fn(rate) { nn.dropout(key, ones(F32, [4]), rate) })(x)", "F32", 1, 0),
    ("random.categorical(key, x).cast(F32)", "F32", [[-inf, 0, nan], [-inf, inf, 0]], [2, 1]),
]


@pytest.fixture(scope="module", params=[interpreted, compiled])
def run(request):
    exports = (
        f"let case{number} = fn(x: tensor<{T}, {list(np.shape(x))}>) {{ {body} }} in\n"
        for number, (body, T, x, _) in enumerate(CASES)
    )
    return request.param(PRELUDE + "".join(exports))


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0] for case in CASES])
def test_edge(run, number):
    _, T, x, want = CASES[number]
    (got,) = run(f"case{number}", np.array(x, DTYPES[T]))
    want = np.array(want, DTYPES[T]).astype(float)
    np.testing.assert_allclose(got.astype(float), want, 1e-6)
