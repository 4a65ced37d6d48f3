"""What the sweep of derivatives covers, with references that are worked out in long doubles."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit as sigmoid

from hard.sweep import precise_erf, precise_erfc, precise_lgamma

PI, LN2 = 4 * np.arctan(np.longdouble(1)), np.log(np.longdouble(2))
WIDTH = 8
"""The length of a row."""


class Elementwise(NamedTuple):
    """A function of `x`. Any second argument is `y`, and is held fixed."""

    source: str
    peer: str
    """The same in PyTorch, where `F` is `torch.nn.functional`."""
    reference: Callable
    """The value and two derivatives. One that is a sum whose terms may cancel is `Terms`."""
    magnification: Callable = lambda x: 1
    """By how much the function magnifies the rounding of an argument that it works out."""

    @property
    def name(self):
        return self.source


class Terms(NamedTuple):
    """A value that is a sum, and the size of the largest term in it."""

    value: np.ndarray
    size: np.ndarray


def _sum(*terms):
    return Terms(sum(terms), np.max(np.abs(terms), 0))


def _bell(x):
    return sigmoid(x) * sigmoid(-x)


def _tanh(x, y):
    t, first = np.tanh(x), 4 * _bell(2 * x)
    return t, Terms(first, 1), Terms(-2 * t * first, 2 * t)


def _erf(x, y):
    first = 2 / np.sqrt(PI) * np.exp(-x * x)
    return precise_erf(x), first, -2 * x * first


def _erfc(x, y):
    return precise_erfc(x), *(-each for each in _erf(x, y)[1:])


def _arcsine(value, x, sign):
    rest = (1 - x) * (1 + x)
    return value, sign * rest**-0.5, sign * x * rest**-1.5


def _lgamma(x, y):
    """The derivatives are sums of 100 terms, and the Euler-Maclaurin formula for the rest."""
    steps, z = 1 / (abs(x)[:, None] + np.arange(100)), abs(x) + 100
    first = np.log(z) - 1 / (2 * z) - 1 / (12 * z**2) + 1 / (120 * z**4) - 1 / (252 * z**6)
    second = 1 / z + 1 / (2 * z**2) + 1 / (6 * z**3) - 1 / (30 * z**5) + 1 / (42 * z**7)
    first, second = first + 1 / (240 * z**8) - steps.sum(1), second + (steps * steps).sum(1)
    return precise_lgamma(abs(x)), Terms(first * np.sign(x), np.fmax(abs(first), 4)), second


def _power(x, y):
    return x**y, y * x ** (y - 1), y * (y - 1) * x ** (y - 2)


def _atan2(x, y, sign):
    value = np.arctan2(x, y) if sign > 0 else np.arctan2(y, x)
    return value, sign * y / (x * x + y * y), -2 * sign * x * y / (x * x + y * y) ** 2


def _gated(x, u, du, ddu):
    """`x * sigmoid(u)`, given the derivatives of `u`."""
    second = [_bell(u) * term for term in (2 * du, x * ddu, -x * du * du * np.tanh(u / 2))]
    return x * sigmoid(u), _sum(sigmoid(u), x * _bell(u) * du), _sum(*second)


def _gelu(x, y):
    scale, cubic = 2 * np.sqrt(2 / PI), np.longdouble("0.044715")
    return _gated(x, *(scale * u for u in (x + cubic * x**3, 1 + 3 * cubic * x**2, 6 * cubic * x)))


def _exact_gelu(x, y):
    gate = precise_erfc(-x / np.sqrt(np.longdouble(2))) / 2
    density = np.exp(-x * x / 2) / np.sqrt(2 * PI)
    return x * gate, _sum(gate, x * density), _sum(2 * density, -x * x * density)


def _unary(name, reference):
    return Elementwise(f"{name}(x)", f"x.{name}()", lambda x, y: reference(x))


def _power_of(n):
    return Elementwise(f"pow(x, {n})", f"x ** {n}", lambda x, y: _power(x, n))


ELEMENTWISE = [
    _unary("abs", lambda x: (abs(x), np.sign(x), 0)),
    _unary("sqrt", lambda x: _power(x, 0.5)),
    _unary("rsqrt", lambda x: _power(x, -0.5)),
    _unary("exp", lambda x: (np.exp(x), np.exp(x), np.exp(x))),
    _unary("expm1", lambda x: (np.expm1(x), np.exp(x), np.exp(x))),
    _unary("log", lambda x: (np.log(x), 1 / x, -1 / x**2)),
    _unary("log1p", lambda x: (np.log1p(x), 1 / (1 + x), -1 / (1 + x) ** 2)),
    _unary("log2", lambda x: (np.log2(x), 1 / x / LN2, -1 / x**2 / LN2)),
    _unary("asin", lambda x: _arcsine(np.arcsin(x), x, 1)),
    _unary("acos", lambda x: _arcsine(np.arccos(x), x, -1)),
    _unary("atan", lambda x: _atan2(x, 1, 1)),
    _unary("sinh", lambda x: (np.sinh(x), np.cosh(x), np.sinh(x))),
    _unary("cosh", lambda x: (np.cosh(x), np.sinh(x), np.cosh(x))),
    _unary("sin", lambda x: (np.sin(x), np.cos(x), -np.sin(x))),
    _unary("cos", lambda x: (np.cos(x), -np.sin(x), -np.cos(x))),
    _unary("tan", lambda x: (np.tan(x), np.cos(x) ** -2, 2 * np.tan(x) * np.cos(x) ** -2)),
    _unary("sigmoid", lambda x: (sigmoid(x), _bell(x), -_bell(x) * np.tanh(x / 2))),
    Elementwise("tanh(x)", "x.tanh()", _tanh),
    Elementwise("erf(x)", "x.erf()", _erf, lambda x: 1 + x * x),
    Elementwise("erfc(x)", "x.erfc()", _erfc, lambda x: 1 + x * x),
    Elementwise("lgamma(abs(x))", "x.abs().lgamma()", _lgamma),
    Elementwise("x * y", "x * y", lambda x, y: (x * y, y, 0)),
    Elementwise("x / y", "x / y", lambda x, y: (x / y, 1 / y, 0)),
    Elementwise("y / x", "y / x", lambda x, y: (y / x, -y / x**2, 2 * y / x**3)),
    Elementwise("y % x", "y.fmod(x)", lambda x, y: (np.fmod(y, x), (np.fmod(y, x) - y) / x, 0)),
    Elementwise(
        "maximum(x, y)", "x.maximum(y)", lambda x, y: (np.fmax(x, y), (np.sign(x - y) + 1) / 2, 0)
    ),
    Elementwise("atan2(x, y)", "x.atan2(y)", lambda x, y: _atan2(x, y, 1)),
    Elementwise("atan2(y, x)", "y.atan2(x)", lambda x, y: _atan2(x, y, -1)),
    Elementwise("pow(x, y)", "x ** y", _power),
    Elementwise("pow(y, x)", "y ** x", lambda x, y: [y**x * np.log(y) ** n for n in range(3)]),
    *map(_power_of, [3, -2, 0.25]),
    Elementwise("nn.relu(x)", "x.relu()", lambda x, y: (np.fmax(x, 0), x > 0, 0)),
    Elementwise("nn.silu(x)", "F.silu(x)", lambda x, y: _gated(x, x, 1, 0)),
    Elementwise("nn.gelu(x)", "F.gelu(x, approximate='tanh')", _gelu, lambda x: 1 + abs(x) ** 3),
    Elementwise("nn.gelu(x, exact = true)", "F.gelu(x)", _exact_gelu, lambda x: 1 + x * x),
]


class Rows(NamedTuple):
    """A function of each row of the matrix `x`. `one` is a row of ones."""

    source: str
    peer: str
    reference: Callable
    """From a jet to a jet."""
    is_softmax: bool = True
    """Whether its derivatives are differences of probabilities, and so of terms as large as 1."""

    @property
    def name(self):
        return re.search(r"(nn|optim)\.\w+", self.source)[0]


def _shifted(x):
    return x - x.value.max(-1, keepdims=True)


def _log_softmax(x):
    return _shifted(x) - _shifted(x).exp().sum().log()


def _normalised(x, eps):
    return x * ((x * x).mean() + np.longdouble(eps)) ** -0.5


def _layer_norm(x):
    return _normalised(x - x.mean(), "1e-5")


def _first(x):
    return x.linear(lambda part: part[:, :1])


def _rotated(x):
    angles = 3 * np.longdouble(10000) ** (-np.arange(WIDTH // 2) / np.longdouble(WIDTH // 2))
    turn = np.kron([[0, 1], [-1, 0]], np.diag(np.sin(angles)))
    return x.linear(lambda part: part @ (turn + np.diag(np.tile(np.cos(angles), 2))))


def _clipped(x):
    norm = (x * x).sum() ** 0.5 + np.longdouble("1e-6")
    is_large = norm.value > 1
    return x * ((norm**-1).linear(lambda part: part * is_large) + ~is_large)


ROWS = [
    Rows("nn.softmax(x)", "x.softmax(-1)", lambda x: _log_softmax(x).exp()),
    Rows("nn.log_softmax(x)", "x.log_softmax(-1)", _log_softmax),
    Rows(
        "nn.logsumexp(x)[:, none]",
        "x.logsumexp(-1, True)",
        lambda x: _shifted(x).exp().sum().log() + x.value.max(-1, keepdims=True),
    ),
    Rows(
        "map(fn(row) { nn.cross_entropy(row, zeros(I32, [])) }, x)[:, none]",
        "F.cross_entropy(x, torch.zeros(len(x), dtype=int), reduction='none')[:, None]",
        lambda x: _first(_log_softmax(x)) * -1,
    ),
    Rows("nn.layer_norm(x, one, one * 0)", "F.layer_norm(x, x.shape[1:])", _layer_norm, False),
    Rows(
        "nn.rms_norm(x, one)",
        "F.rms_norm(x, x.shape[1:], eps=1e-6)",
        lambda x: _normalised(x, "1e-6"),
        False,
    ),
    Rows(
        """let one = ones_like(x[:, 0]) in
        let stats = {mean: one, variance: one} in
        let (y, _) = nn.batch_norm(x.transpose(), one, one * 0, stats, true) in y.transpose()""",
        "F.batch_norm(x.T, None, None, training=True).T",
        _layer_norm,
        False,
    ),
    Rows(
        """let (k, square) = (x[:, none, :, none], [shape(x)[0], 1, 8, 8]) in
        let v = (iota(I32, square, 2) == iota(I32, square, 3)).cast(dtype(x)) in
        nn.attention(ones_like(k[:, :, :1]), k, v)[:, 0, 0]""",
        "x.softmax(-1) @ torch.eye(8, dtype=x.dtype)",
        lambda x: _log_softmax(x).exp(),
    ),
    Rows(
        "nn.rotary(x[:, none], full(I32, [1], 3))[:, 0]",
        "x * (a := 3 * 1e4 ** (-torch.arange(4.0).repeat(2) / 4)).cos().to(x.dtype)"
        " + torch.cat((-x[:, 4:], x[:, :4]), 1) * a.sin().to(x.dtype)",
        _rotated,
        False,
    ),
    Rows(
        "nn.avg_pool(x[:, none, :, none], [1, 2], 1)[:, 0, :, 0]",
        "F.avg_pool1d(x[:, None], 2, 1)[:, 0]",
        lambda x: x.linear(lambda part: (part[:, :-1] + part[:, 1:]) / 2),
        False,
    ),
    Rows(
        "map(fn(row) { optim.clip_by_global_norm(row, 1) }, x)",
        "x * (1 / (x.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1)",
        _clipped,
        False,
    ),
]
