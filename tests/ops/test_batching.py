"""Each built-in under `map`, against the loop that `map` means."""

import itertools

import numpy as np
import pytest
from kit import signature
from ops.oracles import assert_near, interpreted, is_float
from ops.table import OPS
from ops.test_table import TOLERANCE, arguments

from kina.transforms.ad import ReverseADPass
from kina.transforms.batching import MapsToScansPass

TAKEN = np.array([True, False, True])


def rows_of(array):
    """Three different rows, each as valid an argument as `array`."""
    if is_float(array):
        return np.stack([array, np.flip(array), array / 2])
    return np.stack([array, np.flip(array), np.zeros_like(array)])


def mapped_export(name, op, given, mapped):
    """Maps the op over some arguments, plainly and in a branch, and differentiates both."""
    names, floats = ", ".join(mapped), [key for key in given if is_float(given[key])]
    plain = f"map(fn((taken, {names})) {{ {op.source} }}, (taken, {names}))"
    branch = f"if taken then {op.source} else zeros_like({op.source})"
    body = f"({plain}, map(fn((taken, {names})) {{ {branch} }}, (taken, {names})))"
    if floats and op.differentiable:
        xs = ", ".join(floats)
        body = f"handle (fn({xs}) {{ tree_map(sin, {body}) }})({xs}) with reverseMode(1)"
    return f"let {name} = fn({signature({**given, 'taken': TAKEN})}) {{ {body} }} in"


@pytest.mark.parametrize("name", OPS)
def test_any_arguments_may_be_mapped(name):
    op = OPS[name]
    dtype = "F64" if "F64" in op.dtypes else op.dtypes[0]
    samples = arguments(name, dtype)
    lines, calls = [f"let T = {dtype} in"], {}
    for count in range(1, len(samples) + 1):
        for mapped in itertools.combinations(samples, count):
            given = {key: rows_of(x) if key in mapped else x for key, x in samples.items()}
            calls[export := f"over_{'_'.join(mapped)}"] = [*given.values(), TAKEN]
            lines.append(mapped_export(export, op, given, mapped))
    batched = interpreted("\n".join(lines))
    looped = interpreted("\n".join(lines), (MapsToScansPass, ReverseADPass))
    for export, leaves in calls.items():
        for got, want in zip(batched(export, *leaves), looped(export, *leaves), strict=True):
            assert got.dtype == want.dtype
            assert_near(
                got, want.astype(np.float64), 1e-12 if dtype == "F64" else TOLERANCE.get(dtype, 0)
            )
