"""Sorts, running sums, convolutions and pools through the stand-in, against the evaluator."""

import numpy as np
import pytest
from kit import same, signature
from ops.oracles import interpreted
from sampling import all_or_sample

from gpu import recording
from gpu.emulator import Program

RNG = np.random.default_rng(0)


def with_ties(*shape):
    return RNG.choice(np.float32([*range(-40, 40), np.nan, -0.0, np.inf]), shape)


def gradients(body, names):
    return f"handle (fn({names}) {{ sin({body}) }})({names}) with reverseMode"


IMAGE, ROW = (1, 6, 5, 4), with_ties(530)
CASES = {
    "ranks": ("(sort(x, 0), nn.top_k(x, 2))", {"x": with_ties(5, 9)}),
    "tournament": ("nn.top_k(x, 3)", {"x": ROW}),
    "network": ("argsort(x)", {"x": ROW}),
    "running": (gradients("cumsum(x, 1) / 9", "x"), {"x": (2, 70)}),
    "counted": ("fold(fn(c, i) { c * i.cast(F32) + x[i] }, x[0], iota(I32, [5], 0))", {"x": (5,)}),
    "later_positions": (
        "iota(F32, [9], 0).slice(0, argmax(x, 0), 3)",
        {"x": np.float32([0, 0, 1])},
    ),
    "strided": (gradients("nn.conv2d(x, w, 2, 1)", "x, w"), {"x": IMAGE, "w": (3, 3, 4, 2)}),
    "depthwise": (
        gradients("nn.conv2d(x, w, 1, 1, groups = 4)", "x, w"),
        {"x": IMAGE, "w": (3, 3, 1, 4)},
    ),
    "narrow_groups": (
        gradients("nn.conv2d(x, w, 1, 1, groups = 2)", "x, w"),
        {"x": IMAGE, "w": (3, 3, 2, 4)},
    ),
    "pooled": (gradients("nn.max_pool(x, 3, 2, 1)", "x"), {"x": IMAGE}),
}
NAMES = all_or_sample(CASES, ["ranks", "running", "strided"])


def arguments(name):
    given = CASES[name][1].items()
    return {key: RNG.standard_normal(x, "f") if isinstance(x, tuple) else x for key, x in given}


@pytest.fixture(scope="module")
def engines():
    exports = (
        f"let {name} = fn({signature(arguments(name))}) {{ {CASES[name][0]} }} in" for name in NAMES
    )
    source = "\n".join(["import nn in", *exports]).replace(", @host>", ">")
    return Program(source), interpreted(source)


@pytest.mark.parametrize("name", NAMES)
def test_against_the_evaluator(engines, name):
    (program, evaluate), leaves = engines, arguments(name).values()
    got = recording.leaves(program.call(name, *leaves))
    same(tuple(got), tuple(evaluate(name, *leaves)), 1e-4, 1e-4)
