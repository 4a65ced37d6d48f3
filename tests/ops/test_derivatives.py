"""Derivatives through loops, branches and other handlers, at kinks, and in half types."""

from functools import cache

import numpy as np
import pytest
from kit import f64, nan, normal, same
from ops.oracles import DTYPES, assert_near, compiled, directional, gradients, interpreted

pytestmark = pytest.mark.parametrize("engine", [interpreted, compiled])

PRELUDE = """
import nn in
let row = fn(m, i) { m.slice(0, i, 1).reshape([3]) } in
let grad = fn(f) { fn(x) { let (_, g) = handle f(x) with reverseMode in g } } in
let with_metric = fn(x) { (x * x, log(x - 1)) } in
let steps = fn(n) { iota(I32, [n], 0) } in
"""

# Functions of a vector `v` of 3 and a matrix `m` of 4 by 3.
PROGRAMS = {
    "carry_and_items": "fold(fn(c, x) { tanh(c * x) }, v, m)",
    "stacks": "let (c, ys) = scan(fn(c, x) { (c * sin(x), c * c) }, v, m) in c * sum(ys, 0)",
    "stack_alone": "let (_, ys) = scan(fn(c, x) { (c + x, exp(c)) }, v, m) in ys",
    "capture": "fold(fn(c, x) { sin(c + x * v) * exp(v) }, v, m)",
    "carry_that_starts_constant": "fold(fn(c, x) { c * x + v }, ones_like(v), m)",
    "carry_that_ignores_its_past": "fold(fn(c, x) { x * v }, v, m)",
    "rotating_carries": """
        let step = fn(all, x) { let (a, b, c) = all in (b * x, c, sin(a)) } in
        let (a, _, _) = fold(step, (ones_like(v), v, ones_like(v)), m) in a""",
    "counter": """
        let step = fn(both, x) { let (n, c) = both in (n + 1, sin(c) * m.gather(n) + x) } in
        let (_, c) = fold(step, (full(I32, [], 0), v), m) in c""",
    "slices_of_a_capture": "fold(fn(c, i) { sin(c * row(m, i)) + row(m, 0) }, v, steps(4))",
    "updates_of_a_carry": """
        let step = fn(c, i) { c.update_slice(0, i + 1, (sin(row(c, i)) * v).reshape([1, 3])) } in
        fold(step, m, steps(3))""",
    "recurrent_network": """
        let w = m.slice(0, 0, 3) in
        let step = fn(h, x) { nn.softmax(nn.layer_norm(h.matmul(w.transpose()), v, x)) } in
        fold(step, v, m)""",
    "nested_loops": """
        fold(fn(c, x) { fold(fn(d, y) { sin(d * y + x) }, c, m) * v }, v, m.slice(0, 0, 2))""",
    "no_iterations": "fold(fn(c, x) { c * x * v }, sin(v), m.slice(0, 0, 0))",
    "long_chain_in_a_loop": """
        fold(fn(c, x) { fold(fn(d, _) { sin(d) + x * 0.1 }, c, range(8)) }, v, m)""",
    "branch": "if sum(v) > 0 then exp(v * row(m, 1)) * v else sin(sum(m, 0) * v)",
    "branch_that_ignores_a_value": "v * (if sum(v) > 0 then row(m, 2) else ones_like(v))",
    "branch_in_a_loop": """
        let step = fn(c, x) { if sum(x) > 0 then tanh(c * x) * max(c).broadcast([3]) else c + v } in
        fold(step, v, m)""",
    "loop_in_a_branch": """
        if sum(v) > 0 then fold(fn(c, x) { sin(c * x) }, v, m)
        else if max(m) > 0 then v * v else v""",
    "overlapping_slices": """
        m.slice(0, 0, 3) * m.slice(0, 1, 3) * sum(m.slice(1, 1, 2)).broadcast([3, 3])""",
    "slices_with_a_gap": "row(m, 3) * row(m, 0) * v",
    "slices_beside_the_whole": "sin(m) * (row(m, 1) * v).broadcast([4, 3])",
    "gradient_in_a_loop": "fold(fn(c, x) { c - grad(fn(p) { sin(p * x) * v })(c) * 0.5 }, v, m)",
    "gradient_of_a_loop": "grad(fn(p) { fold(fn(c, x) { sin(c * x) }, p, m) })(v)",
}  # fmt: skip


