"""`batch_norm`, `rotary`, `logsumexp`, `top_p` and padded labels, against NumPy."""

import math

import numpy as np
import pytest
from kit import close, f32, f64, i32, inf, nan, normal, rejected, run, same, value_and_gradients
from scipy import special

USE = "import nn in"


def test_batch_norm():
    x, gain, bias = normal(2, 3, 4), normal(4), normal(4)
    stats = {"mean": normal(4), "variance": normal(4) ** 2}
    body = """let norm = fn(x, mode) { nn.batch_norm(x, gain, bias, stats, mode, 0.25, 0.5) } in
        let (half, _) = norm(x.cast(F16), true) in
        (norm(x, true), norm(x, false), norm(x, training), half.cast(F64))"""
    *got, half = run(body, USE, x=x, gain=gain, bias=bias, stats=stats, training=np.array(True))

    def normalised(mean, variance):
        return (x - mean) / np.sqrt(variance + 0.5) * gain + bias

    rows = x.reshape(6, 4)
    latest = {"mean": rows.mean(0), "variance": rows.var(0, ddof=1)}
    blended = {name: 0.75 * stats[name] + 0.25 * latest[name] for name in stats}
    trained = normalised(rows.mean(0), rows.var(0)), blended
    close(tuple(got), (trained, (normalised(**stats), stats), trained))
    same(half, trained[0], 0, 5e-3)


def test_values_and_gradients():
    def reference(x, frequencies, positions, labels):
        def turned(angles):
            z = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.outer(positions, angles))
            return np.concatenate([z.real, z.imag], -1)

        counted = labels != -100
        loss = -special.log_softmax(x, -1)[counted, labels[counted]].mean()
        gelu = x * special.ndtr(x)
        return turned([1, 0.1]) + turned(frequencies) + gelu + special.logsumexp(x, 0) + loss

    body = """nn.rotary(x, positions, 100) + nn.rotary(x, positions, frequencies)
        + nn.gelu(x, exact = true) + nn.logsumexp(x, 0).broadcast(shape(x))
        + nn.cross_entropy(x, labels, ignore = -100).broadcast(shape(x))"""
    integers = {"positions": i32([5, 0, 9]), "labels": i32([[3, -100, 0], [-100, -100, 1]])}
    value_and_gradients(body, reference, USE, x=normal(2, 3, 4), frequencies=normal(2), **integers)


def test_rotary_keeps_its_precision_at_a_far_position():
    got = run("nn.rotary(x, at)", USE, x=f32([[1, 1, 1, 0, 0, 0]]), at=i32([1_000_003]))
    angles = 1_000_003 * 10000 ** (-np.arange(3) / 3)
    same(got, f32([[*np.cos(angles), *np.sin(angles)]]), 1e-6)


def test_rows_that_are_not_finite():
    x = f32([[-inf, -inf], [inf, 0], [-inf, 1e30], [nan, 0]])
    body = """let loss = fn(x, labels) { nn.cross_entropy(x, labels, ignore = 7) } in
        (handle nn.logsumexp(x) with reverseMode,
         handle loss(x, constant(U32, [7, 7, 1, 7])) with reverseMode,
         handle loss(x, full(I32, [4], 7)) with reverseMode,
         nn.cross_entropy(x.slice(0, 0, 0), zeros(I32, [0])))"""
    logsumexp = f32([-inf, inf, 1e30, nan]), f32([[0, 0], [0, 0], [0, 1], [nan, nan]])
    nothing = f32(0), np.zeros_like(x)
    same(run(body, USE, x=x), (logsumexp, nothing, nothing, f32(0)))


def test_top_p():
    x = f32(np.log([[0.1, 0.52, 0.15, 0.23], [0.25] * 4, [1e-30, 1, 1e-9, 1e-20], [1, nan, 1, 1]]))
    x[2, 0] = -500  # its probability underflows
    body = "(nn.top_p(x, 0), nn.top_p(x, 0.5), nn.top_p(x, p), nn.top_p(x, 1))"
    kept = [
        [[0, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]],
        [[0, 1, 0, 0], [1, 1, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]],
        [[0, 1, 1, 1], [1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]],
        np.ones((4, 4)),
    ]
    same(run(body, USE, x=x, p=f64(0.8)), tuple(np.where(mask, x, -inf) for mask in kept))


def test_silu_takes_a_number():
    close(run("x * nn.silu(2)", USE, x=f64(1)), f64(2 / (1 + math.exp(-2))))


@pytest.mark.parametrize(
    "call, words",
    [
        ("nn.rotary(x, zeros(I32, [1]))", "even"),
        ("nn.rotary(x[:, :2], zeros(I32, [1]), row)", "frequencies"),
        ("nn.batch_norm(x, row, row, {mean: row, variance: row}, true)", "more than one value"),
        ("nn.batch_norm(x, row, row, {mean: x, variance: row}, false)", "for each channel"),
        ("nn.top_p(x, 90)", "from 0 to 1"),
        ("optim.adamw(x, x, optim.adamw_init(x), 0.1, beta2 = 1)", "below 1"),
    ],
)
def test_bad_arguments(call, words):
    before = "import nn in import optim in let x = tensor<F32, [1, 3]> in let row = x[0] in"
    rejected(f"{before}\n{call}", 2, words)
