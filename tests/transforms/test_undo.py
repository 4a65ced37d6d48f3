"""The gradient of a loop saves what a step overwrites, and not its whole carry."""

import math
import re

import numpy as np
import pytest
from fuzz.overwrites import (
    ENDINGS,
    NESTINGS,
    PRELUDE,
    SIZE,
    STEPS,
    WRITES,
    nested,
    program,
    random_program,
)
from kit import inf, nan, normal, run, same

import kina
from kina.codegen.steps import WHOLE_CARRY
from kina.compiler.cached import new_request
from kina.compiler.stages import compiling
from kina.transforms.ad import undo
from kina.transforms.batching import indexing

ROW, COLUMN, SCATTER = WRITES["row"], WRITES["column"], WRITES["scatter"]
CASES = {
    **{name: ([write], "gradient") for name, write in WRITES.items()},
    **{f"in {name}": ([nested(name, ROW, COLUMN)], "gradient") for name in NESTINGS},
    **{name: ([ROW], name) for name in ENDINGS},
    "several": ([ROW, SCATTER, COLUMN], "gradient"),
}
IN_PLACE = ["column", "entry", "derived", "in loop", "several", "gradient of map over indices"]


def arguments(seed=0):
    """Indices repeat, within a step too."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(0, 5, (STEPS, 2), np.int32)
    return rng.standard_normal((SIZE, SIZE)), indices, rng.standard_normal((STEPS, SIZE))


def with_whole_carries(source):
    """The program on the evaluator, with a gradient that undoes nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for module in undo, indexing:
            patch.setattr(module, "_LEAST_SAVING", math.inf)
        return kina.compile_source(source, trap_nan=True)


@pytest.mark.parametrize("name", [*IN_PLACE, "in checkpoint", "reverse over reverse"])
def test_memory_follows_what_is_written(name):
    source = PRELUDE + program("f", *CASES[name], size=256, steps=200)
    with compiling(new_request(source, None, None)) as compilation:
        report = compilation.report()
    assert float(re.search(r"an arena of ([\d.]+) MB", report)[1]) < 12  # 200 carries are 105
    assert name not in IN_PLACE or WHOLE_CARRY not in report, report


@pytest.mark.parametrize("name", CASES)
def test_undoing_changes_no_derivative(name):
    source = PRELUDE + program("f", *CASES[name])
    got = kina.compile_source(source, trap_nan=True).f(*arguments())
    same(got, with_whole_carries(source).f(*arguments()), 1e-10, 1e-10)


def test_random_steps_in_compiled_code():
    source = PRELUDE + "".join(random_program(f"f{seed}", seed) for seed in [3])
    compiled, reference = kina.compile_source(source), with_whole_carries(source)
    for name in compiled:
        same(compiled[name](*arguments()), reference[name](*arguments()), 1e-9, 1e-9)


def test_rows_come_back_exactly_whatever_was_added_to_them():
    step = "fn(u, i) { (u.scatter_add(i, added), w.matmul(u.transpose())) }"
    loss = f"fn(w) {{ let (_, ys) = scan({step}, u, iota(I32, [1], 0)) in ys }}"
    given = {"w": normal(4), "u": normal(64, 4), "added": np.float64([1e300, inf, nan, 1])}
    same(run(f"ad.grad({loss})(w)", "import ad in", **given), given["u"].sum(0), 1e-12)
