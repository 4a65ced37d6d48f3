"""Each built-in in each dtype: its value, both modes of AD, and second order."""

import itertools
import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from kit import signature
from ops.oracles import (
    DTYPES,
    assert_near,
    compiled,
    directional,
    gradients,
    interpreted,
    is_float,
    widened,
)
from ops.table import ALL, FLOATS, OPS

TOLERANCE = {"F16": 6e-3, "BF16": 5e-2, "F32": 1e-5, "F64": 1e-5}
CASES = [(name, dtype) for dtype in ALL for name, op in OPS.items() if dtype in op.dtypes]
SMOOTH = [(name, dtype) for name, dtype in CASES if dtype in FLOATS and OPS[name].differentiable]

pytestmark = [
    pytest.mark.parametrize("engine", [interpreted, compiled]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, at the edge values
]


@cache
def arguments(name, dtype):
    """Floats are exact in every dtype, and differ in magnitude, so that none is at a kink."""
    rng = np.random.default_rng(0)
    magnitudes = iter(rng.permutation(np.arange(33, 128, 2) / 64))

    def draw(sample):
        if sample.below:
            return rng.integers(sample.below, size=sample.shape, dtype=np.int32)
        if sample.mask or dtype == "Bool":
            return rng.random(sample.shape) < 0.5
        if dtype not in FLOATS:
            return rng.integers(-40, 40, sample.shape).astype(DTYPES[dtype])
        sizes = np.fromiter(magnitudes, float, math.prod(sample.shape)).reshape(sample.shape)
        signs = 1 if sample.positive else rng.choice([-1, 1], sample.shape)
        return (sizes * signs).astype(DTYPES[dtype])

    return {key: np.asarray(draw(sample)) for key, sample in OPS[name].arguments.items()}


def edge_values(dtype):
    if dtype == "Bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = ml_dtypes.finfo(DTYPES[dtype])
        sizes = [0.0, limits.smallest_subnormal, 0.5, 1, 3, limits.max, np.inf]
        return np.array([*sizes, *(-size for size in sizes), np.nan], DTYPES[dtype])
    limits = np.iinfo(DTYPES[dtype])
    numbers = [0, 1, -1, 7, -7, limits.bits - 1, limits.bits, limits.min, limits.max]
    return np.array(numbers).astype(DTYPES[dtype])


def expected(name, dtype, leaves):
    want = np.asarray(OPS[name].reference(*map(widened, leaves)))
    rounds = is_float(want) and not name.startswith("cast")
    return want.astype(DTYPES[dtype]) if rounds else want


class Smooth:
    """An op as a function of its floating arguments, with a seed for either mode."""

    def __init__(self, name, dtype):
        self.op, self.given = OPS[name], arguments(name, dtype)
        self.names = [key for key, array in self.given.items() if is_float(array)]
        self.point = [widened(self.given[key]) for key in self.names]
        rng = np.random.default_rng(1)

        def like(array):
            return np.array(rng.integers(-8, 9, array.shape) / 8, array.dtype)

        self.cotangent = like(expected(name, dtype, self.given.values()))
        self.tangents = {f"d{key}": like(self.given[key]) for key in self.names}
        self.direction = [widened(tangent) for tangent in self.tangents.values()]
        self.inputs = {**self.given, "ct": self.cotangent, **self.tangents}

    def __call__(self, *point):
        moved = {**self.given, **dict(zip(self.names, point, strict=True))}
        return self.op.reference(*moved.values())

    def source(self, modes):
        """Gives the gradients, the tangent, and a Hessian-vector product by each of `modes`.

        The Hessian is that of a weighted sum of squares, so that a linear op has one too.
        """
        xs, ts = ", ".join(self.names), ", ".join(self.tangents)
        gs = ", ".join(f"g{key}" for key in self.names)
        return f"""
            let f = fn({xs}) {{ {self.op.source} }} in
            let squares = fn({xs}) {{ let value = f({xs}) in value * value }} in
            let derivative = fn({xs}) {{
              let (_, {gs}) = handle squares({xs}) with reverseMode(ct) in ({gs})
            }} in
            let (_, {gs}) = handle f({xs}) with reverseMode(ct) in
            let first = ({gs}) in
            let (_, tangent) = handle f({xs}) with forwardMode({ts}) in
            let (_, by_forward) = handle derivative({xs}) with forwardMode({ts}) in
            let (_, {gs}) = handle derivative({xs}) with reverseMode(({ts})) in
            let by_reverse = ({gs}) in
            (first, tangent, {", ".join(f"by_{mode}" for mode in modes)})"""


def second_order_modes(engine, dtype):
    """Half types are slow to compile, so each takes one mode there."""
    halves = {"F16": ["reverse"], "BF16": ["forward"]} if engine is compiled else {}
    return halves.get(dtype, ["forward", "reverse"])


@cache
def program(engine, dtype):
    exports = [f"let T = {dtype} in"]
    for name in (name for name, each in CASES if each == dtype):
        parameters = signature(arguments(name, dtype))
        exports.append(f"let value_{name} = fn({parameters}) {{ {OPS[name].source} }} in")
        if (name, dtype) in SMOOTH:
            f = Smooth(name, dtype)
            body = f.source(second_order_modes(engine, dtype))
            exports.append(f"let derivatives_{name} = fn({signature(f.inputs)}) {{ {body} }} in")
    return engine("\n".join(exports))


def check_value(engine, name, dtype, leaves):
    (got,) = program(engine, dtype)(f"value_{name}", *leaves)
    want = expected(name, dtype, leaves)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if is_float(want) and (ulps := OPS[name].ulps):
        limits = ml_dtypes.finfo(want.dtype)
        # Outside elementwise ops, the error is in proportion to the terms, which are about 1.
        floor = limits.smallest_subnormal if OPS[name].elementwise else limits.eps
        rtol, atol = ulps * float(limits.eps), ulps * float(floor)
        np.testing.assert_allclose(widened(got), widened(want), rtol, atol, err_msg=str(leaves))
    else:
        np.testing.assert_array_equal(widened(got), widened(want), err_msg=str(leaves))
    # Which of two equal zeros is the larger is left open.
    if is_float(want) and OPS[name].elementwise and name not in ("maximum", "minimum"):
        zero = (widened(want) == 0) & (widened(got) == 0)
        assert (np.signbit(got[zero]) == np.signbit(want[zero])).all(), leaves


@pytest.mark.parametrize("name, dtype", CASES)
def test_value(engine, name, dtype):
    leaves = list(arguments(name, dtype).values())
    check_value(engine, name, dtype, leaves)
    if OPS[name].elementwise:
        edges = np.array(list(itertools.product(edge_values(dtype), repeat=len(leaves))))
        for start in range(0, len(edges), leaves[0].size):
            columns = [np.resize(column, leaves[0].shape) for column in edges[start:].T]
            check_value(engine, name, dtype, columns)


@cache
def differences(name):
    """The first and second derivatives. The samples are the same in every floating dtype."""
    f = Smooth(name, "F64")

    def derivative(*point):
        return directional(lambda *p: np.sum(f(*p) ** 2 * f.cotangent), point, f.direction)

    first = gradients(lambda *point: np.sum(f(*point) * f.cotangent), f.point)
    return [*first, directional(f, f.point, f.direction)], gradients(derivative, f.point)


@pytest.mark.parametrize("name, dtype", SMOOTH)
def test_derivatives(engine, name, dtype):
    results = program(engine, dtype)(f"derivatives_{name}", *Smooth(name, dtype).inputs.values())
    first, second = differences(name)
    wanted = first + second * len(second_order_modes(engine, dtype))
    for got, want in zip(results, wanted, strict=True):
        assert_near(got, want, TOLERANCE[dtype])
