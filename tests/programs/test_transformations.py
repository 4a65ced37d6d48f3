"""`map`, `while_loop`, `checkpoint`, custom rules and `ad`, alone and nested."""

import itertools

import numpy as np
import pytest
from kit import close, f32, f64, i32, inf, nan, run, same, signature
from ops.oracles import compiled, interpreted

import kina
from kina.transforms.ad import ReverseADPass
from kina.transforms.batching import MapsToScansPass
from kina.transforms.destructure import DestructurePass
from kina.transforms.inline import InlinePass

PRELUDE = """
import ad in
let d = ad.grad in
let tangent = fn(f) { fn(x) { let (_, t) = handle f(x) with forwardMode(1) in t } } in
let newton = fn(a) {
  let error = fn(x) { x * x * x + x - a } in
  let step = fn(x) { x - error(x) / (3 * x * x + 1) } in
  while_loop(fn(x) { abs(error(x)) > 1e-13 }, step, ones_like(a))
} in
let root = custom_jvp(newton, fn(a, x, da) { da / (3 * x * x + 1) }) in
let clip = custom_vjp(fn(x, limit) { x }, fn((x, limit), y, ct) { (ct.minimum(limit), 0) }) in
let times = custom_vjp(matmul, fn((a, b), y, ct) {
  (ct.matmul(b.transpose()), a.transpose().matmul(ct))
}) in
let twice = iota(I32, [2], 0) in
"""
rng = np.random.default_rng(0)
V, X, W = rng.normal(size=3), rng.normal(size=(5, 3)), rng.normal(size=(3, 2))
CUBE = rng.normal(size=(4, 2, 3))
FIRST_ROWS = X[:, 0] > 0


def case(body, want, **arguments):
    return body, want if isinstance(want, tuple) else (want,), arguments


