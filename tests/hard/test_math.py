"""A coarse sweep of the math functions. `scripts/sweep_math.py` makes a fine one."""

import itertools
import os

import numpy as np
import pytest
from kit import same

from hard import sweep

WITHOUT_FMA = ["x86-64-v2"] if os.uname().machine == "x86_64" else []


@pytest.fixture(scope="module")
def libraries():
    return [sweep.build(cpu) for cpu in ["native", *WITHOUT_FMA]]


@pytest.mark.parametrize("T, each", [("F32", 256), ("F64", 16)])
@pytest.mark.parametrize("name", sweep.REFERENCES)
def test_every_exponent_and_special_value(libraries, name, T, each):
    if T == "F64" and name in ("sin(x)", "cos(x)", "tan(x)"):
        libraries = libraries[:1]  # without FMA these are the C library's, and glibc errs by more
    for ulps, at in sweep.worst_errors(libraries, name, T, each):
        assert ulps <= (0 if name in sweep.EXACT else sweep.PROMISED_ULPS), at


@pytest.mark.parametrize("T", sweep.FORMATS)
def test_a_power_that_is_a_float_is_exact(libraries, T):
    real = sweep.FORMATS[T][0]
    limits = np.finfo(real)
    cases = [(2, n, 2.0**n) for n in range(limits.minexp - limits.nmant, limits.maxexp)]
    for base, n in itertools.product(range(-100, 500), range(1, 34)):
        if abs(base**n) < 2**limits.nmant:
            cases += [(base, n, base**n), (base * base, 0.5, abs(base))]
    x, y, want = real(cases).T
    same(sweep.evaluate(libraries[0], "pow(x, y)", T, x, y), want)
