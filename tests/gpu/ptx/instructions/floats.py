"""Arithmetic on floats. An approximate instruction gets NumPy's more exact result."""

from functools import partial, reduce

import numpy as np

from gpu.ptx.faults import Fault
from gpu.ptx.instructions import exact
from gpu.ptx.instructions.table import runs, sources
from gpu.ptx.types import UNSIGNED

_ROUNDED = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": exact.fma,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
}


def widened(x):
    """A half type is computed in F32, which has enough digits to be rounded twice."""
    return x.astype(np.float32) if x.itemsize == 2 else x


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


@runs(" ".join(_ROUNDED), "rn approx full ftz", floats=True)
def _rounded(threads, i):
    # Triton makes BF16 of bytes with an exact `sub.bf16x2`, whose operands are no products.
    if not i.modifiers and (i.opcode, i.type) != ("sub", "bf16x2"):
        raise Fault("arithmetic with no rounding mode, which the assembler is free to fuse")
    flush = _flushed if "ftz" in i.modifiers else np.asarray
    xs = sources(threads, i)
    result = flush(_ROUNDED[i.opcode](*(flush(widened(x)) for x in xs)))
    result[np.isnan(result)] = np.nan  # on a GPU, which NaN does not depend on the operands' order
    threads.write(i.operands[0], result.astype(xs[0].dtype, copy=False), i.type)


@runs("neg abs copysign", floats=True)
def _change_sign(threads, i):
    *others, x = (each.view(UNSIGNED[each.itemsize]) for each in sources(threads, i))
    sign = x.dtype.type(1 << 8 * x.itemsize - 1)
    wanted = {"neg": ~x, "abs": 0}[i.opcode] if not others else others[0]
    threads.write(i.operands[0], x & ~sign | wanted & sign, i.type)


def _extremum(i, x, y):
    """-0 counts as below 0, and a NaN is ignored unless the instruction says otherwise."""
    functions = (np.minimum, np.maximum) if "NaN" in i.modifiers else (np.fmin, np.fmax)
    of_equals = np.where(np.signbit(x) == (i.opcode == "min"), x, y)
    return np.where(x == y, of_equals, functions[i.opcode == "max"](x, y))


@runs("min max", "NaN", floats=True)
def _extrema(threads, i):
    xs = sources(threads, i)
    result = reduce(partial(_extremum, i), map(widened, xs))
    result[np.isnan(result)] = np.nan
    threads.write(i.operands[0], result.astype(xs[0].dtype, copy=False), i.type)
