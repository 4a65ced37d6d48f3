"""The errors of values and of first and second derivatives, in each dtype, beside PyTorch's."""

from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import kina
from hard.derivative_cases import ELEMENTWISE, ROWS, WIDTH, Rows, Terms
from hard.jets import Jet
from hard.sweep import ulps

DTYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
CASES = {case.name: case for case in (*ELEMENTWISE, *ROWS)}

_PRELUDE = """import nn in import optim in
let back = fn(f, seed) { fn(x) { let (_, g) = handle f(x) with reverseMode(seed) in g } } in
let along = fn(f, seed) { fn(x) { let (_, t) = handle f(x) with forwardMode(seed) in t } } in
"""
# Each order is a tuple of the ways to get it.
_OF_ELEMENTS = "(f(x), (back(f, 1)(x), along(f, 1)(x)), (back(g, 1)(x), along(g, 1)(x)))"
_OF_ROWS = "(f(x), g(x), (back(g, y)(x), along(g, y)(x)))"


class Errors(NamedTuple):
    """The greatest errors of one order, in ulps."""

    kina: float
    pytorch: float
    ordinary: float
    """Kina's where nothing on the way is out of range, in ulps of the terms that are summed."""


def _export(number, case, T, count):
    if isinstance(case, Rows):
        shape, seed, results = [count // WIDTH, WIDTH], "w[:, :shape(f(x))[1]]", _OF_ROWS
    else:
        shape, seed, results = [count], 1, _OF_ELEMENTS
    parameters = ", ".join(f"{name}: tensor<{T}, {shape}>" for name in "xyw")
    return f"""let case{number} = fn({parameters}) {{
      let f = fn(x) {{ let one = ones({T}, [{WIDTH}]) in {case.source} }} in
      let g = back(f, {seed}) in {results}
    }} in """


@cache
def _library(T, count):
    exports = (_export(n, case, T, count) for n, case in enumerate(CASES.values()))
    return kina.compile_source(_PRELUDE + "".join(exports))


def _scales(limits, count, rng):
    """Powers of two: half of them over all exponents, and half where the functions bend."""
    every = np.linspace(limits.minexp - limits.nmant, limits.maxexp, count // 2, endpoint=False)
    bending = rng.uniform(-6, np.log2(limits.maxexp) + 1, count // 2)
    return np.exp2(np.floor(np.concatenate([every, bending])))


def _arguments(case, T, count):
    """`x`, `y` and `w`. For rows, `w` weighs the results and `y` is the second direction."""
    limits, rng = ml_dtypes.finfo(DTYPES[T]), np.random.default_rng(0)

    def fractions(*shape):
        return rng.uniform(1, 2 - float(limits.eps), shape) * rng.choice([-1, 1], shape)

    if isinstance(case, Rows):
        x, y, w = rng.uniform(-1, 1, (3, count // WIDTH, WIDTH))
        x *= _scales(limits, len(x), rng)[:, None]
    else:
        x, y, w = (_scales(limits, count, rng) * fractions(count) for _ in range(3))
        y = rng.permutation(y)
    return [each.astype(DTYPES[T]) for each in (x, y, w)]


def _by_pytorch(case, x, y, w):
    dtype = getattr(torch, x.dtype.name)
    x, y, w = (torch.tensor(each.astype(np.float64)).to(dtype) for each in (x, y, w))
    names = {"torch": torch, "F": torch.nn.functional, "x": x.requires_grad_(), "y": y}
    orders = [eval(case.peer, names)]
    seeds = (w[:, : orders[0].shape[1]], y) if isinstance(case, Rows) else (1, 1)
    for seed in seeds:
        total = (orders[-1] * seed).sum() + (x * 0).sum()
        orders += torch.autograd.grad(total, x, create_graph=True)
    return [each.detach().double().numpy() for each in orders]


def _of_rows(case, x, y, w):
    """The value, the weighted gradient, and its derivative along `y`."""

    def weighted(direction):
        result = case.reference(Jet(x, direction + 0 * x, 0 * x))
        return (result * w[:, : result.value.shape[1]]).sum()

    axes = np.eye(WIDTH)
    first = np.hstack([weighted(axis).first for axis in axes])
    second = np.hstack([weighted(y + axis).second - weighted(y - axis).second for axis in axes]) / 4
    return case.reference(Jet(x, 0 * x, 0 * x)).value, first, second


def _references(case, x, y, w, limits):
    """For each order: the truth, what ulps are counted in, and that size for ordinary errors.

    The last is NaN where an argument or a result so far is near the ends of the range of the type
    that the work is done in.
    """
    work = np.finfo(np.float64 if limits.bits == 64 else np.float32)

    def is_ordinary(v):
        return (v == 0) | ((abs(v) > work.tiny / work.eps) & (abs(v) < work.max / 8))

    if isinstance(case, Rows):
        # The second derivative of a norm passes through the fifth power of the size of the row.
        largest = abs(x).max(-1, keepdims=True)
        ordinary = is_ordinary(largest if case.is_softmax else largest * np.fmax(largest, 1) ** 5)
        for want in _of_rows(case, x, y, w):
            size = np.fmax(abs(want).max(-1, keepdims=True), case.is_softmax)
            yield want, size, np.where(ordinary, size, np.nan)
        return
    ordinary = is_ordinary(x) & is_ordinary(y)
    orders = [r if isinstance(r, Terms) else Terms(r, r) for r in case.reference(x, y)]
    for want, terms in orders:
        # The logarithm of a negative number has no derivative either.
        want = np.where(np.isnan(orders[0].value), np.nan, want + 0 * x)
        ordinary = ordinary & is_ordinary(want)
        yield want, want, np.where(ordinary, terms * case.magnification(x), np.nan)


def measure(name, T, count):
    """The `Errors` of the value and of both derivatives, over `count` numbers."""
    case, limits = CASES[name], ml_dtypes.finfo(DTYPES[T])
    arguments = _arguments(case, T, count)
    ours = _library(T, count)[f"case{list(CASES).index(name)}"](*arguments)
    theirs = _by_pytorch(case, *arguments)
    exact = [each.astype(np.float64).astype(np.longdouble) for each in arguments]

    def worst(ways, want, size):
        counted = (abs(want) <= float(limits.max)) & ~np.isnan(size)
        assert counted.sum() > want.size / 10
        ways = ways if isinstance(ways, tuple) else (ways,)
        errors = (ulps(got.astype(np.float64), want, limits, size) for got in ways)
        return max(float(each[counted].max()) for each in errors)

    with np.errstate(all="ignore"):
        orders = zip(ours, theirs, _references(case, *exact, limits), strict=True)
        return [
            Errors(worst(got, want, size), worst(peer, want, size), worst(got, want, ordinary))
            for got, peer, (want, size, ordinary) in orders
        ]


def ordinary_limit(name, T):
    """The most that `Errors.ordinary` may be."""
    if T in ("F16", "BF16"):
        return 1.01
    return 16 if isinstance(CASES[name], Rows) else 6
