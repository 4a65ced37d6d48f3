"""Large transpositions against NumPy, in the checked build."""

import math
import random

import numpy as np
import pytest
from kit import same, signature

import kina
from kina.targets.cpu.transposition import Transposition

pytestmark = pytest.mark.usefixtures("checked_build")


@pytest.fixture
def kernels(monkeypatch, fresh_builds):
    """The names of the transposing kernels that were generated."""
    names, define = [], Transposition.define

    def recording(self, vector_bytes, name):
        names.append(name)
        return define(self, vector_bytes, name)

    monkeypatch.setattr(Transposition, "define", recording)
    return names


def random_case(rng):
    """The body of a function of `x`, an argument with no two elements alike, and the result."""
    shape = []
    while not 40_000 < math.prod(shape) < 400_000:
        shape = [rng.choice([2, 3, 9, 11, 16, 17, 65, 130, 515]) for _ in range(rng.randint(2, 4))]
    x = np.arange(math.prod(shape), dtype=rng.choice(["f4", "f8", "i4", "i8"])).reshape(shape)
    order = rng.sample(range(x.ndim - 1), x.ndim - 1)
    order.insert(rng.randrange(x.ndim - 1), x.ndim - 1)
    axis = rng.randrange(x.ndim)
    body, seen = rng.choice(
        [
            ("x", x),
            (f"x.flip({axis})", np.flip(x, axis)),
            (f"x.slice({axis}, 1, {shape[axis] - 1})", np.delete(x, 0, axis)),
        ]
    )
    return f"{body}.transpose({order})", x, seen.transpose(order)


@pytest.mark.parametrize("seed", range(2))
def test_random_transpositions(seed, kernels):
    rng = random.Random(seed)
    cases = [random_case(rng) for _ in range(16)]
    library = kina.compile_source(
        "".join(
            f"let f{n} = fn({signature({'x': x})}) {{ {body} }} in\n"
            for n, (body, x, _) in enumerate(cases)
        )
    )
    for n, (_, x, want) in enumerate(cases):
        same(getattr(library, f"f{n}")(x), want)
    assert len(kernels) >= 4


def test_a_batch_of_a_run_time_size(kernels):
    f = kina.compile_source(
        "let f = fn<?n>(x: tensor<F32, [n, 130, 67]>) { x.transpose([0, 2, 1]) } in"
    ).f
    for n in 1, 2, 7:
        x = np.arange(n * 130 * 67, dtype="f4").reshape(n, 130, 67)
        same(f(x), x.transpose(0, 2, 1))
    assert kernels
