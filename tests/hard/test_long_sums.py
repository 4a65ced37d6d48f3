"""Sums that would stall if one F32 accumulator took all their terms."""

from functools import partial

import numpy as np
import pytest
from kit import f32, run, same
from ops.oracles import compiled

from hard.engines import Cases, on_device
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.product_tiles import Problem, best_parts

engines = pytest.mark.parametrize("engine", [compiled, partial(on_device, tiles=False)])

# Added one at a time to either end, in F32, every 1 is lost.
TERMS = np.ones((2, 3, 1000), np.float32)
TERMS[0, 0, 0] = TERMS[-1, -1, 0] = 2**25
BEFORE = """import ad in
let pick = fn(w, (i, t)) { sum(w[i] * t) } in
let total = fn(f, xs) { fold(fn(c, x) { c + f(x) }, zeros(F32, []), xs) } in
let rows = fn(xs) { tree_map(fn(x) { x.reshape([6, 1000]) }, xs) } in
let listed = fn((i, t)) { map(fn(n) { (i[n], t[n]) }, range(6)) } in
"""
# Each gives the sum of `TERMS` times `w[0]`.
GATHERS = {
    "loop": "total(fn(x) { pick(w, x) }, rows(xs))",
    "unrolled": "total(fn(x) { pick(w, x) }, listed(rows(xs)))",
    "along an axis": "total(fn((i, t)) { sum(w.take_along_axis(i, 0) * t) }, rows(xs))",
}
SCATTERS = {
    "counts": "fold(fn(w, (i, t)) { w.scatter_add(i, t) }, w, rows(xs))",
    "nested counts": "fold(fn(w, x) { fold(fn(w, (i, t)) { w.scatter_add(i, t) }, w, x) }, w, xs)",
}
ARGUMENTS = {"w": f32([0, 0, 0]), "i": np.zeros(TERMS.shape, np.int32), "t": TERMS}
BODIES = {name: f"ad.grad(fn(w) {{ {body} }})(w)" for name, body in GATHERS.items()} | SCATTERS
TENTHS = {
    "transposed": ("sum(x.transpose(), 1)", (16000, 16), 16000),
    "short runs": ("sum(x[..., :2], [1, 2])", (2, 8000, 3), 16000),
    "windows": ("sum(x.windows(0, 16000), 1)", (16015,), 16000),
}
CASES = Cases(
    BEFORE,
    {
        **{name: (f"let xs = (i, t) in {body}", ARGUMENTS) for name, body in BODIES.items()},
        **{name: (body, {"x": np.full(n, f32(0.1))}) for name, (body, n, _) in TENTHS.items()},
    },
)


@engines
@pytest.mark.parametrize("name", BODIES)
def test_small_terms_beside_a_large_one(engine, name):
    (got,) = CASES.run(engine, name)
    assert abs(float(got[0]) - TERMS.sum(dtype=float)) < 16


@engines
@pytest.mark.parametrize("name", TENTHS)
def test_a_row_that_is_out_of_order_in_memory(engine, name):
    (got,) = CASES.run(engine, name)
    same(got, np.full_like(got, TENTHS[name][2] / 10), 1e-5)


def test_terms_are_counted_through_loops_branches_and_checkpoints():
    inner = "total(fn(t) { w * t }, x)"
    steps = [inner, f"checkpoint(fn() {{ {inner} }})()", f"if x[0] > 0 then {inner} else w"]
    carried = """let step = checkpoint(fn((c, w), t) { (c + w * t, w) }) in
        let (c, _) = fold(step, (w * 0, w), t.reshape([-1])) in c"""
    bodies = [*(f"total(fn(x) {{ {step} }}, t)" for step in steps), carried]
    gradients = ", ".join(f"ad.grad(fn(w) {{ {body} }})(w)" for body in bodies)
    got = run(f"({gradients})", BEFORE, w=f32(1), t=np.full((4000, 4), f32(0.1)))
    same(got, (f32(1600),) * 4, 1e-6)


def test_a_very_deep_product_on_tensor_cores_is_cut_into_parts():
    for depth, fewest in (2**19, 8), (2**25, 32):
        problem = Problem(1, 8192, 8192, depth, True, True)
        assert best_parts(problem, problem, Gpu("sm_90a")) >= fewest
