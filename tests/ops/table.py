"""One record for each built-in, from which `test_table.py` makes all of its cases."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import lshift, rshift
from typing import NamedTuple

import numpy as np
from scipy import special

FLOATS = ("F16", "BF16", "F32", "F64")
INTEGERS = ("I8", "I32", "I64", "U8", "U32")
NUMERIC = FLOATS + INTEGERS
ALL = (*NUMERIC, "Bool")
SOME = ("F32", "U8", "Bool")
"""Enough for a built-in that only moves elements, with ops that are tried in every dtype."""


class Sample(NamedTuple):
    """An argument: of the dtype under test, an I32 index `below` a limit, or a Bool mask."""

    shape: tuple[int, ...] = (3, 5)
    positive: bool = False
    below: int | None = None
    mask: bool = False


@dataclass
class Op:
    """`source` is Kina, in which `T` is the dtype. `reference` gets floats as F64."""

    source: str
    reference: Callable
    dtypes: tuple[str, ...]
    arguments: dict[str, Sample]
    ulps: int = 0
    elementwise: bool = False
    """Whether any value of the dtype may be passed, and so the edge values are tried."""
    differentiable: bool = True


def op(source, reference, dtypes=ALL, ulps=0, differentiable=True, **arguments):
    return Op(source, reference, dtypes, arguments or {"x": X}, ulps, False, differentiable)


def each(source, reference, dtypes=FLOATS, ulps=0, differentiable=True, **arguments):
    return Op(source, reference, dtypes, arguments or {"x": X}, ulps, True, differentiable)


def pair(source, reference, dtypes=NUMERIC, **options):
    return each(source, reference, dtypes, **{"x": X, "y": X, **options})


def on_integers(function):
    """Applies `function(a, b, bits)` to Python's integers, and wraps the result."""

    def apply(x, y):
        bits = 8 * x.itemsize
        exact = [function(a, b, bits) for a, b in zip(x.flat, y.flat, strict=True)]
        return np.array([n % 2**bits for n in exact], np.uint64).astype(x.dtype).reshape(x.shape)

    return apply


def quotient(a, b):
    a, b = int(a), int(b)
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def shift(a, count, bits):
    return int(a), int(count) if 0 <= count < bits else bits


def to_integer(dtype):
    limits = np.iinfo(dtype)

    def saturate(number):
        return 0 if math.isnan(number) else int(min(max(float(number), limits.min), limits.max))

    return lambda x: np.vectorize(saturate, [dtype])(x) if x.dtype.kind == "f" else x.astype(dtype)


def total_dtype(x):
    return np.int32 if x.itemsize == 1 else x.dtype


def scattered(table, i, updates):
    table = table.copy()
    np.add.at(table, i, updates)
    return table


def overwritten(table, i, updates):
    table = table.copy()
    for position in np.ndindex(i.shape):
        table[i[position]] = updates[position]
    return table


def updated(x, start, y):
    x = x.copy()
    x[:, start : start + y.shape[1]] = y
    return x


def sliding(x, size, stride, dilation):
    """Windows along axis 1."""
    starts = range(0, x.shape[1] - (size - 1) * dilation, stride)
    return np.stack([x[:, start::dilation][:, :size] for start in starts], 1)


X, POSITIVE, CUBE, MASK = Sample(), Sample(positive=True), Sample((2, 3, 4)), Sample(mask=True)
FIXED = {"differentiable": False}

