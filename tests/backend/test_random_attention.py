"""Random sizes, layouts, masks and spellings of attention, against F64 on the evaluator.

`KINA_ATTENTION_SEEDS=0:200` runs more of them.
"""

import os
import random

import numpy as np
from backend.test_attention_kernels import PRELUDE, Case
from ml_dtypes import bfloat16
from ops.oracles import compiled, interpreted

SIZES = 1, 2, 3, 7, 16, 17, 33, 48, 65, 130, 270, 530
WIDTHS = 1, 4, 15, 16, 24, 32, 64, 80
LAYOUTS = (
    "{}",
    "{}",
    "({0}.transpose() * 0.5).transpose()",
    "({0}.transpose([1, 0, 2]) * 0.5).transpose([1, 0, 2])",
)
CONDITIONS = (
    "key <= query + (n - t)",
    "key <= query + each(at, s)",
    "query - key < 40",
    "(key < 3 || key > query - 9)",
    "key < each(lengths, s)",
    "key % 3 != query % 3",
    "each(mask, s)",
)
STEPS = (
    "s * each(scale, s)",
    "s + each(bias, s)",
    "4 * tanh(s / 4)",
    "s - (key - query).cast(dtype(s)) / 512",
)
MASKS = "where({}, s, -inf)", "where(!({}), -inf, s)", "s + where({}, zeros_like(s), -inf)"
SOFTMAXES = (
    "nn.softmax(s).cast(dtype(v)).matmul(v)",
    "(e / rows(sum, e, s)).cast(dtype(v)).matmul(v)",
    "let y = e.matmul(v.cast(dtype(e))) in (y * (1 / rows(sum, e, y))).cast(dtype(v))",
)


def random_case(seed):
    pick = (rng := random.Random(seed)).choice
    groups, share, t, n, d = (
        pick([1, 2, 3]),
        pick([1, 1, 2, 5]),
        pick(SIZES),
        pick(SIZES),
        pick(WIDTHS),
    )
    heads, values = groups * share, np.random.default_rng(seed)

    def some_axes():
        return tuple(pick([1, size]) for size in (heads, t, n))

    others = {
        "at": np.array(rng.randrange(-3, n + 3), np.int32),
        "lengths": values.integers(0, n + 1, (heads, 1, 1), np.int32),
        "mask": values.random(some_axes()) < 0.7,
        "bias": some_axes(),
        "scale": (pick([1, heads]), 1, 1),
    }
    # Every row sees one key, since the gradient of a row of NaN is not specified.
    seen = (
        " && ".join(rng.sample(CONDITIONS, rng.randrange(1, 3))) + f" || key == {rng.randrange(n)}"
    )
    steps = [*rng.sample(STEPS, rng.randrange(3)), pick(MASKS).format(seen)]
    body = f"""let (t, n, wide) = ({t}, {n}, if dtype(q) == F64 then F64 else F32) in
        let rows = fn(f, x, like) {{ f(x, -1, keepdims = true).broadcast(shape(like)) }} in
        let shared = fn(x) {{
          x[:, none].broadcast([{groups}, {share}, n, shape(x)[2]]).reshape([{heads}, n, -1])
        }} in
        let (q, k, v) = ({", ".join(pick(LAYOUTS).format(name) for name in "qkv")}) in
        let (k, v) = (shared(k), shared(v)) in
        let (bias, scale) = (bias.cast(wide), scale.cast(wide)) in
        let s = q.cast(wide).matmul(k.cast(wide).transpose()) / sqrt({d}) in
        let (query, key) = (along(s, 1), along(s, 2)) in
        {"".join(f"let s = {step} in " for step in steps)}
        let e = exp(s - rows(max, s, s)) in {pick(SOFTMAXES)}"""
    dtype = pick([np.float32, np.float32, bfloat16, np.float16])
    return Case(
        body, (heads, t, d), (groups, n, d), others, pick([0, *WIDTHS]), dtype, rng.random() < 0.6
    )


def test_random_attention():
    first, stop = map(int, os.environ.get("KINA_ATTENTION_SEEDS", "0:8").split(":"))
    cases = {f"p{seed}": random_case(seed) for seed in range(first, stop)}
    run = compiled(PRELUDE + "".join(case.source(name) for name, case in cases.items()))
    for name, case in cases.items():
        reference = interpreted(PRELUDE + case.source(name, np.float64))
        wanted = reference(name, *case.arguments(np.float64).values())
        for got, want in zip(run(name, *case.arguments().values()), wanted, strict=True):
            tolerance = {bfloat16: 5e-2, np.float16: 1e-2}.get(case.dtype, 1e-4)
            atol = tolerance * max(np.abs(want).max(), 1)
            np.testing.assert_allclose(got.astype(np.float64), want, 0, atol, err_msg=name)
