"""The cases that CI leaves out to stay short. `KINA_TEST_EVERYTHING=1 scripts/test` runs them."""

import os

import pytest

EVERYTHING_VARIABLE = "KINA_TEST_EVERYTHING"
_RUNS_EVERYTHING = EVERYTHING_VARIABLE in os.environ

long_case = pytest.mark.skipif(not _RUNS_EVERYTHING, reason=f"needs {EVERYTHING_VARIABLE}=1")


def long_param(*values):
    return pytest.param(*values, marks=long_case)


def all_or_sample(cases, sample):
    return list(cases if _RUNS_EVERYTHING else sample)