@cache
def programs(engine):
    typed = "v: tensor<F64, [3]>, m: tensor<F64, [4, 3]>"
    exports = [PRELUDE]
    for name, body in PROGRAMS.items():
        exports.append(f"""
            let value_{name} = fn({typed}) {{ let y = {body} in sum(sin(y)) }} in
            let derivatives_{name} = fn({typed}, dv: tensor<F64, [3]>, dm: tensor<F64, [4, 3]>) {{
              let derivative = fn(v, m) {{
                let (_, a, b) = handle value_{name}(v, m) with reverseMode in (a, b)
              }} in
              let along = fn(v, m) {{
                let (_, dy) = handle value_{name}(v, m) with forwardMode(dv, dm) in dy
              }} in
              (
                handle derivative(v, m) with forwardMode(dv, dm),
                handle derivative(v, m) with reverseMode((dv, dm)),
                handle along(v, m) with reverseMode,
              )
            }} in""")
    return engine("\n".join(exports))


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_differences(engine, name):
    run = programs(engine)
    v, m, direction = normal(3), normal(4, 3), [normal(3), normal(4, 3)]

    def f(*point):
        return run(f"value_{name}", *point)[0]

    def derivative(which):
        return lambda *point: run(f"derivatives_{name}", *point, *direction)[which]

    for point in [v, m], [-v, m]:  # one for each branch
        # Second order is checked against differences of the first, which is checked itself.
        first = gradients(f, point, 1e-6)
        second = [directional(derivative(which), point, direction, 1e-6) for which in (0, 1)]
        wanted = [*first, *second, *first, *second, directional(f, point, direction, 1e-6), *second]
        for got, want in zip(run(f"derivatives_{name}", *point, *direction), wanted, strict=True):
            assert_near(got, want, 1e-6)


# A function of `x`, a point, and the exact gradient there.
EXACT = [
    ("abs(x)", [0, -2], [0, -1]),
    ("maximum(x, 1) + minimum(x, 2) * 4", [1, 2], [4.5, 3]),
    ("max(x) + min(x) * 3", [5, 5, 1, 1, 1], [0.5, 0.5, 1, 1, 1]),
    ("floor(x) + ceil(x) + sign(x)", [0, 1], [0, 0]),
    ("pow(x, 0) + pow(x, 1) + pow(x, 2)", [0, 3], [1, 7]),
    ("pow(x, constant(F64, [0, 0, 0, 1]))", [0, 5e-324, nan, 0], [0, 0, 0, 1]),
    ("pow(zeros_like(x), x)", [-1, 0, 2], [0, 0, 0]),
    ("full(F64, [1], 1) % x", [0.1], [-9]),
    ("where(x > 0, sqrt(x), 0)", [-1, 4], [0, 0.25]),
    ("if sum(x) > 0 then sqrt(x) else x * x", [-3], [-6]),
    ("x * stop_gradient(x)", [3], [3]),
    ("grad(fn(y) { y * stop_gradient(y * y) })(x)", [3], [0]),
    ("x * grad(fn(y) { x + y })(x)", [3], [1]),
    ("grad(grad(grad(fn(y) { y * y * y * y * y })))(x)", [2], [240]),
    ("let (_, g) = handle with_metric(x) with reverseMode((1, 0)) in g", [1], [2]),
    ("fold(fn(c, _) { c * x }, ones_like(x), steps(10))", [2, 0], [5120, 0]),
]  # fmt: skip


@cache
def exact(engine):
    exports = [
        f"let case{number} = fn(x: tensor<F64, [{len(x)}]>) {{ grad(fn(x) {{ {body} }})(x) }} in"
        for number, (body, x, _) in enumerate(EXACT)
    ]
    return engine("\n".join([PRELUDE, *exports]))


@pytest.mark.parametrize("number", range(len(EXACT)), ids=[body for body, _, _ in EXACT])
def test_exact_gradient(engine, number):
    _, x, want = EXACT[number]
    same(exact(engine)(f"case{number}", f64(x))[0], f64(want))


def test_half_cotangents_are_summed_in_f32(engine):
    """In BF16 itself, a sum of ones stalls at 256."""
    run = engine(f"""{PRELUDE}
        let sums = fn(x: tensor<BF16, [1]>) {{ (
          grad(fn(x) {{ fold(fn(c, _) {{ c + x }}, zeros_like(x), steps(512)) }})(x),
          grad(fn(x) {{ fold(fn(c, _) {{ c + x }}, zeros_like(x), range(512)) }})(x),
          grad(fn(x) {{ x.gather(zeros(I32, [512])) }})(x),
        ) }} in""")
    assert [float(total[0]) for total in run("sums", np.ones(1, DTYPES["BF16"]))] == [512] * 3
