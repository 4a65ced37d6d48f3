"""Conversions between types, and comparisons."""

import numpy as np

from gpu.ptx.instructions.floats import widened
from gpu.ptx.instructions.table import runs, sources
from gpu.ptx.parser import elements
from gpu.ptx.types import DTYPES, PAIRS, is_float

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ORDERS |= {"gt": np.greater, "ge": np.greater_equal}


def _rounded_to_odd(x):
    """In F32, from which a second rounding, to a half type, gives what a single one would."""
    nearest = x.astype(np.float32)
    is_inexact = (nearest != x) & np.isfinite(x)
    towards_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return (towards_zero | is_inexact).view(np.float32)


def _to_float(x, dtype):
    if dtype.itemsize == 2 and x.dtype != np.float32:
        x = _rounded_to_odd(x.astype(np.longdouble))  # which holds any integer
    return x.astype(dtype)


def _saturated(x, dtype):
    limits = np.iinfo(dtype)
    result = np.where(
        x >= 2.0**limits.bits + limits.min, limits.max, x.clip(limits.min).astype(dtype)
    )
    only_top_bit = np.array(1 << limits.bits - 1).astype(dtype)
    result[np.isnan(x)] = only_top_bit if 8 in (x.itemsize, dtype.itemsize) else 0
    return result


@runs("cvt", "rn " + " ".join(_TO_WHOLE))
def _convert(threads, i):
    (target, source), xs = i.types, sources(threads, i)
    x = np.stack(xs[::-1], 1).ravel() if target in PAIRS else xs[0]  # the first is the upper half
    if is_float(source):
        x = widened(x)
    for modifier in _TO_WHOLE.keys() & i.modifiers:
        x = _TO_WHOLE[modifier](x)
    if is_float(target):
        x = _to_float(x, DTYPES[target])
    else:
        x = _saturated(x, DTYPES[target]) if is_float(source) else x.astype(DTYPES[target])
    threads.write(i.operands[0], x, target)


def _compare_floats(order, x, y):
    is_unordered = np.isnan(x) | np.isnan(y)
    if order in ("nan", "num"):
        return is_unordered == (order == "nan")
    return np.where(is_unordered, order.endswith("u"), _ORDERS[order[:2]](x, y))


@runs("setp", f"({'|'.join(_ORDERS)})u? nan num")
def _compare(threads, i):
    (order,), (x, y), targets = i.modifiers, sources(threads, i), elements(i.operands[0])
    if is_float(i.type):
        holds = _compare_floats(order, widened(x), widened(y))
    else:
        holds = _ORDERS[order](x, y)
    results = (holds[0::2], holds[1::2]) if i.type in PAIRS else (holds,)
    for target, result in zip(targets, results, strict=True):
        threads.write(target, result)
