"""Random layers of an image model, two in a row, at fixed and at run-time sizes.

The first writes inside the padding of the second, and each may have an epilogue. Values are small
whole numbers, so every sum is exact.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from backend.contractions import F32, F64, Case, small
from backend.random_contractions import any_size, convolve
from numpy.lib.stride_tricks import sliding_window_view

_CHANNELS = [3, 5, 8, 16, 24, 32, 40, 64, 72, 96, 128, 200]


class MarkedCase(Case):
    """The images `x` have a run-time count, height and width."""

    def source(self, name):
        _, _, _, channels = shape = self.arguments["x"].shape
        fixed = super().source(name).replace("fn(", "fn<?n, ?h, ?w>(", 1)
        return fixed.replace(str(list(shape)), f"[n, h, w, {channels}]", 1)


class Layer(NamedTuple):
    text: str
    """An expression of `x`."""
    weights: dict[str, np.ndarray]
    apply: Callable[[np.ndarray], np.ndarray]


def _convolved(x, w, stride, padding, dilation, groups):
    axes = zip(x.shape[1:3], w.shape[:2], stride, padding, dilation, strict=True)
    size = [(n + 2 * p - d * (t - 1) - 1) // s + 1 for n, t, s, p, d in axes]
    seed = np.zeros((len(x), *size, w.shape[3]))
    return convolve(x, w, seed, stride, padding, dilation, groups)[0]


def _convolution(rng, name, dtype, inputs, may_transpose=True):
    """Its weights may be stored as PyTorch's are."""
    groups = rng.choice([1, 1, inputs, *(inputs // n for n in (2, 4, 8) if inputs % n == 0)])
    outputs = rng.choice(_CHANNELS) if groups == 1 else inputs * rng.choice([1, 1, 2])
    taps = rng.choice([[1, 1], [3, 3], [3, 3], [1, 5], [7, 2]])
    dilation = [rng.choice([1, 1, 1, 2]) for _ in taps]
    options = {
        "stride": [rng.choice([1, 1, 2]) for _ in taps],
        "padding": [(d * (t - 1) + 1) // 2 for t, d in zip(taps, dilation, strict=True)],
        "dilation": dilation,
        "groups": groups,
    }
    w = np.sign(small(dtype, *taps, inputs // groups, outputs))
    order = rng.choice([[0, 1, 2, 3], [3, 2, 0, 1]] if may_transpose else [[0, 1, 2, 3]])
    weights = f"{name}.transpose({np.argsort(order).tolist()})"
    text = f"nn.conv2d(x, {weights}, {', '.join(f'{key} = {n}' for key, n in options.items())})"
    return Layer(text, {name: w.transpose(order).copy()}, partial(_convolved, w=w, **options))


def _pool(rng, *_):
    size, stride, padding = rng.choice([(2, 2, 1), (3, 2, 1), (3, 1, 1), (8, 3, 4)])
    is_max = size == 3 or rng.random() < 0.5  # a mean of nine is not exact

    def apply(x):
        margins = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
        padded = np.pad(x, margins, constant_values=-np.inf if is_max else 0)
        windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
        return (np.max if is_max else np.mean)(windows, (4, 5))

    return Layer(f"nn.{'max' if is_max else 'avg'}_pool(x, {size}, {stride}, {padding})", {}, apply)


def _with_epilogue(rng, name, layer, x):
    y = layer.apply(x)
    bias, has_residual = small(x.dtype, y.shape[3]), y.shape == x.shape and min(x.shape[1:3]) > 3
    text = (
        f"let y = {layer.text} in clip(y + {name}.broadcast(shape(y)){' + x' * has_residual}, 0, 6)"
    )
    if rng.random() < 0.25:
        return layer.text, layer.weights, y
    return text, {**layer.weights, name: bias}, np.clip(y + bias + (x if has_residual else 0), 0, 6)


def layers(rng):
    dtype, sizes = rng.choice([F32, F32, F32, F64]), [any_size(rng, most) for most in (3, 40, 40)]
    x = small(dtype, *sizes, rng.choice(_CHANNELS))
    arguments, body = {"x": x}, ""
    for number in range(2):
        layer = rng.choice([_convolution] * 3 + [_pool])(rng, f"w{number}", dtype, x.shape[3])
        text, weights, x = _with_epilogue(rng, f"b{number}", layer, x)
        arguments, body = arguments | weights, f"{body}let x = ({text}) in "
    return rng.choice([Case, MarkedCase])(body + "x", arguments, lambda: x)


def gradients(rng):
    """Of one convolution, with a seed that depends on the sign of each result."""
    x = small(F32, *(any_size(rng, most) for most in (3, 40, 40)), rng.choice(_CHANNELS))
    layer = _convolution(rng, "k", F32, x.shape[3], may_transpose=False)
    seed = np.where(layer.apply(x) > 0, 1, -2)
    loss = f"fn(x, k) {{ let y = {layer.text} in where(y > 0, y, -2 * y) }}"
    body = f"let (_, g, h) = handle ({loss})(x, k) with reverseMode in (g, h)"
    want = convolve(x, seed=seed, **layer.apply.keywords)[1:]
    return rng.choice([Case, MarkedCase])(body, {"x": x, **layer.weights}, lambda: want)
