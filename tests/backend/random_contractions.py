"""Random products and convolutions of ordinary sizes, and their comparison with NumPy.

Sizes are spread evenly in the logarithm. Values are small whole numbers, so every sum is exact.
"""

import itertools
import math
import os
import random
from unittest import mock

import numpy as np
from backend import contractions
from backend.contractions import F16, F32, F64, PRELUDE, Case, quantised, small, widened
from ml_dtypes import bfloat16

import kina
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.runtime.native import NativeLibrary

LARGEST_SIZE = 2000
MOST_ELEMENTS = LARGEST_SIZE**2
MOST_CONVOLUTION_WORK = 1 << 27


def any_size(rng, most=LARGEST_SIZE):
    return int((most + 1) ** rng.random())


def _matrix(rng, name, dtype, batch, rows, columns):
    """An argument, and a matrix that is some view of it, as an expression and in NumPy."""
    is_transposed = rng.random() < 0.5
    if is_transposed:
        rows, columns = columns, rows
    match rng.choice(["dense"] * 5 + ["padded", "spread", "one row", "shared"]):
        case "dense":
            view = stored = small(dtype, *batch, rows, columns)
        case "padded":
            stored = small(dtype, *batch, rows, columns + 3)
            name, view = f"{name}[..., 3:]", stored[..., 3:]
        case "spread":
            stored = small(dtype, *batch, rows, 2 * columns)
            name, view = f"{name}[..., 1::2]", stored[..., 1::2]
        case layout:
            stored = small(dtype, *((*batch, 1) if layout == "one row" else [rows]), columns)
            view = np.broadcast_to(stored, (*batch, rows, columns))
            name = f"{name}.broadcast({list(view.shape)})"
    return (stored, f"{name}.transpose()", view.mT) if is_transposed else (stored, name, view)


def _plain(rng, batch, m, k, n):
    dtype = rng.choice([F32] * 6 + [F64, F64, np.int32])
    (a, left, x), (b, right, y) = (
        _matrix(rng, name, dtype, batch, *shape) for name, shape in [("a", (m, k)), ("b", (k, n))]
    )
    arguments, bias = {"a": a, "b": b}, small(dtype, n)
    body, finish = rng.choice(
        [("y", lambda y: y)] * 4
        + [
            ("y.transpose()", lambda y: y.mT),
            ("maximum(y + bias.broadcast(shape(y)), 0)", lambda y: np.maximum(y + bias, 0)),
            ("y.cast(F16)", lambda y: y.astype(F16)),
        ]
    )
    arguments |= {"bias": bias} if "bias" in body else {}

    def expected():
        return finish((x.astype(F64) @ y.astype(F64)).astype(dtype))

    return Case(f"let y = {left}.matmul({right}) in {body}", arguments, expected)


def _widened(rng, batch, m, k, n):
    wide, narrow = rng.choice(
        [(F32, [F32, F16, bfloat16, bfloat16, np.int8])] * 4
        + [(F64, [F32, F64]), (np.int32, [np.int8, np.uint8])]
    )
    transposed = rng.choice(["", "a", "b", "ab"])
    return widened(m, k, n, rng.choices(narrow, k=2), transposed, None, batch, wide)


def _quantised(rng, batch, m, k, n):
    codes = rng.choice(["signed", "unsigned", "halves", "neighbours", "offset"])
    block = rng.choice([32, 32, 32, 64, 128])
    k, half = math.ceil(k / block) * block, rng.choice([F16, bfloat16])
    return quantised(m, k, n, codes, block=block, half=half, batch=batch)


