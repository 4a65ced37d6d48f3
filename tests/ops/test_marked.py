"""Each built-in with its sizes marked: one build, at the table's sizes, the least, and larger."""

import re
from functools import cache

import numpy as np
import pytest
from kit import NAMES
from ops.oracles import assert_near, compiled, interpreted, is_float
from ops.table import OPS
from ops.test_table import TOLERANCE, arguments, expected

import kina

LARGER = {size: 9 * size + 1 for size in range(2, 20)} | {2: 7, 3: 17, 4: 12, 5: 37}
SHAPE_IN_SOURCE = re.compile(r"(?<=\(T, )\[[\d, ]+\]|(?<=broadcast\()\[[\d, ]+\]")
WITH_GRADIENT = {"broadcast", "concat", "windows", "subscripts", "update_slice", "take_few"}
WITH_GRADIENT |= {"mean", "max", "matmul", "scan", "map"}
"""Ops whose derivatives read sizes in different ways. All would double the build's time."""

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def dtype_of(name):
    return "F32" if "F32" in OPS[name].dtypes else OPS[name].dtypes[-1]


def export(name, dtype):
    """Equal sizes of the arguments become one generic: `[3, 5]` is `[n3, n5]`."""
    op, given = OPS[name], arguments(name, dtype)
    marked = sorted({size for x in given.values() for size in x.shape} - {1})

    def spelled(shape):
        return f"[{', '.join(f'n{size}' if size in marked else str(size) for size in shape)}]"

    body = SHAPE_IN_SOURCE.sub(lambda m: spelled(map(int, m[0][1:-1].split(","))), op.source)
    if name in WITH_GRADIENT:
        floats = ", ".join(key for key, x in given.items() if is_float(x))
        loss = f"fn({floats}) {{ sin(({body}).cast(F32)) }}"
        body = f"({body}, handle ({loss})({floats}) with reverseMode)"
    generics = ", ".join(f"?n{size}" for size in marked)
    types = (
        f"{key}: tensor<{NAMES[x.dtype.name]}, {spelled(x.shape)}>" for key, x in given.items()
    )
    return f"let T = {dtype} in let op_{name} = fn<{generics}>({', '.join(types)}) {{ {body} }} in"


@cache
def program(engine):
    return engine("\n".join(export(name, dtype_of(name)) for name in OPS))


def resized(name, dtype, sizes):
    """The table's samples, repeated or cut. At a smaller size, an index is 0."""
    for key, x in arguments(name, dtype).items():
        shape = [size if size == 1 else sizes[size] for size in x.shape]
        fits = not OPS[name].arguments[key].below or sizes is LARGER
        yield np.resize(x, shape) if fits else np.zeros(shape, x.dtype)


@pytest.mark.parametrize("name", OPS)
def test_marked(name):
    dtype, run, reference = dtype_of(name), program(compiled), program(interpreted)

    def agrees(leaves):
        found = run(f"op_{name}", *leaves)
        for got, want in zip(found, reference(f"op_{name}", *leaves), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if is_float(want) and want.size:
                assert_near(got, want.astype(np.float64), 10 * TOLERANCE.get(dtype, 1e-5))
            else:
                np.testing.assert_array_equal(got, want)
        return found[0]

    own = list(arguments(name, dtype).values())
    got, want = agrees(own), expected(name, dtype, own)
    assert_near(got, want.astype(np.float64), TOLERANCE.get(dtype, 0))
    for least in range(1, 6):
        try:
            agrees(list(resized(name, dtype, dict.fromkeys(LARGER, least))))
            break
        except kina.ArgumentError:
            assert least < 5
    agrees(list(resized(name, dtype, LARGER | {3: 20} if name == "reshape" else LARGER)))
