"""Attention at random ordinary sizes, and at very long ones."""

import numpy as np
import pytest
from backend.contractions import F32, Case
from backend.random_attentions import attend, failures

import kina


@pytest.mark.usefixtures("checked_build")
def test_in_the_checked_build():
    assert not list(failures(0, 24))


@pytest.mark.usefixtures("checked_build", "tiles_of_avx512")
def test_with_the_tiles_of_avx512():
    assert not list(failures(1, 8))


def repeated(heads, query_copies, key_copies):
    """A small attention whose queries and keys come many times, which changes it in known ways."""
    rng = np.random.default_rng(0)
    q, k, v, seed = (
        rng.standard_normal((h, rows, 2), F32)
        for h, rows in [(heads, 8), (1, 8), (1, 8), (heads, 8)]
    )
    bias, scale = rng.standard_normal((1, 1, 8), F32), np.full((1, 1, 1), 0.7, F32)
    y, dq, dk, dv, dbias, dscale = attend(q, k, v, bias, scale, True, seed)

    def by_query(x):
        return np.tile(x, (1, query_copies, 1))

    def by_key(x):
        return np.tile(x, (1, key_copies, 1))

    share, names = query_copies / key_copies, "q, k, v, bias, scale"
    call = "nn.attention(q, k, v, bias = bias, scale = scale)"
    arguments = {
        "q": by_query(q),
        "k": by_key(k),
        "v": by_key(v),
        "bias": np.tile(bias, key_copies),
    }
    of_keys = by_key(dk * share), by_key(dv * share), np.tile(dbias * share, key_copies)
    return Case(
        f"handle (fn({names}) {{ {call} }})({names}) with reverseMode(seed)",
        arguments | {"scale": scale, "seed": by_query(seed)},
        lambda: (by_query(y), by_query(dq), *of_keys, dscale * query_copies),
    )


@pytest.mark.usefixtures("checked_build")
def test_long_sums_do_not_stall():
    cases = [repeated(1, 1 << 17, 5), repeated(16, 1, 1 << 16), repeated(1, 64, 66_000)]
    source = "".join(case.source(f"p{number}") for number, case in enumerate(cases))
    library = kina.compile_source(f"import nn in {source}")
    for number, case in enumerate(cases):
        results = library[f"p{number}"](*case.arguments.values())
        tolerances = [3e-5] * 5 + [1e-4]  # the terms of the scale's gradient mostly cancel
        for got, want, tolerance in zip(results, case.expected(), tolerances, strict=True):
            assert np.abs(got - want).max() < tolerance * np.abs(want).max()
