"""Steps that compute on positions, with values that go negative or wrap.

Compilers know that positions are consecutive, and are tempted to assume more.
"""

import re

import numpy as np

from fuzz.scope import INTEGERS, Value
from fuzz.steps import NUMBERS
from kina.runtime.arrays import numpy_dtype

_FORMS = [
    *("x / N", "x % N", "x + N", "x - N") * 2,
    *("N - x", "-x", "x * N", "x + x", "abs(x)", "maximum(x, N)", "minimum(x, N)"),
    *("shift_left(x, 4)", "shift_right(x, 2)", "bit_and(x, N)", "bit_xor(x, N)"),
    *("where(x < N, x, x + N)", "where(x >= N, x - N, x)", "x + (x < N).cast(T)"),
]


def _number(s, dtype):
    """Most are multiples of a vector's width. The last ones make a position wrap."""
    limits = np.iinfo(numpy_dtype(dtype))
    numbers = [16, 4, 64, -16, 8, 48, 3, 0, -64, 512, limits.max - 15, limits.min + 16]
    return s.pick([n for n in numbers if limits.min <= n <= limits.max])


def _computed(s, shape):
    """Integers of that shape, made from the positions along one axis."""
    axis, dtype = s.pick(range(len(shape))[::-1]), s.pick(INTEGERS[:2])
    start = s.pick([shape[axis] // 32 * 16, 0, 16, 512, 5, 17 - 2**31])
    x = s.let(f"iota({dtype}, {list(shape)}, {axis}) - {start}", Value("", dtype, shape))
    for _ in range(s.pick([1, 2, 3, 4])):
        if s.chance(3):
            x = s.let(f"{x}.cast({(dtype := s.pick(INTEGERS))})", x.but(dtype))
        else:
            fills = {"x": x, "N": f"({_number(s, dtype)})", "T": dtype}
            form = s.pick(_FORMS)
            x = s.let(re.sub(r"\b[xNT]\b", lambda hole, fills=fills: str(fills[hole[0]]), form), x)
    return x


def _long_rows(s):
    """A tensor of which a GPU's thread would take several neighbouring elements."""
    x = s.some(NUMBERS)
    if x.rank and x.size and x.shape[-1] % 16 == 0:
        return x
    return s.input(x.dtype, s.pick([(1024,), (4, 256), (2048,), (32, 48)]))


def add_positions(s):
    x = _long_rows(s)
    s.let(f"{x} + {_computed(s, x.shape)}.cast({x.dtype})", x)


def mask_by_positions(s):
    x = _long_rows(s)
    index, order = _computed(s, x.shape), s.pick(["<", ">=", ">", "<="])
    s.let(f"where({index} {order} {_number(s, index.dtype)}, {x}, {s.need(x)})", x)


def gather_by_positions(s):
    x = _long_rows(s)
    index, length = _computed(s, x.shape), x.shape[-1]
    index = s.let(f"{index}.cast(I32) % {length}", index.but("I32"))
    s.let(f"take_along_axis({x}, where({index} < 0, {index} + {length}, {index}), -1)", x)


ALL = [add_positions, add_positions, mask_by_positions, gather_by_positions]
