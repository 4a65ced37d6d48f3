"""Random attentions of ordinary sizes, whose values and gradients are compared with NumPy's."""

import math
from unittest import mock

import numpy as np
from backend import random_contractions
from backend.contractions import F16, F32, F64, Case
from backend.random_contractions import LARGEST_SIZE, any_size
from ml_dtypes import bfloat16

from kina.targets.cpu.attention import select

MOST_SCORES, MOST_WORK = 1 << 21, 1 << 28
TOLERANCES = {np.dtype(F32): 3e-5, np.dtype(F16): 4e-3, np.dtype(bfloat16): 3e-2}
"""As a share of the largest element, or of the largest term."""


def summed_to(x, shape):
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def attend(q, k, v, bias, scale, seen, seed):
    """`nn.attention` and its five gradients, in F64."""
    q, k, v, bias, scale, seed = (x.astype(F64) for x in (q, k, v, bias, scale, seed))
    keys, values = (np.repeat(x, len(q) // len(k), 0) for x in (k, v))
    products = q @ keys.mT
    scores = np.where(seen, products * scale + bias, -np.inf)
    powers = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1)
    y = weights @ values
    of_scores = weights * (seed @ values.mT - (seed * y).sum(-1, keepdims=True))
    of_keys, of_values = (of_scores * scale).mT @ q, weights.mT @ seed
    dk, dv = (x.reshape(len(k), -1, *x.shape[1:]).sum(1) for x in (of_keys, of_values))
    of_inputs = summed_to(of_scores, bias.shape), summed_to(of_scores * products, scale.shape)
    return y, (of_scores * scale) @ keys, dk, dv, *of_inputs


def _sizes(rng):
    """Heads, groups, queries, keys, and the widths of a key and a value."""
    while True:
        t, n, d, e = map(any_size, [rng] * 4, [LARGEST_SIZE] * 2 + [1024] * 2)
        groups, sharing = any_size(rng, 40), rng.choice([1, any_size(rng, 40)])
        if rng.random() < 0.25:  # as in decoding
            t, sharing = any_size(rng, 4), any_size(rng, 8)
            d, e = (math.ceil(width / 16) * 16 for width in (d, e))
        scores = groups * sharing * t * n
        elements = groups * max(sharing * t, n) * max(d, e)
        if max(scores, elements) <= MOST_SCORES and scores * (d + e) <= MOST_WORK:
            return groups * sharing, groups, t, n, d, e


_LAYOUTS = [("", lambda x: x)] * 4 + [
    (".transpose()", lambda x: x.mT),
    (".transpose([1, 0, 2])", lambda x: x.transpose(1, 0, 2)),
]
"""Each is its own inverse."""
_SLICES = [("[..., ::2]", lambda x: np.repeat(x, 2, -1)), ("[:, ::2]", lambda x: x.repeat(2, 1))]


def _mask(rng, values, heads, t, n):
    """The options of `nn.attention`, the arguments that they name, and what is seen."""
    query, key = np.ogrid[:t, :n]
    low, high = np.sort(values.integers(-t, n + 1, (2, heads, 1, 1), np.int32), 0)
    band = (low + query <= key) & (key <= high + query)
    match rng.choice(["none", "causal", "causal", "band", "stored band", "stored"]):
        case "none":
            return "causal = false", {}, True
        case "causal":
            return "causal = true", {}, key <= query + n - t
        case "band":
            all = [heads, t, n]
            ahead = f"iota(I32, {all}, 2) - iota(I32, {all}, 1)"
            seen = f"low.broadcast({all}) <= {ahead} && {ahead} <= high.broadcast({all})"
            return f"mask = {seen}", {"low": low, "high": high}, band
        case "stored band":
            return "mask = mask", {"mask": band}, band
        case _:
            mask = values.random([rng.choice([1, size]) for size in (heads, t, n)]) < rng.random()
            return "mask = mask", {"mask": mask}, mask


def attention(rng):
    heads, groups, t, n, d, e = _sizes(rng)
    values, dtype = (
        np.random.default_rng(rng.getrandbits(32)),
        rng.choice([F32, F32, F16, bfloat16]),
    )
    shapes = {"q": (heads, t, d), "k": (groups, n, d), "v": (groups, n, e), "seed": (heads, t, e)}
    given = {name: values.standard_normal(x, F32).astype(dtype) for name, x in shapes.items()}
    bias = values.standard_normal([rng.choice([1, size]) for size in (heads, t, n)], F32)
    scale = np.full((rng.choice([1, heads]), 1, 1), 1 / math.sqrt(d), F32)
    options, arguments, seen = _mask(rng, values, heads, t, n)

    body, arguments = "", arguments | {"bias": bias, "scale": scale}
    for name, x in given.items():
        view, stored = rng.choice(_LAYOUTS * 2 + _SLICES)
        body, arguments[name] = f"{body}let {name} = {name}{view} in ", stored(x).copy()
    call = f"nn.attention(q, k, v, {options}, bias = bias, scale = scale)"
    wrt = ["q", "k", "v", "bias", "scale"][: rng.choice([0, 0, 3, 3, 5])]
    if wrt:
        names = ", ".join(wrt)
        call = f"handle (fn({names}) {{ {call} }})({names}) with reverseMode(seed)"
    results, layouts = [f"r{n}" for n in range(1 + len(wrt))], rng.choices(_LAYOUTS, k=1 + len(wrt))
    returned = ", ".join(name + view for name, (view, _) in zip(results, layouts, strict=True))
    pattern = f"({', '.join(results)})" if wrt else "r0"
    body += f"let {pattern} = {call} in ({returned})"

    def expected():
        q, k, v, seed = given.values()
        wanted = zip(layouts, attend(q, k, v, bias, scale, seen, seed), strict=False)
        return [(x, stored) for (_, stored), x in wanted]

    return Case(body, arguments, expected)


def _sizes_of_terms(y, dq=None, dk=None, dv=None, *of_inputs):
    """About how large the terms of each result are. Their errors stay when they cancel."""
    if dv is None:
        return [1]
    d, e, norm = dk.shape[-1], dv.shape[-1], np.linalg.norm(dv)
    of_query, factors = math.sqrt(e / d), zip(of_inputs, (1, d), strict=False)
    inputs = (norm * math.sqrt(factor / x.size) for x, factor in factors)
    return [1, of_query, of_query * np.abs(dv).max(), 1, *inputs]


def compare(got, wanted):
    got = got if isinstance(got, tuple) else (got,)
    tolerance, terms = TOLERANCES[got[0].dtype], _sizes_of_terms(*(x for x, _ in wanted))
    for number, (x, (want, stored), term) in enumerate(zip(got, wanted, terms, strict=True)):
        atol = tolerance * max(np.abs(want).max(), term, 1)
        np.testing.assert_allclose(x.astype(F64), stored(want), 0, atol, err_msg=f"result {number}")


def failures(seed, count, cpu="native"):
    """The kernels take every case, even those where plain products would be faster."""
    with mock.patch.object(select, "_FEW_SCORES", 2**62):
        yield from random_contractions.failures(attention, seed, count, cpu, compare)
