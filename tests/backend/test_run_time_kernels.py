"""Each of the CPU's kernels at run-time sizes, from 0 up, in the checked build.

Dropping the first row of an argument makes a size that can be 0. Whole numbers keep sums exact.
"""

import numpy as np
import pytest
from backend.contractions import small
from kit import normal, same
from ml_dtypes import bfloat16

import kina
from kina.compiler import pipeline
from kina.dialects.kina import AttentionOp, DType, Tensor
from kina.frontend import Source, emit_module
from kina.targets.cpu.description import Processor

F32, F64 = np.float32, np.float64
TARGETS = pipeline._targets(Processor("", "", frozenset()), None, with_device=False)


def built(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINA_CHECKED", "1")
        return kina.compile_source(f"import nn in import quant in\n{source}")


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


NESTS = {
    "x * 2 + 1": lambda x: x * 2 + 1,
    "x.transpose([2, 1, 0]) + 1": lambda x: x.transpose(2, 1, 0) + 1,
    "x.transpose([1, 0, 2])[..., ::2] * 3": lambda x: x.transpose(1, 0, 2)[..., ::2] * 3,
    "x + iota(F32, shape(x), 1)": lambda x: x + np.arange(x.shape[1], dtype=F32)[:, None],
    "sum(x)": np.sum,
    "sum(x, 0)": lambda x: x.sum(0),
    "sum(x, 1)": lambda x: x.sum(1),
    "sum(x, [1, 2])": lambda x: x.sum((1, 2)),
    "sum(x, [0, 2])": lambda x: x.sum((0, 2)),
    "x - sum(x, 1, true).broadcast(shape(x))": lambda x: x - x.sum(1, keepdims=True),
    "x - sum(x, [1, 2], true).broadcast(shape(x))": lambda x: x - x.sum((1, 2), keepdims=True),
    "cumsum(x, 1)": lambda x: x.cumsum(1),
    "argsort(x[..., 0])": lambda x: x[..., 0].argsort(kind="stable").astype(np.int32),
}


@pytest.fixture(scope="module")
def nests():
    head = "fn<?b, ?t>(x: tensor<F32, [b, t, 5]>)"
    return built(f"let f = {head} {{ let x = x[1:, 1:] in ({', '.join(NESTS)}) }} in").f


@pytest.mark.parametrize("b", [0, 1, 3, 70])
@pytest.mark.parametrize("t", [0, 1, 17, 64, 4097])
def test_nests_sums_and_sorts(nests, b, t):
    x = small(F32, b + 1, t + 1, 5)
    for (text, expected), got in zip(NESTS.items(), nests(x), strict=True):
        np.testing.assert_array_equal(got, expected(x[1:, 1:]), text, strict=True)


@pytest.fixture(scope="module")
def rows():
    return built("""let f = fn<?n, ?t>(x: tensor<F32, [n, t]>, y: tensor<F32, [n, t, 3]>) {
      (x - sum(x * x, 1, true).broadcast([n, t]) + iota(F32, [n, t], 0), x.transpose() + 1,
        sum(x[1:, ::2]), sum(x, 0), y * x[..., none].broadcast(shape(y)))
    } in""").f


@pytest.mark.parametrize("n, t", [(1, 1), (5003, 1), (1, 2049), (37, 2)])
def test_a_row_that_turns_out_to_be_one_element(rows, n, t):
    x, y = small(F32, n, t), small(F32, n, t, 3)
    centred = x - (x * x).sum(1, keepdims=True) + np.arange(n, dtype=F32)[:, None]
    same(rows(x, y), (centred, x.T + 1, x[1:, ::2].sum(), x.sum(0), y * x[..., None]))


@pytest.fixture(scope="module")
def long_sums():
    return built("""let f = fn<?b, ?t>(x: tensor<F32, [b, t]>) {
      (sum(x, 1), sum(x, 0), max(x, 1), x / sum(x * x, 1, true).broadcast([b, t]))
    } in""").f


@pytest.mark.parametrize("shape", [(1, 2**22 + 3), (2**21 + 3, 2), (3, 4096), (1, 1)])
def test_a_long_sum_loses_no_digits(long_sums, shape):
    """One F32 that added up these tenths would be wrong in its second digit."""
    x = np.full(shape, 0.1, F32)
    wide = x.astype(F64)
    expected = wide.sum(1), wide.sum(0), x.max(1), wide / (wide * wide).sum(1, keepdims=True)
    same(long_sums(x), tuple(each.astype(F32) for each in expected), 2e-6)


@pytest.fixture(scope="module")
def products():
    return built("""let f = fn<?m, ?k, ?n>(a: tensor<F32, [m, k]>, b: tensor<F32, [k, n]>,
        h: tensor<BF16, [m, k]>, g: tensor<BF16, [n, k]>) {
      let (a, b) = (a[1:, 1:], b[1:, 1:]) in
      let (h, g) = (h[1:, 1:].cast(F32), g[1:, 1:].cast(F32).transpose()) in
      (a.matmul(b), h.matmul(b) + iota(F32, [m - 1, n - 1], 0), a.matmul(g), h.matmul(g) + 1)
    } in""").f


@pytest.mark.parametrize("m", [0, 1, 3, 13, 70])
@pytest.mark.parametrize("k, n", [(0, 1), (0, 70), (9, 0), (1, 1), (600, 1), (33, 70)])
def test_products(products, m, k, n):
    shapes = [(F32, m, k), (F32, k, n), (bfloat16, m, k), (bfloat16, n, k)]
    arguments = [small(dtype, rows + 1, columns + 1) for dtype, rows, columns in shapes]
    a, b, h, g = (each[1:, 1:].astype(F32) for each in arguments)
    rows = np.arange(m, dtype=F32)[:, None]
    same(products(*arguments), (a @ b, h @ b + rows, a @ g.T, h @ g.T + 1))


def test_attention_counts_run_time_positions_in_64_bits():
    """An I32 would wrap at a length that no requirement excludes."""
    program = """import nn in let f = fn<?t>(x: tensor<F32, [1, 1, t, 4]>) {
      nn.attention(x, x, x, bias = iota(F32, [t, t], 1))
    } in"""
    module = emit_module(Source("test.kina", program)).module
    pipeline._run(module, pipeline._differentiation_passes(TARGETS))
    (op,) = (op for op in module.walk() if isinstance(op, AttentionOp))
    assert [Tensor.of(x).dtype for x in op.scores.block.args[1:3]] == [DType.I64] * 2


def test_scaled_bytes_keep_their_kernels():
    body = "quant.linear(x[1:], quant.int8(w))"
    source = f"let f = fn<?m>(x: tensor<F32, [m, 128]>, w: tensor<F32, [40, 128]>) {{ {body} }} in"
    linear, w = built(source).f, small(F32, 40, 128)
    w[:, ::32] = 127  # so that every scale is 1
    for m in 0, 1, 2, 37:
        x = small(F32, m + 1, 128)
        x[:, ::32] = 127
        same(linear(x, w), x[1:] @ w.T)


@pytest.fixture(scope="module")
def attention():
    return built("""let f = fn<?b, ?t, ?n>(q: tensor<F32, [b, 2, t, 16]>,
        k: tensor<F32, [b, 1, n, 16]>, v: tensor<F32, [b, 1, n, 16]>, bias: tensor<F32, [t, n]>) {
      let attend = fn(q, k, v) {
        nn.attention(q[1:, :, 1:], k[1:], v[1:], bias = bias[1:], causal = true)
      } in
      handle attend(q, k, v) with reverseMode
    } in""").f


@pytest.mark.parametrize("b, t, n", [(0, 3, 3), (2, 0, 5), (1, 1, 1), (2, 1, 70), (2, 67, 300)])
def test_attention_and_its_gradient(attention, b, t, n):
    shapes = (b + 1, 2, t + 1, 16), (b + 1, 1, n, 16), (b + 1, 1, n, 16), (t + 1, n)
    arguments = [normal(*shape, dtype=F32) for shape in shapes]
    q, k, v, bias = (each[1:].astype(F64) for each in arguments)
    q = q[:, :, 1:]
    seen = np.arange(n) <= np.arange(t)[:, None] + n - t
    weights = softmax(np.where(seen, q @ k.mT / 4 + bias, -np.inf))
    back = np.broadcast_to(v.sum(-1)[:, :, None], weights.shape)
    scores = weights * (back - (weights * back).sum(-1, keepdims=True)) / 4
    dq, dk, dv = (np.zeros(shape, F32) for shape in shapes[:3])
    dq[1:, :, 1:] = scores @ k
    dk[1:] = (scores.mT @ q).sum(1, keepdims=True)
    dv[1:] = weights.sum((1, 2))[:, None, :, None]
    same(attention(*arguments), ((weights @ v).astype(F32), dq, dk, dv), 1e-4, 1e-4)