OPS = {
    # Make
    "full": op("full(T, [3, 5], 3)", lambda x: np.full_like(x, 3), NUMERIC, **FIXED),
    "zeros": op("zeros(T, [3, 5])", np.zeros_like, **FIXED),
    "ones": op("ones(T, [3, 5])", np.ones_like, **FIXED),
    "zeros_like": op("zeros_like(x)", np.zeros_like),
    "ones_like": op("ones_like(x)", np.ones_like),
    "iota": op("iota(T, [3, 5], -1)", lambda x: np.indices(x.shape, x.dtype)[1], NUMERIC, **FIXED),
    "constant": op(
        "constant(T, [[1, 2], [3, 4]])",
        lambda x: np.array([[1, 2], [3, 4]], x.dtype),
        NUMERIC,
        **FIXED,
    ),
    "eye": op("eye(T, 3)", lambda x: np.eye(3, dtype=x.dtype), SOME, **FIXED),
    "linspace": op(
        "linspace(T, x, 2, 7)", lambda x: np.linspace(x, 2, 7), ("BF16", "F64"), x=Sample(())
    ),
    # Arithmetic
    "add": pair("x + y", np.add),
    "sub": pair("x - y", np.subtract),
    "mul": pair("x * y", np.multiply),
    "div": pair("x / y", np.divide, FLOATS),
    "rem": pair("x % y", np.fmod, FLOATS),
    "integer_div": pair("x / y", on_integers(lambda a, b, _: quotient(a, b)), INTEGERS),
    "integer_rem": pair(
        "x % y", on_integers(lambda a, b, _: int(a) - quotient(a, b) * int(b)), INTEGERS
    ),
    "div_by_row": op("x / y.broadcast([3, 5])", np.divide, FLOATS, x=X, y=Sample((3, 1))),
    "div_by_number": each("x / 3", lambda x: x / 3),
    "neg": each("-x", np.negative, NUMERIC),
    "abs": each("abs(x)", np.abs, NUMERIC),
    "sign": each("sign(x)", lambda x: np.where(x == 0, x, np.sign(x)), NUMERIC),
    "maximum": pair("maximum(x, y)", np.maximum),
    "minimum": pair("minimum(x, y)", np.minimum),
    "clip": op("clip(x, y, 1)", lambda x, y: np.clip(x, y, 1), ("F32", "I32"), x=X, y=X),
    # Floating
    "pow": pair("pow(x, y)", np.float_power, FLOATS, ulps=4, x=POSITIVE),
    "pow_of_number": each("pow(x, 3)", lambda x: x**3, ulps=4),
    "sqrt": each("sqrt(x)", np.sqrt, x=POSITIVE),
    "rsqrt": each("rsqrt(x)", lambda x: 1 / np.sqrt(x), ulps=4, x=POSITIVE),
    "exp": each("exp(x)", np.exp, ulps=4),
    "expm1": each("expm1(x)", np.expm1, ulps=4),
    "log": each("log(x)", np.log, ulps=4, x=POSITIVE),
    "log1p": each("log1p(x)", np.log1p, ulps=4, x=POSITIVE),
    "log2": each("log2(x)", np.log2, ulps=4, x=POSITIVE),
    "sin": each("sin(x)", np.sin, ulps=4),
    "cos": each("cos(x)", np.cos, ulps=4),
    "tan": each("tan(x / 4)", lambda x: np.tan(x / 4), ulps=4),
    "atan2": pair("atan2(x, y)", np.arctan2, FLOATS, ulps=4, y=POSITIVE),
    "asin": each("asin(x / 4)", lambda x: np.arcsin(x / 4), ulps=4),
    "acos": each("acos(x / 4)", lambda x: np.arccos(x / 4), ulps=4),
    "atan": each("atan(x)", np.arctan, ulps=4),
    "sinh": each("sinh(x)", np.sinh, ulps=4),
    "cosh": each("cosh(x)", np.cosh, ulps=4),
    "tanh": each("tanh(x)", np.tanh, ulps=4),
    "erf": each("erf(x)", np.vectorize(math.erf), ulps=4),
    "erfc": each("erfc(x)", special.erfc, ulps=4),
    "lgamma": op("lgamma(x)", special.gammaln, ("BF16", "F64"), 8, x=POSITIVE),
    "sigmoid": each("sigmoid(x)", lambda x: 1 / (1 + np.exp(-x)), ulps=4),
    "floor": each("floor(x)", np.floor),
    "ceil": each("ceil(x)", np.ceil),
    "round": each("round(x)", np.rint),
    "round_ties": op("round(floor(x * 2) + 0.5)", lambda x: np.rint(np.floor(x * 2) + 0.5), FLOATS),
    # Logic
    "eq": pair("x == y", np.equal, ALL, **FIXED),
    "ne": pair("x != y", np.not_equal, ALL, **FIXED),
    "lt": pair("x < y", np.less, **FIXED),
    "le": pair("x <= y", np.less_equal, **FIXED),
    "gt": pair("x > y", np.greater, **FIXED),
    "ge": pair("x >= y", np.greater_equal, **FIXED),
    "and": pair("x && y", np.logical_and, ("Bool",)),
    "or": pair("x || y", np.logical_or, ("Bool",)),
    "not": each("!x", np.logical_not, ("Bool",)),
    "isnan": each("isnan(x)", np.isnan, NUMERIC, **FIXED),
    "isfinite": each("isfinite(x)", np.isfinite, NUMERIC, **FIXED),
    "where": op("where(c, x, y)", lambda c, x, y: np.where(c, x, y), c=MASK, x=X, y=X),
    # Bits
    "bit_and": pair("bit_and(x, y)", np.bitwise_and, INTEGERS),
    "bit_or": pair("bit_or(x, y)", np.bitwise_or, INTEGERS),
    "bit_xor": pair("bit_xor(x, y)", np.bitwise_xor, INTEGERS),
    "shift_left": pair("shift_left(x, y)", on_integers(lambda *a: lshift(*shift(*a))), INTEGERS),
    "shift_right": pair("shift_right(x, y)", on_integers(lambda *a: rshift(*shift(*a))), INTEGERS),
    # Convert
    "cast_to_f64": each("x.cast(F64)", lambda x: x.astype(np.float64), ALL),
    "cast_to_f16": each("x.cast(F16)", lambda x: x.astype(np.float16), ALL, **FIXED),
    "cast_to_i8": each("x.cast(I8)", to_integer(np.int8), ALL, **FIXED),
    "cast_to_u8": each("x.cast(U8)", to_integer(np.uint8), ALL, **FIXED),
    "cast_to_i32": each("x.cast(I32)", to_integer(np.int32), ALL, **FIXED),
    "cast_to_i64": each("x.cast(I64)", to_integer(np.int64), ALL, **FIXED),
    "cast_to_u32": each("x.cast(U32)", to_integer(np.uint32), ALL, **FIXED),
    "cast_to_bool": each("x.cast(Bool)", lambda x: x != 0, ALL, **FIXED),
    "to": op("x.to(@host)", lambda x: x),
    "stop_gradient": op("stop_gradient(x)", lambda x: x, **FIXED),
    # Shape
    "broadcast": op(
        "x.broadcast([2, 3, 4])", lambda x: np.broadcast_to(x, (2, 3, 4)), x=Sample((3, 1))
    ),
    "reshape": op("x.reshape([5, -1])", lambda x: x.reshape(5, 3)),
    "transpose": op("x.transpose([1, 2, 0])", lambda x: x.transpose(1, 2, 0), x=CUBE),
    "concat": op(
        "concat((x, y, x), -1)", lambda x, y: np.concatenate([x, y, x], -1), x=X, y=Sample((3, 2))
    ),
    "stack": op("stack((x, y), 1)", lambda x, y: np.stack([x, y], 1), SOME, x=X, y=X),
    # Along an axis
    "flip": op("flip(x, [0, 2])", lambda x: x[::-1, :, ::-1], x=CUBE),
    "pad": op(
        "pad(x, 1, 2, 1, y)",
        lambda x, y: np.pad(x, [(0, 0), (2, 1)], constant_values=y),
        SOME,
        x=X,
        y=Sample(()),
    ),
    **{
        f"pad_{mode}_{before}": op(
            f'pad(x, 1, {before}, 1, mode = "{mode}")',
            partial(np.pad, pad_width=[(0, 0), (before, 1)], mode=mode),
            ("F32", "Bool"),
        )
        for mode, before in [("edge", 2), ("reflect", 4), ("reflect", 11), ("wrap", 5), ("wrap", 6)]
    },
    "roll": op("roll(x, -7, 1)", lambda x: np.roll(x, -7, 1), SOME),
    "roll_by": op(
        "roll(x, i - 9, 1)", lambda x, i: np.roll(x, i - 9, 1), SOME, x=X, i=Sample((), below=20)
    ),
    "cumprod": op(
        "cumprod(x, 1)", lambda x: x.cumprod(1, total_dtype(x)), ("BF16", "F32", "I8"), 4
    ),
    "windows": op("windows(x, 1, 3, 2)", lambda x: sliding(x, 3, 2, 1), x=Sample((2, 8, 2))),
    "dilated_windows": op(
        "windows(x, 1, 2, 1, 3)", lambda x: sliding(x, 2, 1, 3), SOME, x=Sample((2, 8))
    ),
    "cumsum": op("cumsum(x, 1)", lambda x: x.cumsum(1, total_dtype(x)), NUMERIC),
    "sort": op("sort(x)", np.sort, NUMERIC),
    "argsort": op(
        "argsort(x, 0, descending = true)",
        lambda x: (2 - x[::-1].argsort(0, stable=True)[::-1]).astype(np.int32),
        NUMERIC,
        **FIXED,
    ),
    # Slice and index
    "subscripts": op("x[-1, none, ::2, 1:]", lambda x: x[-1, None, ::2, 1:], SOME, x=CUBE),
    "slice": op("x.slice(1, 1, 3)", lambda x: x[:, 1:4]),
    "slice_at": op("x.slice(1, i, 2)", lambda x, i: x[:, i : i + 2], x=X, i=Sample((), below=4)),
    "slice_of_a_temporary": op(
        "-(-x).slice(1, i, 2)", lambda x, i: x[:, i : i + 2], NUMERIC, x=X, i=Sample((), below=4)
    ),
    "update_slice": op(
        "x.update_slice(1, i, y)", updated, x=X, i=Sample((), below=4), y=Sample((3, 2))
    ),
    "gather": op("x.gather(i)", lambda x, i: x[i], x=X, i=Sample((2, 2), below=3)),
    "gather_inner": op(
        "x.gather(i, 1)", lambda x, i: x[:, i], SOME, x=CUBE, i=Sample((2,), below=3)
    ),
    "gather_last": op("x[:, i]", lambda x, i: x[:, i], SOME, x=X, i=Sample((2, 3), below=5)),
    "scatter_add": op(
        "x.scatter_add(i, y)", scattered, NUMERIC, 4, x=X, i=Sample((4,), below=3), y=Sample((4, 5))
    ),
    "scatter": op(
        "x.scatter(i, y)", overwritten, SOME, x=X, i=Sample((2, 2), below=3), y=Sample((2, 2, 5))
    ),
    "take_few": op(
        "x.take_along_axis(i, -1)",
        lambda x, i: np.take_along_axis(x, i, -1),
        x=X,
        i=Sample((3, 2), below=5),
    ),
    "take_many": op(
        "x.take_along_axis(i, 1)",
        lambda x, i: np.take_along_axis(x, i, 1),
        x=CUBE,
        i=Sample((2, 6, 4), below=3),
    ),
    # Reduce and contract
    "sum": op("sum(x, [0, 2])", lambda x: x.sum((0, 2), total_dtype(x)), NUMERIC, x=CUBE),
    "mean": op("mean(x, 1, keepdims = true)", lambda x: x.mean(1, keepdims=True), FLOATS, 2),
    "max": op("max(x, 1)", lambda x: x.max(1), NUMERIC, x=CUBE),
    "min": op("min(x)", np.min, NUMERIC),
    "argmax": op("argmax(x, 0)", lambda x: x.argmax(0).astype(np.int32), NUMERIC, **FIXED),
    "argmin": op("argmin(x, 1)", lambda x: x.argmin(1).astype(np.int32), NUMERIC, **FIXED),
    "prod": op("prod(x, 1)", lambda x: x.prod(1, total_dtype(x)), ("BF16", "F32", "I8"), 4),
    "any": op("any(x, 0)", lambda x: x.any(0), ("Bool",)),
    "all": op("all(x, 0)", lambda x: x.all(0), ("Bool",)),
    "einsum": op(
        'einsum("bij,bkj->kbi", x, y)',
        lambda x, y: np.einsum("bij,bkj->kbi", x, y),
        ("F32", "I32"),
        x=CUBE,
        y=Sample((2, 2, 4)),
    ),
    "matmul": op("matmul(x, y)", np.matmul, (*FLOATS, "I32"), x=CUBE, y=Sample((4, 5))),
    "batched_matmul": op(
        "matmul(x, y.transpose())", lambda x, y: x @ y.mT, FLOATS, x=CUBE, y=Sample((2, 2, 4))
    ),
    # Loop and branch
    "fold": op(
        "fold(fn(c, row) { row - c }, y, x)",
        lambda x, y: x[2] - (x[1] - (x[0] - y)),
        NUMERIC,
        4,
        x=X,
        y=Sample((5,)),
    ),
    "scan": op(
        "let (_, ys) = scan(fn(c, row) { (row, c) }, y, x) in ys",
        lambda x, y: np.stack([y, x[0], x[1]]),
        x=X,
        y=Sample((5,)),
    ),
    "if": op(
        "if x[0, 0] > x[0, 1] then x * x else -x",
        lambda x: x * x if x[0, 0] > x[0, 1] else -x,
        ("F32", "I32"),
    ),
    "while_loop": op(
        "while_loop(fn(c) { max(c) > 0 }, fn(c) { c - 1 }, x)",
        lambda x: x - np.ceil(x.max()).astype(x.dtype),
        ("F32", "BF16", "I32"),
        **FIXED,
    ),
    # Transform
    "map": op("map(fn(row) { row * y }, x)", np.multiply, ("F32", "I32"), x=X, y=Sample((5,))),
    "checkpoint": op("checkpoint(fn(x) { x * x })(x)", np.square, ("F32", "BF16")),
    "custom_jvp": op("custom_jvp(exp, fn(x, y, dx) { dx * y })(x)", np.exp, ("F32",), 4),
    "custom_vjp": op("custom_vjp(exp, fn(x, y, ct) { ct * y })(x)", np.exp, ("F32",), 4, False),
}
