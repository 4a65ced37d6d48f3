"""Weights in 8 and 4 bits: their size, their error, their product and its derivatives."""

import re

import numpy as np
import pytest
from kit import command, inf, nan, normal, run, same
from ml_dtypes import bfloat16

QUANT = "import quant in"
FORMATS = {"int8": (8.5, 0.0062), "int4": (4.5, 0.095)}


def error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_of_any_length(name):
    bits, limit = FORMATS[name]
    w = {f"n{n}": normal(2, 9, n, dtype=np.float32) for n in (256, 100, 33, 6, 1)}
    x = {key: normal(3, each.shape[-1], dtype=np.float32) for key, each in w.items()}
    both = "fn(w, x) { let q = quant.NAME(w) in (q, quant.restore(q), quant.linear(x, last(q))) }"
    before = QUANT + " let last = fn(q) { tree_map(fn(leaf) { leaf[1] }, q) } in"
    results = run(f"tree_map({both.replace('NAME', name)}, w, x)", before, w=w, x=x)
    for key, (stored, restored, y) in results.items():
        assert all(leaf.shape[:2] == (2, 9) for leaf in stored.values())
        if key in ("n256", "n100"):
            assert 8 * sum(leaf.nbytes for leaf in stored.values()) <= bits * w[key].size
        assert restored.dtype == np.float32
        assert error(restored, w[key]) < limit * (1 if key == "n256" else 1.25)
        assert error(y, x[key] @ restored[1].T) < 0.01


def test_long_rows_that_32_does_not_divide():
    blocks = {30522: (5087, 10174), 50257: (1733, 50258), 100003: (100003, 100004), 5000: (40, 40)}
    w = {f"n{n}": normal(2, n, dtype=np.float32) for n in blocks}
    each = "fn(q) { (q.codes, quant.restore(q)) }"
    body = f"tree_map(fn(w) {{ (({each})(quant.int8(w)), ({each})(quant.int4(w))) }}, w)"
    results = run(body, QUANT, w=w)
    for n, sizes in blocks.items():
        (bytes, restored8), (nibbles, restored4) = results[f"n{n}"]
        assert (bytes.shape[-1], 2 * nibbles.shape[-1]) == sizes
        assert error(restored8, w[f"n{n}"]) < 0.012 and error(restored4, w[f"n{n}"]) < 0.18


@pytest.mark.parametrize("name", FORMATS)
def test_weights_of_any_magnitude(name):
    w = normal(6, 128, dtype=np.float32) * np.float32([[1e-30], [1e30], [0], [1], [1], [1]])
    w[3, 5], w[4, 5] = nan, inf
    body = (
        f"let q = quant.{name}(w) in (quant.restore(q), quant.linear(x, q), quant.linear(0 * x, q))"
    )
    restored, y, of_zeros = run(body, QUANT, w=w, x=normal(128, dtype=np.float32))
    for row in 0, 1, 5:
        assert error(restored[row], w[row].astype(np.float64)) < 1.25 * FORMATS[name][1]
    assert not restored[2].any() and y[2] == 0 and not of_zeros[[0, 1, 2, 5]].any()
    assert not np.isfinite([*restored[3:5, 5], *y[3:5]]).any()


def test_four_bits_round_as_q4_0_does():
    w = normal(40, 32).astype(bfloat16)
    wide = w.astype(np.float32)
    scale = np.take_along_axis(wide, abs(wide).argmax(1, keepdims=True), 1) / -8
    want = (np.minimum(np.floor(wide * (1 / scale) + 8.5), 15) - 8) * scale
    same(run("quant.restore(quant.int4(w))", QUANT, w=w), want)


def test_the_derivatives_are_those_of_the_plain_product():
    x, dx, w, ct = (normal(*s, dtype=np.float32) for s in [(7, 128), (7, 128), (9, 128), (7, 9)])
    body = """
    let q = quant.int4(w) in
    let f = fn(x) { quant.linear(x, q) } in
    let ((_, g), (_, dy)) = (handle f(x) with reverseMode(ct), handle f(x) with forwardMode(dx)) in
    (quant.restore(q), g, dy, f(x.cast(BF16)))
    """
    restored, g, dy, half = run(body, QUANT, x=x, dx=dx, w=w, ct=ct)
    same((g, dy), (ct @ restored, dx @ restored.T), 1e-4, 1e-4)
    assert half.dtype == bfloat16 and error(half, x @ restored.T) < 0.02


@pytest.mark.parametrize("codes", ["I8, [8, 2048, 64, 32]", "U8, [8, 2048, 64, 16]"])
def test_a_gradient_holds_no_wide_copy_of_the_weights(codes):
    source = f"""{QUANT}
    type Layers = {{codes: tensor<{codes}>, scales: tensor<BF16, [8, 2048, 64]>}} in
    let f = fn(x: tensor<F32, [8, 2048]>, layers: Layers) {{
      let model = fn(x) {{ fold(fn(x, w) {{ tanh(quant.linear(x, w)) }}, x, layers) }} in
      handle model(x) with reverseMode
    }} in"""
    report = command("kinac", "-", "--report", input=source).stdout
    size, unit = re.search(r"an arena of ([\d.]+) (\w+)", report).groups()
    assert float(size) * {"kB": 1e3, "MB": 1e6}[unit] < 2048 * 2048, report
