"""One build of each transformation, and of the library, against the evaluator at fixed sizes."""

import re
from functools import cache

import numpy as np
import pytest
from ops.oracles import interpreted

import kina

PRELUDE = """
import ad in import nn in import optim in import quant in import random in
let grad = fn(f, x) { ad.grad(fn(x) { sin(f(x)) })(x) } in
let key = fn() { constant(U32, [1, 2]) } in
let heads = fn(x) { x.reshape([..shape(x)[:2], 2, 4]).transpose([0, 2, 1, 3]) } in
"""
HEADER = "(x: tensor<F32, [b, t, 8]>, w: tensor<F32, [8, 8]>, i: tensor<I32, [b]>)"

# `i` is 0 or 1. At `t = 1`, `x[:, 1:]` is empty, and what its rows would do must not be done.
BODIES = {
    "slices": "grad(fn(x) { concat((x[:, 1:] * x[:, :-1], x[:, :1], x[:, 1::2]), 1) }, x)",
    "second_order": "grad(fn(x) { grad(fn(x) { x * max(x, 1, true).broadcast(shape(x)) }, x) }, x)",
    "no_step": "grad(fn(x) { fold(fn(c, r) { c * r + x[0][i[0]] }, w[1], x[0, 1:]) }, x)",
    "no_row": "map(fn(r) { if r[0] > 0 then r * x[0][i[0]] else cumsum(r, 0) }, x[0, 1:])",
    "empty_update": "map(fn((m, j)) { m.pad(0, 0, 1).update_slice(0, j, m[1:] * 2) }, (x, i))",
    "undo": """grad(fn(x) {
      let row = fn(m, j) { tanh(m[j] * mean(m * m, 0))[none] } in
      let step = fn(m, j) { m.update_slice(0, j, row(m, j)) } in
      fold(step, x[0], iota(I32, [t], 0)) }, x)""",
    "no_index": "grad(fn(x) { x[1:][i[1:]] + x[:-1].scatter_add(i[1:], x[1:]) }, x)",
    "no_edge": """grad(fn(x) { x[:, 1:].pad(1, t - 1, 2 * t - 2, mode = "edge") }, x)""",
    "embedding": """grad(fn(w) {
      let table = w.reshape([1, 64]).broadcast([600, 64]) * iota(F32, [600, 64], 0) / 600 in
      table[iota(I32, [b, t], 1) % 7] }, w)""",
    "pooling": "grad(fn(x) { nn.avg_pool(x[none], 3, 2, 1) + nn.max_pool(x[none], 3, 2, 1) }, x)",
    "whole_window": "grad(fn(x) { x.pad(1, 2, 0).windows(1, t) }, x)",
    "convolution": "grad(fn(x) { nn.conv2d(x[none], w.reshape([2, 2, 8, 2]), [1, 3], 2, 2) }, x)",
    "cache": """grad(fn(x) {
      nn.attention(heads(x[:, -1:]), heads(x)[:, :1], heads(x * x)[:, :1], causal = true) }, x)""",
    "no_key": "nn.attention(heads(x), heads(x[:, 1:]), heads(x[:, 1:]), causal = true)",
    "no_key_grad": "grad(fn(x) { nn.attention(heads(x), heads(x[:, 1:]), heads(x[:, :-1])) }, x)",
    "mapped_attention": "map(fn(h) { grad(fn(h) { nn.causal_attention(h, h, h) }, h) }, heads(x))",
    "norms": """let (y, gain) = (x.pad(1, 1, 0).transpose(), x[0, :, 0].pad(0, 1, 0)) in
      nn.rms_norm(nn.layer_norm(y, gain, cos(gain)), gain)""",
    "batch_norm": """let stats = {mean: w[2], variance: w[3]} in
      let (y, stats) = nn.batch_norm(x.pad(1, 1, 0), w[0], w[1], stats, true) in
      (y, stats.variance)""",
    "losses": """(grad(fn(x) { nn.cross_entropy(x[..., 0], i % t, ignore = 1) }, x),
      nn.logsumexp(x, 1), nn.top_p(x.transpose(), 0.7))""",
    "random": """(random.normal(key(), F32, [t, b]), random.keys(key(), b),
      random.fold_in(key(), t),
      random.categorical(key(), x.transpose()), nn.dropout(key(), x, 0.5))""",
    "quant": """let wide = fn(m) { concat((m, m * 2, m * 3, -m), -1) } in
      (quant.linear(wide(x), quant.int8(wide(x[0]))), quant.restore(quant.int4(wide(x))))""",
    "optim": """let g = optim.clip_by_global_norm(sin(x), 1) in
      let (y, _) = optim.adamw(x, g, optim.adamw_init(x), 0.1) in y""",
    "hessian": "ad.hessian(fn(v) { sin(cumsum(v, 0)) })(x[0, :, 0])",
}


def source(names, generics):
    exports = (f"let {name} = fn{generics}{HEADER} {{ {BODIES[name]} }} in" for name in names)
    return "\n".join([PRELUDE, *exports])


@cache
def library():
    return kina.compile_source(source(BODIES, "<?b, ?t>"))


@cache
def evaluator(b, t):
    text = source(BODIES, "")
    return interpreted(re.sub(r"\b[bt]\b", lambda name: str(b if name[0] == "b" else t), text))


@pytest.mark.parametrize("b, t", [(1, 1), (3, 37)])
@pytest.mark.parametrize("name", BODIES)
def test_one_build_gives_the_results_of_fixed_sizes(name, b, t):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((b, t, 8), (8, 8)))
    arguments = x, w, (np.arange(1, b + 1) % 2).astype(np.int32)
    results = library()[name](*arguments)
    results = results if isinstance(results, tuple) else [results]
    for got, want in zip(results, evaluator(b, t)(name, *arguments), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-4)


def test_sums_of_one_term_after_another_do_not_stall():
    m = kina.compile_source("""
    let in_a_loop = fn<?n>(w: tensor<F32, []>, xs: tensor<F32, [n]>) {
      let (_, g) = handle (fn(w) { fold(fn(c, x) { c + w * x }, w, xs) })(w) with reverseMode in g
    } in
    let gathered = fn<?n>(w: tensor<F32, [5000]>, i: tensor<I32, [n]>, xs: tensor<F32, [n]>) {
      let (_, g) = handle (fn(w) { w[i] * xs })(w) with reverseMode in g[0]
    } in""")
    xs = np.ones(2**16 + 1, np.float32)
    xs[0] = xs[-1] = 2**24  # whichever end comes first, F32 would drop every 1
    want = np.float32(2**25 + 2**16)
    assert m.in_a_loop(np.ones((), np.float32), xs) == want
    assert m.gathered(np.ones(5000, np.float32), np.zeros(len(xs), np.int32), xs) == want
