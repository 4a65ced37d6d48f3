"""A Hypothesis strategy for well-typed programs, with arguments to call them on."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from fuzz import steps
from fuzz.mixes import MIXES
from fuzz.scope import DTYPES, FLOATS, Input, Scope, Writer
from kina.runtime.arrays import numpy_dtype

_SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 6e4, -3e38, 2.0**31]


class Program(NamedTuple):
    function: str
    """The text of a `fn`, whose parameters are tensors. It names no placement."""
    inputs: tuple[Input, ...]
    data: str
    """`whole` numbers, whose sums are exact in any order; `normal` ones; or `special` ones too."""
    seed: int
    pairs: tuple[tuple[int, int, int], ...] = ()
    """(sign, input, result): the signed dot products add up to 0 if both modes of AD agree."""

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        with np.errstate(all="ignore"):
            return [_values(each, self.data, rng) for each in self.inputs]

    def __str__(self):
        return f"// {self.data} data, seed {self.seed}\nlet f = {self.function} in"


def _values(input, data, rng):
    dtype, shape = numpy_dtype(input.value.dtype), input.value.shape
    if input.limit is not None:
        return np.array(rng.integers(0, input.limit, shape), dtype)
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(max(limits.min, -9), 10, shape, dtype)
        special = np.array([limits.min, limits.max, 7, 8, 31, 32, 63, 64, 2**24 + 1]).astype(dtype)
    else:
        values = rng.integers(-4, 5, shape) if data == "whole" else rng.standard_normal(shape)
        special = _SPECIAL
    if data == "special":
        share = min(0.3, 8 / max(1, math.prod(shape)))
        values = np.where(rng.random(shape) < share, rng.choice(special, shape), values)
    return np.array(values).astype(dtype)


def _plain(scope):
    scope.input(scope.pick(DTYPES), scope.new_shape())
    steps.grow(scope, scope.pick(range(1, 8)))
    results = scope.unused()[-4:]
    results += [scope.pick(scope.values) for _ in range(scope.pick([0, 0, 1, 2]))]
    return steps.together(results), ()


def _both_modes(scope):
    """The results are the gradients of one function, and then its tangent."""
    arguments = [scope.input(scope.pick(("F64", *FLOATS)), scope.new_shape())]
    if scope.chance(2):
        arguments.append(scope.input(arguments[0].dtype, arguments[0].shape))
    function, y = steps.differentiable(
        scope, arguments, scope.pick(range(1, 6)), ["forward", "reverse"]
    )
    first = len(scope.writer.inputs)
    seed, *tangents = (scope.input(x.dtype, x.shape) for x in (y, *arguments))
    call = f"{function}({steps.listed(arguments)})"
    _, *gradients = scope.bind(f"handle {call} with reverseMode({seed})", y, *arguments)
    _, derivative = scope.bind(f"handle {call} with forwardMode({steps.listed(tangents)})", y, y)
    pairs = [(1, first + 1 + n, n) for n in range(len(arguments))]
    return steps.together([*gradients, derivative]), (*pairs, (-1, first, len(arguments)))


@st.composite
def programs(draw):
    writer = Writer(draw, MIXES)
    scope = Scope(writer)
    result, pairs = scope.pick([_plain] * 5 + [_both_modes])(scope)
    parameters = ", ".join(f"{each.value}: {each.value.type}" for each in writer.inputs)
    return Program(
        f"fn({parameters}) {scope.block(result)}",
        tuple(writer.inputs),
        scope.pick(["whole", "normal"] if pairs else ["whole", "whole", "normal", "special"]),
        scope.pick(range(100)),
        pairs,
    )
