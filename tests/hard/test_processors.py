"""Products, reductions, math and half types, built for each processor and run on it."""

import os
from collections import Counter

import numpy as np
import pytest
from fuzz import differential
from sampling import all_or_sample

from hard import families
from hard.runner import WAYS, call_exports, skip_unless_runnable
from kina.dialects import kina as k
from kina.runtime.arrays import numpy_dtype
from kina.signature import Status

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="runs x86-64 code")


def run_on(cpu, batch, folder):
    """Checks the results of the programs, built for `cpu`."""
    skip_unless_runnable(cpu)
    module, binary = differential.build(batch, cpu=cpu)
    calls = [program.arguments() + _blank_results(module, n) for n, program in enumerate(batch)]
    answers, counts = call_exports(cpu, binary, calls, folder), Counter()
    for number, (program, (status, leaves)) in enumerate(zip(batch, answers, strict=True)):
        assert status in (Status.OK, Status.INDEX_OUT_OF_RANGE), program
        results = None if status else leaves[len(program.inputs) :]
        differential.compare_with_reference(program, f"p{number}", module, results, counts)
    return counts


def _blank_results(module, number):
    types = differential.function_named(module, f"p{number}").function_type.outputs
    return [np.zeros(t.shape, numpy_dtype(t.dtype.name)) for t in map(k.Tensor.of, types)]


@pytest.mark.parametrize("cpu", all_or_sample(WAYS, ["x86-64-v2", "x86-64-v4", "aarch64"]))
def test_a_build_for_each_processor_is_right(cpu, tmp_path):
    batch = [*families.products(), *families.reductions(), *families.non_finite_values()]
    counts = run_on(cpu, batch, tmp_path)
    assert counts["results free"] < counts["results exact"] / 10, counts