def product(rng):
    m, k, n = (any_size(rng) for _ in range(3))
    room = min(MOST_ELEMENTS // max(m * k, k * n, m * n), 40)
    batch = (any_size(rng, room),) if rng.random() < 0.2 else ()
    return rng.choice([_plain] * 6 + [_widened] * 3 + [_quantised])(rng, batch, m, k, n)


def small_product(rng):
    """One with short rows or short sums, which has a kernel of its own."""
    m, k, n = rng.choice([(9, 9, 9), (300, 40, 32), (40, 300, 32), (40, 33, 200)])
    batch = rng.choice([(), (any_size(rng, 60),), (2, 3)])
    return _plain(rng, batch, *(any_size(rng, most) for most in (m, k, n)))


def convolve(x, w, seed, stride, padding, dilation, groups):
    """`nn.conv2d` and its two gradients, one tap at a time. `seed` has the result's shape."""
    margins = [(0, 0), *((each, each) for each in padding), (0, 0)]
    padded = np.pad(x.astype(F64), margins)
    y, dx, dw = np.zeros(seed.shape), np.zeros(padded.shape), np.zeros(w.shape)

    def by_group(array):
        return array.reshape(-1, groups, array.shape[-1] // groups).transpose(1, 0, 2)

    cotangent = by_group(seed.astype(F64))
    for tap in np.ndindex(w.shape[:2]):
        axes = zip(tap, dilation, stride, seed.shape[1:3], strict=True)
        pixels = np.s_[:], *(np.s_[t * d : t * d + (n - 1) * s + 1 : s] for t, d, s, n in axes)
        inputs, weights = by_group(padded[pixels]), by_group(w[tap].astype(F64))
        y += (inputs @ weights).transpose(1, 0, 2).reshape(y.shape)
        dx[pixels] += (cotangent @ weights.mT).transpose(1, 0, 2).reshape(dx[pixels].shape)
        dw[tap] = (inputs.mT @ cotangent).transpose(1, 0, 2).reshape(w.shape[2:])
    inner = np.s_[:], *(np.s_[p : p + n] for p, n in zip(padding, x.shape[1:3], strict=True))
    return tuple(each.astype(x.dtype) for each in (y, dx[inner], dw))


def convolution(rng):
    while True:
        images, height, width, inputs, outputs = map(any_size, [rng] * 5, [8, *[LARGEST_SIZE] * 4])
        groups = rng.choice([1, 1, any_size(rng, 64), inputs])
        each, outputs = math.ceil(inputs / groups), math.ceil(outputs / groups) * groups
        taps, stride, dilation = ([any_size(rng, most) for _ in range(2)] for most in (7, 3, 2))
        padding = [rng.randrange(count) for count in taps]
        axes = zip((height, width), taps, stride, padding, dilation, strict=True)
        size = [(n + 2 * p - d * (t - 1) - 1) // s + 1 for n, t, s, p, d in axes]
        pixels = images * max(height * width, math.prod(size))
        is_small = pixels * max(inputs, outputs) * math.prod(taps) <= MOST_ELEMENTS
        work = pixels * math.prod(taps) * each * outputs
        # A weight's gradient is exact while its terms, each up to 16, add up to less than 2²⁴.
        if min(size) > 0 and is_small and work <= MOST_CONVOLUTION_WORK and pixels < 1 << 20:
            break
    dtype = rng.choice([F32, F32, F32, F64])
    x, w = small(dtype, images, height, width, each * groups), small(dtype, *taps, each, outputs)
    seed = small(dtype, images, *size, outputs)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    call = f"nn.conv2d(x, w, {', '.join(f'{name} = {value}' for name, value in options.items())})"
    body = f"handle (fn(x, w) {{ {call} }})(x, w) with reverseMode(seed)"
    return Case(body, {"x": x, "w": w, "seed": seed}, lambda: convolve(x, w, seed, **options))


def failures(new_case, seed, count, cpu="native", compare=np.testing.assert_equal):
    """Builds that many cases as one library, and gives the source of each that goes wrong."""
    rng = random.Random(seed)
    with mock.patch.object(contractions, "RNG", np.random.default_rng(seed)):
        cases = [new_case(rng) for _ in range(count)]
    source = PRELUDE + "".join(case.source(f"p{number}") for number, case in enumerate(cases))
    with compiling(Request(source, {}, cpu=cpu)) as compilation:
        binary = compilation.build("shared", "export").binary
    # A library settles its thread count at its first call, so each count has a copy of its own.
    copies = {n: kina.Library(NativeLibrary(binary, "sweep", None), "sweep") for n in (1, 2, 3, 7)}
    for (number, case), threads in zip(enumerate(cases), itertools.cycle(copies)):
        try:
            with mock.patch.dict(os.environ, KINA_NUM_THREADS=str(threads)):
                got = copies[threads][f"p{number}"](*case.arguments.values())
            compare(got, case.expected())
        except (AssertionError, kina.RunError) as error:
            yield f"seed {seed}, {threads} threads: {case.source('f')}{error}"
