"""The edges of `nn`: ties, non-finite and large values, half types and placement."""

import numpy as np
from kit import f32, i32, inf, nan, normal, run, same

from kina.dialects.kina import Placement, Tensor
from kina.frontend import Source, emit_module

USE = "import nn in"


def test_top_k():
    x = f32([[1, 5, 5, -2], [-inf, -inf, 0, -inf], [3, nan, inf, nan]])
    i = i32([-(2**31), 4, -(2**31)])
    body = """let (_, g) = handle nn.top_k(x, 2) with reverseMode in
        (nn.top_k(x, 4), nn.top_k(x, 0), nn.top_k(i, 3), g)"""
    order = i32([[1, 2, 0, 3], [2, 0, 1, 3], [1, 3, 2, 0]])
    want = (
        (np.take_along_axis(x, order, 1), order),
        (x[:, :0], order[:, :0]),
        (i[[1, 0, 2]], i32([1, 0, 2])),
        f32([[0, 1, 1, 0], [1, 0, 1, 0], [0, 1, 0, 1]]),
    )
    same(run(body, USE, x=x, i=i), want)


def test_extreme_values():
    body = """(handle nn.relu(x) with reverseMode, handle nn.gelu(far) with reverseMode,
        nn.softmax(logits), nn.cross_entropy(logits, constant(I32, 1)))"""
    got = run(body, USE, x=f32([-1, 0, 2, nan]), far=f32([-1e4, 1e4]), logits=f32([1e7, 1e7, -inf]))
    relu, gelu = (f32([0, 0, 2, nan]), f32([0, 0, 1, 1])), (f32([0, 1e4]), f32([0, 1]))
    same(got, (relu, gelu, f32([0.5, 0.5, 0]), f32(np.log(2))), 1e-6)


def test_half_types_work_in_f32():
    x = normal(3, 64, dtype="e") * np.float16(300)  # its squares overflow F16
    body = """let all = fn(x) {
        let gain = ones(dtype(x), [64]) in
        (nn.layer_norm(x, gain, gain), nn.rms_norm(x, gain), nn.log_softmax(x), nn.gelu(x),
         nn.causal_attention(x, x, x), nn.cross_entropy(x, zeros(I64, [3])))
    } in (all(x), tree_map(fn(y) { y.cast(F16) }, all(x.cast(F32))))"""
    half, rounded = run(body, USE, x=x)
    assert all(np.isfinite(y).all() for y in half)
    same(half, rounded, 1e-3)


def test_the_library_follows_its_arguments_to_the_device():
    program = """import nn in import optim in import random in
    let f = fn(x: tensor<F32, [4, 4], @device>, key: tensor<U32, [2], @device>) {
      let (row, (key, _)) = (x.gather(0), random.split(random.fold_in(key, 1))) in
      (nn.top_k(x, 2), nn.dropout(key, x, 0.5), nn.causal_attention(x, x, x),
       nn.layer_norm(nn.linear(x, x, row), row, row), random.normal(key, F16, [3]),
       nn.cross_entropy(x, random.categorical(key, nn.top_p(x, 0.9)), ignore = 0),
       nn.batch_norm(nn.rotary(nn.gelu(x), row), row, row, {mean: row, variance: row}, true),
       optim.adamw(x, optim.clip_by_global_norm(x, 1), optim.adamw_init(x), 0.1))
    } in"""
    module = emit_module(Source("a.kina", program)).module
    places = {Tensor.of(result).placement for op in module.walk() for result in op.results}
    assert places == {Placement.DEVICE}
