"""A scatter into a large table gives the bits of the dense arithmetic that it stands for."""

import itertools
from functools import cache

import numpy as np
import pytest
from kit import f32, i32, run
from ml_dtypes import bfloat16

import kina

STEPS = ["t - 0.1 * g", "t + g", "-g / 3 + t", "t - s * g", "t + g * s", "t - g / s"]
SOURCE = "\n".join(
    f"""let f{number}_{count} = fn(
      t: tensor<F32, [4096, 2]>, i: tensor<I32, [{count}]>, u: tensor<F32, [{count}, 2]>,
      scale: tensor<F32, []>,
    ) {{
      let (g, s) = (zeros_like(t).scatter_add(i, u), scale.broadcast(shape(t))) in {step}
    }} in"""
    for (number, step), count in itertools.product(enumerate(STEPS), (9, 200))
)
library = cache(lambda: kina.compile_source(SOURCE))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [9, 200])
@pytest.mark.parametrize("number", range(len(STEPS)), ids=STEPS)
def test_a_step_with_a_gathers_gradient(number, count):
    rng = np.random.default_rng(count)
    t, u = f32(rng.standard_normal((4096, 2))), f32(rng.standard_normal((count, 2)))
    t[::3], t[1::7] = -0.0, 0.0
    i, g = i32(rng.integers(0, 6, count) * 700), np.zeros_like(t)
    np.add.at(g, i, u)
    for s in f32([0.3, -0.3, 0, np.inf]):
        want = eval(STEPS[number], {"t": t, "g": g, "s": s})
        got = library()[f"f{number}_{count}"](t, i, u, s)
        np.testing.assert_array_equal(got, want)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("scale", [1e-30, -1e-30])
def test_a_loop_keeps_track_of_negative_zeros(scale):
    """A product that underflows to -0.0 leaves a -0.0, which a later iteration must clear."""
    t, i = np.full((4096, 1), -0.0, np.float32), i32([[1, 2], [3, 2], [1, 9]])
    u, s = f32([[-1e-30, 1], [1e-30, -1], [1e-30, -1e-30]])[..., None], f32(scale)
    step = "fn(t, (i, u)) { t + s.broadcast(shape(t)) * zeros_like(t).scatter_add(i, u) }"
    got = run(f"fold({step}, t, (i, u))", t=t, i=i, u=u, s=s)
    for rows, updates in zip(i, u, strict=True):
        g = np.zeros_like(t)
        g[rows] += updates
        t = t + s * g
    assert got.tobytes() == t.tobytes()


def test_many_small_updates_to_a_large_table_do_not_stall():
    body = "ones(F32, [2000000]).scatter_add(i, full(F32, shape(i), 1e-8)).slice(0, 0, 2)"
    np.testing.assert_allclose(run(body, i=np.zeros(100000, np.int32)), [1.001, 1], 1e-6)


def test_a_half_table_accumulates_in_f32():
    t, i = np.full(8192, 256, bfloat16), i32([5, 7, 5, 5, 5])
    got = run("t.scatter_add(i, full(BF16, [5], 0.5))", t=t, i=i)
    assert got[5] == 258 and (np.delete(got, 5) == 256).all()