CASES = {
    "a_tree_with_a_shared_weight": case(
        "map(fn({r, s}) { tanh(r.matmul(w)) * s.broadcast([2]) }, {r: x, s: x[:, 0]})",
        np.tanh(X @ W) * X[:, :1],
        x=X,
        w=W,
    ),
    "nested_maps": case("map(fn(p) { map(fn(q) { sum(p * q) }, x) }, x[:2])", X[:2] @ X.T, x=X),
    "a_list": case("v.broadcast(map(fn(n) { n + 1 }, [1, 2]))", np.stack([V, V]), v=V),
    "no_rows_check_nothing": case(
        "map(fn(r) { r + v.gather(i) }, v[:0])", np.zeros(0), v=V, i=i32(9)
    ),
    "a_gradient_for_each_row": case(
        "map(fn(r) { d(fn(w) { sin(r.matmul(w)) })(w) }, x)",
        X[:, :, None] * np.cos(X @ W)[:, None],
        x=X,
        w=W,
    ),
    "a_scan_in_a_map": case(
        "map(fn(r) { scan(fn(c, (a, b)) { (c + a * b, c) }, zeros(F64, []), (r, v)) }, x)",
        (X @ V, np.cumsum(X * V, 1) - X * V),
        x=X,
        v=V,
    ),
    "a_branch_not_taken": case(
        """let row = fn(t) { fn((v, i)) { if v > 0 then sqrt(v) * t.gather(i) / v else v } } in
           handle (fn(x, t) { map(row(t), (x, i)) })(x, t) with reverseMode""",
        (f64([4, 0, -1]), f64([-0.5, 1, 1]), f64([0, 0.5])),
        x=f64([4, 0, -1]),
        i=i32([1, 99, -5]),
        t=f64([0, 8]),
    ),
    "a_branch_not_taken_and_a_shared_product": case(
        """let row = fn(w) { fn(r) { if r[0] > 0 then sum(log(r[:1]).matmul(w[:1])) else r[0] } } in
           d(fn(w) { map(row(w), x) })(w)""",
        np.outer([np.log(X[FIRST_ROWS, 0]).sum(), 0, 0], [1, 1]),
        x=X,
        w=W,
    ),
    "a_branch_that_no_row_takes": case(
        "d(fn(s) { map(fn(r) { if r > 9 then sqrt(s) * v.gather(i) else s }, v) })(s)",
        f64(3),
        v=V,
        s=f64(-1),
        i=i32(7),
    ),
    "an_infinite_gradient_stays_infinite": case(
        "d(fn(s) { map(fn(r) { if r >= 0 then sqrt(r * s) else r }, v) })(s)",
        f64(inf),
        v=f64([1, -1]),
        s=f64(0),
    ),
    "loops_of_different_lengths": case(
        """let walk = fn(i) { while_loop(fn((i, _)) { i < 3 }, fn((i, s)) { (i + 1, s + v[i]) },
                                         (i, zeros(F64, []))) } in
           map(walk, starts)""",
        (i32([3, 3, 7]), f64([V.sum(), V[2], 0])),
        v=V,
        starts=i32([0, 2, 7]),
    ),
    "a_loop_that_would_never_end_in_a_branch_not_taken": case(
        "map(fn(x) { if x > 0 then while_loop(fn(x) { x < 9 }, fn(x) { x * 2 }, x) else x }, x)",
        f64([16, -1, 0, 12]),
        x=f64([1, -1, 0, 3]),
    ),
    "a_loop_of_no_steps_checks_nothing": case(
        "while_loop(fn(s) { s > 9 }, fn(s) { s - v.gather(i) }, s)", f64(1), v=V, s=f64(1), i=i32(9)
    ),
    "forward_mode_through_while": case(
        "map(tangent(newton), a)", f64([1 / 13, 1 / 28]), a=f64([10, 30])
    ),
    "a_while_off_the_gradients_path": case(
        "d(fn(a) { a * newton(stop_gradient(a)) })(a)", f64(2), a=f64(10)
    ),
    "implicit_derivatives_to_any_order": case(
        "(d(root)(a), tangent(root)(a), d(d(root))(a), d(tangent(root))(a), tangent(d(root))(a))",
        tuple(map(f64, (0.25, 0.25, -0.09375, -0.09375, -0.09375))),
        a=f64(2),
    ),
    "a_rule_under_a_map_and_a_branch": case(
        "d(fn(a) { map(fn(a) { if a > 0 then root(a) else a }, a) })(a)",
        f64([1 / 13, 1, 0.25]),
        a=f64([10, -inf, 2]),
    ),
    "a_linear_rule_with_a_loop_and_trees": case(
        """let total = custom_jvp(
             fn({v, n}, scale) { sum(v) * scale },
             fn((_, scale), y, ({v}, _)) { fold(fn(c, e) { c + e * scale }, zeros_like(y), v) },
           ) in
           let (_, {v}) = handle total({v, n: twice}, 3) with reverseMode in v""",
        np.full(3, 3.0),
        v=V,
    ),
    "a_rule_sees_each_row_and_each_iteration": case(
        """let limit = full(F64, [], 2) in
           (d(fn(s) { map(fn(r) { r * clip(s, limit) }, v) })(s),
            d(fn(s) { fold(fn(c, r) { c + r * clip(s, limit) }, zeros_like(s), v) })(s))""",
        (f64(5), f64(5)),
        v=f64([1, 3, 4]),
        s=f64(1),
    ),
    "the_gradients_of_a_shared_argument_are_summed": case(
        "d(fn(w) { map(fn(m) { if m[0, 0] > 0 then times(m, w) else m[:, :2] }, c) })(w)",
        np.outer(CUBE[CUBE[:, 0, 0] > 0].sum((0, 1)), [1, 1]),
        c=CUBE,
        w=W,
    ),
    "a_captured_constant": case(
        "d(custom_vjp(fn(x) { x * v }, fn(x, y, ct) { ct * v * 2 }))(v)", 2 * V, v=V
    ),
    "jacobians_of_trees": case(
        "ad.jacobian(fn((v, w)) { (v.matmul(w), sum(v)) })((v, w))",
        (W.T, np.einsum("i,jk->jik", V, np.eye(2)), np.ones(3), np.zeros((3, 2))),
        v=V,
        w=W,
    ),
    "a_hessian_over_custom_vjp": case(
        "ad.hessian(fn(v) { exp(times(v[none], w)) })(v)", (W * np.exp(V @ W)) @ W.T, v=V, w=W
    ),
    "seeds_that_are_dropped_and_multiplied": case(
        """let g = fn(seed) { let (_, g) = handle sqrt(z) with reverseMode(seed) in g } in
           let t = fn(seed) { let (_, t) = handle sqrt(z) with forwardMode(seed) in t } in
           let (zero, folded) = (zeros_like(z), zeros_like(z) * 2) in
           let in_a_loop = fold(fn(c, _) { c + g(folded) }, zero, twice) in
           (g(0), g(zero), t(zero), g(folded), t(folded), g(zero.broadcast([1])[0]), in_a_loop,
            d(fn(z) { sqrt(z) * (zeros_like(z) * 2) })(z))""",
        tuple(map(f64, (0, 0, 0, nan, nan, nan, nan, nan))),
        z=f64(0),
    ),
}

