"""The values that a program under construction can use, and ways to come by one of a given type."""

import itertools
import math
import re
import textwrap
from functools import cache
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from fuzz.sizes import Marked, is_fixed
from kina.symbolic import variable

FLOATS = ("F32", "F32", "F32", "F64", "F16", "BF16")
INDICES = ("I32", "I64", "U32")
INTEGERS = (*INDICES, "I8", "U8")
DTYPES = (*FLOATS, "F32", "F32", "F32", *INTEGERS, "Bool")

# Around the widths of vectors and of a product's tiles.
SMALL_SIZES = (2, 3, 1, 4, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33) * 2 + (0,)
# Around the lengths at which rows stop fusing, tiles are cut, reductions split and threads start.
LARGE_SIZES = tuple(
    edge + offset
    for edge in (48, 64, 128, 256, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
    for offset in (-1, 0, 1, 7)
)
LARGEST = 140_000
_MOST_MARKED = 3


class Value(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self):
        return self.name

    @property
    def type(self):
        return f"tensor<{self.dtype}, {list(self.shape)}>"

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def total_dtype(self):
        """That of its sums and products."""
        return "I32" if self.dtype in ("I8", "U8") else self.dtype

    def but(self, dtype=None, shape=None):
        return Value(self.name, dtype or self.dtype, self.shape if shape is None else tuple(shape))


class Input(NamedTuple):
    value: Value
    limit: int | None = None
    """An index stays below this."""


@cache
def _below(count):
    return st.integers(0, count - 1)


def bulk(shape):
    return math.prod(max(size, 1) for size in shape)


class Writer:
    """What all the scopes of one program share."""

    def __init__(self, draw, mixes, marks):
        self.draw = draw
        self.mix = mixes[draw(_below(len(mixes)))]
        self.inputs = []
        self.names = (f"v{number}" for number in itertools.count())
        self.is_large = draw(_below(5)) == 4
        self.marked = [] if marks else None
        """The run-time sizes, unless the program may have none."""


class Scope:
    def __init__(self, writer, outer=None):
        self.writer = writer
        self.outer = outer
        self.depth = outer.depth + 1 if outer else 0
        self.modes = set(outer.modes if outer else ())
        """The modes of the handlers around this scope."""
        self.is_sealed = False
        self.values = []
        self._lines = []

    def pick(self, choices):
        """Failures shrink towards the first choice."""
        return choices[self.writer.draw(_below(len(choices)))]

    def chance(self, one_in):
        return self.pick(range(one_in)) == one_in - 1

    def inner(self):
        return Scope(self.writer, self)

    def sealed(self):
        """A scope that is never differentiated, and captures nothing but new inputs."""
        scope = self.inner()
        scope.modes, scope.is_sealed = set(), True
        return scope

    def visible(self):
        sees_outer = self.outer and not self.is_sealed
        return [*(self.outer.visible() if sees_outer else ()), *self.values]

    def unused(self):
        text = "\n".join(line.partition(" = ")[2] for line in self._lines)
        used = set(re.findall(r"\bv\d+", text))
        return [value for value in self.values if value.name not in used] or self.values[-1:]

    def parameter(self, like):
        self.values.append(like._replace(name=next(self.writer.names)))
        return self.values[-1]

    def define(self, name, text):
        self._lines.append(f"let {name} = {text} in")

    def bind(self, text, *likes):
        """Names the components of an expression, whose types are those of `likes`."""
        values = [self.parameter(like) for like in likes]
        names = ", ".join(map(str, values))
        self.define(f"({names})" if len(values) > 1 else names, text)
        return values

    def let(self, text, like):
        return self.bind(text, like)[0]

    def block(self, result):
        return "{\n" + textwrap.indent("\n".join([*self._lines, str(result)]), "  ") + "\n}"

    def input(self, dtype, shape, limit=None):
        if self.outer:
            return self.outer.input(dtype, shape, limit)
        value = self.parameter(Value("", dtype, tuple(shape)))
        self.writer.inputs.append(Input(value, limit))
        return value

    def new_size(self, beside=()):
        """A size for an axis of a tensor whose other axes are `beside`."""
        is_large = self.writer.is_large and not self.chance(3)
        room = LARGEST // bulk(beside) if self.writer.is_large else 4000 // bulk(beside)
        if (repeats := [size for size in beside if size <= room]) and self.chance(3):
            return self.pick(repeats)
        sizes = [size for size in (LARGE_SIZES if is_large else ()) if size <= room]
        sizes = sizes or [size for size in SMALL_SIZES if size <= max(room, 1)]
        return self.maybe_marked(self.pick(sizes))

    def maybe_marked(self, size):
        """`size`, or a run-time size that is no larger in the call that the program is for."""
        marked = self.writer.marked
        if marked is None or not size or self.chance(3):
            return size
        if len(marked) < _MOST_MARKED and not (marked and self.chance(3)):
            marked.append(Marked(size, variable(f"n{len(marked)}")))
            return marked[-1]
        return self.pick([each for each in marked if each <= size] or [size])

    def new_shape(self):
        shape = []
        for _ in range(self.pick([1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4, 0])):
            shape.insert(self.pick(range(len(shape) + 1)), self.new_size(shape))
        return tuple(shape)

    def some(self, dtypes=DTYPES):
        """A value of one of the dtypes, most often the newest."""
        visible = self.visible()
        x = self.pick(visible[::-1]) if self.chance(3) else visible[-1]
        if x.dtype in dtypes:
            return x
        dtype = self.pick(dtypes)
        return self.let(f"{x}.cast({dtype})", x.but(dtype))

    def need(self, like):
        """A value of just that type: one that exists, a view of one, an input or a constant."""
        dtype, shape, sizes = like.dtype, like.shape, list(like.shape)
        ways = []
        for x in reversed(self.visible()):
            if x.dtype != dtype:
                ways += [f"{x}.cast({dtype})"] * (x.shape == shape)
            elif x.shape == shape:
                ways += [x] * 3
            else:
                ways += _views(x, shape)
            if x.dtype == dtype and x.rank > 1 and (*x.shape[:-2], *x.shape[:-3:-1]) == shape:
                ways.append(f"{x}.transpose()")
        if ways and not self.chance(5):
            way = self.pick(ways)
            return way if isinstance(way, Value) else self.let(way, like)
        match self.pick(["input"] * 5 + ["stretched", "transposed", "full", "iota", "constant"]):
            case "stretched":
                narrow = [self.pick([1, size]) for size in shape]
                return self.let(f"{self.input(dtype, narrow)}.broadcast({sizes})", like)
            case "transposed" if like.rank > 1:
                swapped = self.input(dtype, (*shape[:-2], *shape[:-3:-1]))
                return self.let(f"{swapped}.transpose()", like)
            case "full" if dtype != "Bool":
                return self.let(f"full({dtype}, {sizes}, {self.number(dtype)})", like)
            case "iota" if dtype != "Bool" and like.rank and max(shape) <= 128:
                return self.let(f"iota({dtype}, {sizes}, {self.pick(range(like.rank))})", like)
            case "constant" if (
                dtype != "Bool" and is_fixed(shape) and shape and 0 < like.size <= 24
            ):
                numbers = (np.arange(like.size) * 5 % 7).reshape(shape).tolist()
                return self.let(f"constant({dtype}, {numbers})", like)
        return self.input(dtype, shape)

    def number(self, dtype):
        if self.writer.marked and dtype in ("F32", "F64", *INDICES) and self.chance(4):
            return self.pick(["{}", "({} + 1)", "(1 / sqrt({}))"][: 2 + (dtype in FLOATS)]).format(
                self.pick(self.writer.marked)
            )
        if dtype in FLOATS:
            return self.pick(["2", "1", "0", "0.5", "-1", "3", "-0.0", "0.1", "1e-6", "70000"])
        return self.pick(["2", "1", "0", "3", "33", "7" if dtype.startswith("U") else "-1"])

    def index(self, shape, limit):
        """Positions below `limit`, which is not 0. Once in a while they may be out of range."""
        like = Value("", self.pick(INDICES), tuple(shape))
        if self.chance(60):
            return self.input(like.dtype, shape, limit + 1)
        if self.chance(2):
            return self.let(f"bit_and({self.need(like)}, 0xFFFFF) % {limit}", like)
        return self.input(like.dtype, shape, limit)


def _views(x, shape):
    """Expressions that give `x` another shape."""
    if x.size == math.prod(shape):
        return [f"{x}.reshape({list(shape)})"]
    if x.rank <= len(shape):
        if all(old in (1, new) for old, new in zip(x.shape[::-1], shape[::-1], strict=False)):
            return [f"{x}.broadcast({list(shape)})"] * 2
        if x.shape == shape[: x.rank]:
            padded = [*x.shape, *[1] * (len(shape) - x.rank)]
            return [f"{x}.reshape({padded}).broadcast({list(shape)})"] * 2
    if x.rank == len(shape):
        axes = [axis for axis in range(x.rank) if x.shape[axis] != shape[axis]]
        if len(axes) == 1 and (spare := x.shape[axes[0]] - shape[axes[0]]) > 0:
            return [f"{x}.slice({axes[0]}, {start}, {shape[axes[0]]})" for start in (0, spare)]
    return []
