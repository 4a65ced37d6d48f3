"""The two SGD examples, and the way a program is called."""

import numpy as np
import pytest
from kit import ROOT, f32, normal, rejected, run, same

import kina

SGD = (ROOT / "examples/sgd_step.kina").read_text()
AD_SGD = (ROOT / "examples/ad_sgd_step.kina").read_text()
W = "tensor<F32, [4, 8], @host>"
HEAD = f"let f = fn(w: {W}) -> {W} {{ let y = -w in y }} in\nlet w = {W} in\n"


def test_sgd_step():
    m, w, g, lr = (
        kina.compile_source(SGD),
        normal(4, 8, dtype="f"),
        normal(4, 8, dtype="f"),
        f32([[0.1]]),
    )
    kept = w.copy()
    same(m.step(w, g, lr), w - lr * g)
    same(m.main(lr=lr, w=w, g=g), w - lr * g)
    same(w, kept)


def test_ad_sgd_step():
    m, w, lr = kina.compile_source(AD_SGD), normal(4, 8, dtype="f"), f32([[0.1]])
    same(m.step(w, lr), w + lr)
    same(m.main(w, lr), w + lr)
    same(m["f"](w), -w)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("lr_shape", [(), (1, 1), (1031,), (517, 1)])
def test_sgd_is_not_fused(dtype, lr_shape):
    w, g, lr = (
        normal(517, 1031, dtype=dtype),
        normal(517, 1031, dtype=dtype),
        normal(*lr_shape, dtype=dtype),
    )
    same(run("w - lr.broadcast(shape(w)) * g", w=w, g=g, lr=lr), w - lr * g)


@pytest.mark.parametrize(
    "line",
    [
        "let (y, g, h) = handle f(w) with reverseMode in g",
        "let (y, g) = w in g",
        "let (g, g) = handle f(w) with reverseMode in g",
        "let (y) = f(w) in y",
        "let p = handle f(w) with reverseMode in p.0",
        "let p = handle f(w) with reverseMode in fst(p)",
        "sgd(w, w, w)",
        "handle f(w) with sidewaysMode",
        "let lr = tensor<F32, [1, 1], @host> in lr * w",
        "let lr = tensor<F32, [], @host> in lr * w",
        "let lr = tensor<F64, [4, 8], @host> in lr * w",
        "let lr = tensor<F32, [4, 8], @device> in lr * w",
        "let lr = tensor<F32, [4], @host> in lr.broadcast([4, 8])",
        "let lr = tensor<F32, [2, 8], @host> in lr.broadcast([4, 8])",
        "let unused = fn(x: tensor<F32, [2], @host>) -> tensor<F32, [3], @host> { x } in w",
        "let (y, g) = (w, w.broadcast([3])) in y",
    ],
)
def test_rejected(line):
    rejected(HEAD + line, 3)


def test_shape_error_shows_both_shapes_and_the_fix():
    rejected(
        HEAD + "let lr = tensor<F32, [1, 1], @host> in lr * w", 3, "[1, 1]", "[4, 8]", "broadcast"
    )


def test_flat_result_left_to_right():
    a, b, c = f32([2, 3]), f32([5, 7]), f32([[1]])
    f = "let f = fn(a: tensor<F32, [2]>, b: tensor<F32, [2]>, c: tensor<F32, [1, 1]>) { a * b } in"
    same(run("handle f(a, b, c) with reverseMode", f, a=a, b=b, c=c), (a * b, b, a, f32([[0]])))


def test_names_are_rebound_together():
    a, b = f32([1]), f32([2, 3])
    same(run("let (a, b) = (b, a) in (a, b)", a=a, b=b), (b, a))


def test_results_outlive_later_calls():
    step, w, lr = kina.compile_source(AD_SGD).step, f32(np.zeros((4, 8))), f32([[1]])
    history = [w := step(w, lr) for _ in range(50)]
    assert [h[0, 0] for h in history] == list(range(1, 51))


@pytest.mark.parametrize(
    "bad", [np.zeros((4, 8)), np.zeros((8, 4), "f"), np.zeros(32, "f"), None, "w"]
)
def test_wrong_argument(bad):
    with pytest.raises(kina.ArgumentError, match="w"):
        kina.compile_source(AD_SGD).step(bad, f32([[1]]))
