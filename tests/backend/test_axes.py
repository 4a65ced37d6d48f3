"""Sorts and running sums of every dtype that has a kernel, along each axis, at random sizes."""

import itertools

import numpy as np
import pytest
from backend.contractions import F32, F64, Case, small
from backend.random_contractions import any_size, failures


def along_an_axis(rng, dtype, axis):
    x = small(dtype, *(2 * any_size(rng, most) + 1 for most in (20, 300, 150)))
    sums, order = f"cumsum(x, {axis})", f"argsort(x, {axis})"
    turned = f"cumsum(x.transpose(), {axis})"

    def expected():
        return x.cumsum(axis), x.mT.cumsum(axis), x.argsort(axis, kind="stable")

    return Case(f"({sums}, {turned}, {order})", {"x": x}, expected)


@pytest.mark.usefixtures("checked_build")
def test_in_the_checked_build():
    kinds = itertools.product([F32, F64, np.int32, np.int64], range(3))
    assert not list(failures(lambda rng: along_an_axis(rng, *next(kinds)), 0, 12))
