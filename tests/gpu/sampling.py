"""What CI leaves to `scripts/check_ptx.py`, since Triton takes a while for each kernel."""

import os

import pytest

from gpu.settings import EVERYTHING_VARIABLE

_RUNS_EVERYTHING = EVERYTHING_VARIABLE in os.environ

long_case = pytest.mark.skipif(not _RUNS_EVERYTHING, reason="scripts/check_ptx.py runs it")


def all_or_sample(cases, sample):
    return list(cases if _RUNS_EVERYTHING else sample)