# Each of these leaves the meaning of an elementwise function as it is.
WRAPPERS = {
    "map": "fn(x) { map(f, x.broadcast([2, ..shape(x)]))[1] }",
    "checkpoint": "checkpoint(f)",
    "custom_jvp": "custom_jvp(f, fn(x, y, dx) { dx * d(f)(x) })",
    "custom_vjp": "custom_vjp(f, fn(x, y, ct) { ct * d(f)(x) })",
    "loop": "fn(x) { fold(fn(c, _) { c + f(x + c * 0) / 2 }, zeros_like(x), twice) }",
    "branch": "fn(x) { if sum(x) > -99 then f(x) else x }",
}
for (first, outer), (second, inner) in itertools.product(WRAPPERS.items(), repeat=2):
    CASES[f"{first}_around_{second}"] = case(
        f"let f = sin in let f = {inner} in let f = {outer} in (d(f)(v), map(d(d(f)), v))",
        (np.cos(V), -np.sin(V)),
        v=V,
    )


def source_of(names):
    exports = (f"let {n} = fn({signature(CASES[n][2])}) {{ {CASES[n][0]} }} in" for n in names)
    return "\n".join([PRELUDE, *exports])


def looped(text):
    return interpreted(text, (InlinePass, DestructurePass, MapsToScansPass, ReverseADPass))


@pytest.fixture(scope="module", params=[compiled, looped])
def call(request):
    return request.param(source_of(CASES))


@pytest.mark.parametrize("name", CASES)
def test_case(call, name):
    _, want, arguments = CASES[name]
    close(tuple(call(name, *arguments.values())), want)


@pytest.mark.parametrize(
    "body",
    [
        "while_loop(fn(i) { x[i] > 0 }, fn(i) { i + 1 }, zeros(I32, []))",
        "map(fn(r) { if r > 0 then x[r.cast(I32)] else r }, x)",
    ],
)
def test_an_index_error_is_raised(body):
    with pytest.raises(kina.RunError, match="out of range"):
        run(body, x=f32([1, 1, 3]))


def test_a_checkpoint_keeps_the_bits_of_a_half_type():
    layers = "fold(WRAP(fn(x, w) { x + tanh(x.matmul(w)) }), x, ws)"
    body = f"handle (fn(x, ws) {{ {layers} }})(x, ws) with reverseMode"
    both = f"({body.replace('WRAP', 'checkpoint')}, {body.replace('WRAP', '')})"
    same(*run(both, x=X.astype(np.float16), ws=rng.normal(size=(4, 3, 3)).astype(np.float16)))
