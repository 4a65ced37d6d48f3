"""`nn.attention`, against its definition in NumPy."""

import numpy as np
from kit import close, normal, rejected, run, same, value_and_gradients

USE = "import nn in"


def reference(q, k, v, bias=0.0, mask=True, scale=0.5):
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    powers = np.exp(q @ k.swapaxes(-1, -2) * scale + bias) * mask
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v


def test_shared_heads_a_bias_a_scale_and_a_row_that_sees_nothing():
    mask = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
    tensors = {"q": normal(4, 3, 4), "k": normal(2, 5, 4), "v": normal(2, 5, 2)}
    body = "nn.attention(q, k, v, mask, bias, scale = scale)"
    value_and_gradients(body, reference, USE, **tensors, bias=normal(5), mask=mask, scale=normal())


def test_causal_aligns_the_last_query_with_the_last_key():
    q, k, v = normal(2, 2, 5, 4), normal(2, 1, 3, 4), normal(2, 1, 3, 2)
    body = """(nn.attention(q, k, v, causal = true), nn.attention(q[:, :, :2], k, v, causal = true),
        nn.attention(q, k, v, mask = false), nn.attention(q, k[:, :, :0], v[:, :, :0]))"""
    more, fewer, masked, no_keys = run(body, USE, q=q, k=k, v=v)
    close(more, reference(q, k, v, mask=np.tri(5, 3, -2)))
    close(fewer, reference(q[:, :, :2], k, v, mask=np.tri(2, 3, 1)))
    same((masked, no_keys), (np.zeros((2, 2, 5, 2)),) * 2)


def test_heads_that_do_not_divide():
    body = "let f = fn(x: tensor<F32, [3, 2, 2]>) { nn.attention(x, x[:2], x[:2]) } in"
    rejected(f"{USE}\n{body}", 2, "must divide")
