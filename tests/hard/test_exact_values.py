"""Integer traps, kinks, odd layouts and long sums, against values that owe nothing to Kina."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from kit import NAMES, f32, inf, nan, run, same, signature

import kina

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def truncated(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# On Python's own integers, which never overflow. `bits` is the width.
INTEGER_OPS = {
    "x / y": lambda x, y, bits: truncated(x, y),
    "x % y": lambda x, y, bits: x - truncated(x, y) * y,
    "x * y - -x": lambda x, y, bits: x * y + x,
    "abs(x)": lambda x, y, bits: abs(x),
    "sign(x)": lambda x, y, bits: (x > 0) - (x < 0),
    "maximum(x, y)": lambda x, y, bits: max(x, y),
    "shift_left(x, y)": lambda x, y, bits: x << y if 0 <= y < bits else 0,
    "shift_right(x, y)": lambda x, y, bits: x >> (y if 0 <= y < bits else bits),
    "x / 0 + x % 0": lambda x, y, bits: x,
    "x / x": lambda x, y, bits: int(x != 0),
}


def wrapped(numbers, dtype):
    return np.array([number % 2**64 for number in numbers], np.uint64).astype(dtype)


def test_integer_ops_on_every_pair_of_edges():
    edges = [0, 1, -1, 2, -7, 31, 32, 63, 64, 2**31, 2**31 - 1, 2**63, 2**63 - 1]
    arguments, want = {}, {}
    for dtype in map(np.dtype, (np.int32, np.int64, np.uint32)):
        x, y = (wrapped(side, dtype) for side in zip(*itertools.product(edges, edges), strict=True))
        pairs = list(zip(x.tolist(), y.tolist(), strict=True))
        arguments[dtype.name] = x, y
        want[dtype.name] = tuple(
            wrapped([op(*pair, 8 * dtype.itemsize) for pair in pairs], dtype)
            for op in INTEGER_OPS.values()
        )
    fields = ", ".join(f"{name}: ops({name})" for name in arguments)
    ops = f"let ops = fn((x, y)) {{ ({', '.join(INTEGER_OPS)}) }} in"
    same(run(f"{{{fields}}}", ops, **arguments), want)


def test_casts_to_integers_saturate():
    def saturated(x, limits):
        return 0 if math.isnan(x) else int(min(max(x, limits.min), limits.max))

    edges = [nan, inf, 0.9, 1.9, 6e4, 2**31 - 128, 2**31, 2**32, 2**63 - 2**39, 2**63, 1e30]
    with np.errstate(over="ignore"):
        xs = tuple(np.array([*edges, *(-x for x in edges)]).astype(dtype) for dtype in FLOATS)
    targets = [np.dtype(to) for to in (np.int32, np.int64, np.uint32)]
    casts = ", ".join(f"x.cast({NAMES[to.name]})" for to in targets)
    want = tuple(
        tuple(np.array([saturated(float(v), np.iinfo(to)) for v in x], to) for to in targets)
        for x in xs
    )
    same(run(f"tree_map(fn(x) {{ ({casts}) }}, xs)", xs=xs), want)


KINKS = [
    ("min(x)", [1, 1, 1, 1, 2], [0.25, 0.25, 0.25, 0.25, 0]),
    ("max(x, 0)", [[1, 2], [1, 0]], [[0.5, 1], [0.5, 0]]),
    ("max(x)", [-inf, -inf], [0.5, 0.5]),
    ("maximum(x, x) + minimum(x, 1)", [0, 1, 2], [2, 1.5, 1]),
    ("abs(x) + nn.relu(x)", [-1, -0.0, 0, 1], [-1, 0, 0, 2]),
    ("floor(x) + ceil(x) + sign(x) + x % 2", [-2, 0, 0.5], [1, 1, 1]),
    ("pow(x, 0) + pow(x, 1) + pow(x, 2) + pow(x, zeros_like(x))", [0, -1], [1, -1]),
    ("pow(zeros_like(x), x)", [0.5, 1, 2], [0, 0, 0]),
    ("sigmoid(x) + tanh(x) + erf(x)", [-1000, 1000], [0, 0]),
    ("sqrt(x) + log(x)", [0], [inf]),
    ("x * stop_gradient(x) + x.cast(I32).cast(dtype(x))", [3], [3]),
    ("if sum(x) > 0 then log(x) else x * 2", [0, -1], [2, 2]),
]


def test_both_modes_agree_at_kinks_in_every_floating_type():
    lines = ["import nn in"]
    for number, (body, x, _) in enumerate(KINKS):
        points = tuple(np.array(x).astype(dtype) for dtype in FLOATS)
        lines.append(
            f"let kink{number} = fn({signature({'xs': points})}) {{ tree_map(fn(x) {{"
            f" let f = fn(x) {{ sum({body}) }} in"
            " let (_, gradient) = handle f(x) with reverseMode in"
            " let (_, derivative) = handle f(x) with forwardMode(ones_like(x)) in"
            " (gradient, derivative) }, xs) } in"
        )
    library = kina.compile_source("\n".join(lines))
    for number, (body, x, want) in enumerate(KINKS):
        results = library[f"kink{number}"](tuple(np.array(x).astype(dtype) for dtype in FLOATS))
        for gradient, derivative in results:
            assert (gradient.tolist(), float(derivative)) == (want, np.sum(want)), (
                body,
                derivative.dtype,
            )


def test_the_gradient_of_a_broadcast_is_summed_in_its_own_dtype():
    body = "handle (fn(b) { b.broadcast([70001]).cast(T) })(b) with reverseMode"
    gradients = f"let gradient = fn(b, T) {{ let (_, g) = {body} in g }} in"
    same(run("(gradient(b, F16), gradient(b, BF16))", gradients, b=f32(1)), (f32(70001),) * 2)


def test_half_cotangents_are_scaled_before_they_are_summed():
    bodies = [
        "(x.broadcast([128]) / 128).cast(F32).sum()",
        "fold(fn(c, _) { c + (x / 128).cast(F32) }, zeros(F32, []), zeros(I32, [128]))",
        "fold(fn(c, _) { c + (x / 128).cast(F32) }, zeros(F32, []), range(128))",
    ]
    handled = (f"handle (fn(x) {{ {body} }})(x) with reverseMode(1024)" for body in bodies)
    results = run(f"({', '.join(handled)})", x=np.array(1, np.float16))
    assert [float(gradient) for _, gradient in results] == [1024] * 3


def test_long_sums_of_cotangents_do_not_stall():
    def captured(term):
        return f"fold(fn(c, i) {{ c + {term} }}, zeros(F32, []), indices) / 1000000"

    bodies = [
        "w.gather(indices).mean()",
        "w.take_along_axis(indices, 0).mean()",
        *map(captured, ["w.gather(i)", "w.slice(0, i, 1).sum()", "(w * w).sum() / 2"]),
    ]
    handled = (f"handle (fn(w) {{ {body} }})(w) with reverseMode" for body in bodies)
    results = run(f"({', '.join(handled)})", w=f32([1, 0]), indices=np.zeros(10**6, np.int32))
    for _, gradient in results:
        same(gradient, f32([1, 0]), rtol=1e-6)


def test_long_sums_do_not_stall():
    ones = "full(T, [n, 1], 1) * x.cast(T).broadcast([n, 1])"
    sums = f"let total = fn(x, T, n) {{ sum({ones}).cast(F64) }} in"
    body = "(total(x, F32, pow(2, 25)), total(x, BF16, 4096), total(x, F16, 8192))"
    assert run(body, sums, x=f32(1)) == (2**25, 4096, 8192)


def test_a_scatter_of_half_types_does_not_stall():
    count = "let count = fn(i, T) { scatter_add(zeros(T, [2]), i, ones(T, [4096])).cast(F32) } in"
    counts = run("(count(i, F16), count(i, BF16))", count, i=np.ones(4096, np.int32))
    same(counts, (f32([0, 4096]),) * 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.bool_])
def test_any_layout_of_argument_and_of_result(dtype):
    def layouts():
        size = np.dtype(dtype).itemsize
        values = (np.arange(4 * 72) * 7 % 5).astype(dtype)
        cube, odd = values[:72].reshape(3, 4, 6), np.zeros(72 * size + 1, np.uint8)[1:].view(dtype)
        odd[:] = values[:72]
        yield from (cube, np.asfortranarray(cube), cube[::-1, :, ::-1], odd.reshape(3, 4, 6))
        yield values.reshape(6, 4, 12)[1::2, :, 3:9]
        yield values[:72].reshape(4, 3, 6).transpose(1, 0, 2)

    type = f"tensor<{NAMES[np.dtype(dtype).name]}, [3, 4, 6]>"
    rotate = "concat((x.slice(2, 1, 5), x.slice(2, 0, 1)), 2)"
    f = kina.compile_source(f"let f = fn(x: {type}) {{ {rotate} }} in").f
    for x in [*layouts(), np.broadcast_to(next(layouts())[0, 0], (3, 4, 6))]:
        want = np.roll(x, -1, 2)
        for out in [*layouts(), *[x] * x.flags.writeable]:
            same(f(x, out=out), want)
