"""Caches in nested maps and loops are updated in place, as counted from the plan, and rightly."""

import numpy as np
import pytest
from kit import command, normal, run, same

from fuzz import caches
from kina import frontend
from kina.backend.toolchain import find_toolchain
from kina.codegen.steps import UNLESS_IN_PLACE
from kina.compiler.pipeline import lower
from kina.symbolic import evaluate
from kina.targets.cpu.processors import find_processor

LENGTH = 4096
SIZES = {"rows": caches.ROWS, "layers": caches.LAYERS, "length": LENGTH}


@pytest.mark.parametrize("seed", range(2 * len(caches.NESTINGS)))
def test_a_call_in_place_moves_no_whole_cache(seed):
    program = caches.random_program("f", seed, LENGTH, hard=False)
    module = frontend.emit_module(frontend.Source("caches.kina", caches.PRELUDE + program)).module
    (body,) = lower(module, find_processor("native", find_toolchain()), stop_at_linalg=True)
    heavy = [step.summary for step in body.steps if evaluate(step.traffic, SIZES) >= LENGTH]
    assert heavy and all(UNLESS_IN_PLACE in summary for summary in heavy), program
    assert (0, 0) in body.shareable, program


def test_updates_in_place_give_what_the_evaluator_does(checked_build):
    caches.check(range(2 * len(caches.NESTINGS)))


@pytest.mark.parametrize(
    ("body", "copied"),
    [
        ("{a: p.a * 2, b: p.b + p.a}", None),
        ("{a: flip(p.a), b: flip(p.b) + flip(p.a)}", "p.b (4.0 kB)"),
        ("{a: flip(p.a), b: cumsum(p.b, 0)}", "p.a (4.0 kB, as result.a)"),
    ],
)
def test_the_report_names_what_a_call_in_place_copies(body, copied):
    source = f"type V = tensor<F32, [999]> in let f = fn(p: {{a: V, b: V}}) {{ {body} }} in"
    report = command("kinac", "-e", source, "--report").stdout
    assert copied in report if copied else "copied first" not in report


@pytest.mark.parametrize("rows, at", [(8, "1"), (9, "(sum(sin(u)) * 0).cast(I32) + 1")])
def test_a_fill_is_no_part_of_another_with_the_same_value(rows, at, checked_build):
    body = f"""let u = x.update_slice(1, 3, zeros(F32, [9, 40])) in
    (u, zeros(F32, [{rows + 1}, 40]).update_slice(0, {at}, u[:{rows}, 3:43]))"""
    want = (x := normal(9, 50, dtype=np.float32)).copy()
    want[:, 3:43] = 0
    same(run(body, x=x), (want, np.zeros((rows + 1, 40), np.float32)))
