"""A Hypothesis strategy for well-typed programs, with arguments to call them on."""

import math
import re
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from fuzz import steps
from fuzz.mixes import MIXES
from fuzz.scope import DTYPES, FLOATS, Input, Scope, Writer
from fuzz.sizes import size_at
from kina.runtime.arrays import numpy_dtype

_SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 6e4, -3e38, 2.0**31]
# Over a run-time axis, `prod` pairs its factors as if ones filled it up to a power of two.
_LOOPED_PROD = """fn(x, axis) {
  let n = shape(x)[axis] in
  let whole = fold(fn(p, _) { if p < n then 2 * p else p }, 1, range(20)) in
  prod(x.pad(axis, 0, whole - n, 1), axis)
}"""


class Program(NamedTuple):
    function: str
    """The text of a `fn`, whose parameters are tensors. It names no placement."""
    inputs: tuple[Input, ...]
    data: str
    """`whole` numbers, whose sums are exact in any order; `normal` ones; or `special` ones too."""
    seed: int
    pairs: tuple[tuple[int, int, int], ...] = ()
    """(sign, input, result): the signed dot products add up to 0 if both modes of AD agree."""
    marked: tuple[tuple[str, int], ...] = ()
    """The run-time sizes, with their values in the call that the program was written for."""

    def at(self, values):
        """The program with these values in place of its run-time sizes."""
        if not self.marked:
            return self
        function = re.sub(r"^fn<.*?>", "fn", self.function)
        function = re.sub(r"\bn\d\b", lambda name: str(values[name[0]]), function)
        function = function.replace("looped_prod = prod", f"looped_prod = {_LOOPED_PROD}")
        inputs = [
            Input(
                x.but(shape=[size_at(n, values) for n in x.shape]), limit and size_at(limit, values)
            )
            for x, limit in self.inputs
        ]
        return self._replace(function=function, inputs=tuple(inputs), marked=())

    def other_sizes(self):
        """Values for the run-time sizes: all of them 1, and two mixtures that are not large."""
        rng, own = np.random.default_rng(self.seed), dict(self.marked)
        choices = {
            name: [1, 2, 3, 4, max(n - 1, 1), n, n + 1, n // 2 + 1] for name, n in self.marked
        }
        tries = [dict.fromkeys(own, 1)]
        tries += [{name: int(rng.choice(each)) for name, each in choices.items()} for _ in range(2)]
        return [each for n, each in enumerate(tries) if each not in [own, *tries[:n]]]

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        with np.errstate(all="ignore"):
            return [_values(each, self.data, rng) for each in self.inputs]

    def __str__(self):
        sizes = "".join(f", {name} = {value}" for name, value in self.marked)
        return f"// {self.data} data, seed {self.seed}{sizes}\nlet f = {self.function} in"


def _values(input, data, rng):
    dtype, shape = numpy_dtype(input.value.dtype), input.value.shape
    if input.limit is not None:
        return np.array(rng.integers(0, max(input.limit, 1), shape), dtype)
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
def programs(draw, marks=False):
    """With `marks`, most of them have run-time sizes."""
    writer = Writer(draw, MIXES, marks)
    scope = Scope(writer)
    result, pairs = scope.pick([_plain] * 5 + [_both_modes])(scope)
    marked = writer.marked or []
    for size in marked:
        if not any(size in each.value.shape for each in writer.inputs):
            scope.input("Bool", [size])  # a call must be able to read it
    generics = f"<{', '.join(f'?{size}' for size in marked)}>" if marked else ""
    parameters = ", ".join(f"{each.value}: {each.value.type}" for each in writer.inputs)
    return Program(
        f"fn{generics}({parameters}) {scope.block(result)}",
        tuple(writer.inputs),
        scope.pick(["whole", "normal"] if pairs else ["whole", "whole", "normal", "special"]),
        scope.pick(range(100)),
        pairs,
        tuple((str(size), int(size)) for size in marked),
    )
