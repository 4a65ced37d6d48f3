"""Generics, trees, files, loops, branches and nested handlers."""

import numpy as np
import pytest
from kit import close, derivative, f32, f64, i32, normal, rejected, run, same, value_and_gradients

import kina

LAST = """let scale = fn<T, b, d>(x: tensor<T, [..b, d]>, w: tensor<T, [d]>, by = 1) {
          x * w.broadcast([..b, d]) * by / d } in"""


def test_one_generic_at_several_types():
    x, w, y = normal(2, 3, 4), normal(4), f32([2, 4])
    close(run("(scale(x, w), y.scale(y, by = 3))", LAST, x=x, w=w, y=y), (x * w / 4, y * y * 3 / 2))


def test_generic_error_shows_the_call():
    rejected(f"{LAST}\nlet x = tensor<F32, [2, 3]> in\nscale(x, x)", 3)


def test_generics_through_an_alias():
    before = """type Linear<i, o> = {w: tensor<F64, [i, o]>, b: tensor<F64, [o]>} in
                let widen = fn<d>(p: Linear<d, 2 * d>) { p.b * d } in"""
    p = {"b": normal(6), "w": normal(3, 6)}
    close(run("widen(p)", before, p=p), p["b"] * 3)


def test_records_and_patterns():
    a, b = f32([1]), i32([2, 3])
    got = run(
        "let ({a}, (_, c)) = ({a, b}, (a, b)) in let r = {a, c} in {..r, a: a + 1, d: (c, r.a)}",
        a=a,
        b=b,
    )
    same(got, {"a": a + 1, "c": b, "d": (b, a)})


def test_functions_are_values():
    before = """let twice = fn(f) { fn(x) { f(f(x)) } } in
                let k = 3 in let times_k = fn(x) { x * k } in let k = 100 in
                let (g, n) = (twice(times_k), [5, 6, 7][-1]) in"""
    same(run("g(x) + n", before, x=f32([1, 2])), f32([16, 25]))


def test_compile_time_if_keeps_one_branch():
    before = "let flat = fn(x) { if rank(x) == 2 then x.transpose([1, 0]) else x } in"
    same(
        run("(flat(a), flat(b))", before, a=f32([[1, 2]]), b=f32([3])), (f32([[1], [2]]), f32([3]))
    )


def test_imports_and_defines(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/two.kina").write_text("let two = 2 in")
    (tmp_path / "parts/lib.kina").write_text(
        """import "two.kina" as t in type V<n> = tensor<F32, [n]> in
           let double = fn(x) { x * t.two } in"""
    )
    main = tmp_path / "main.kina"
    main.write_text(
        """import "parts/lib.kina" as lib in let n = 2 in
           let f = fn(x: lib.V<n>) { lib.double(x) } in"""
    )
    same(kina.compile(main, defines={"n": 3}).f(f32([1, 2, 3])), f32([2, 4, 6]))
    (tmp_path / "parts/two.kina").write_text("let two = 5 in")
    same(kina.compile(main, defines={"n": 3}).f(f32([1, 2, 3])), f32([5, 10, 15]))
    with pytest.raises(kina.CompileError, match="typo"):
        kina.compile(main, defines={"typo": 3})


def test_gradient_of_a_tree():
    p, i = {"t": normal(3, 2), "pair": (normal(2), i32([7]))}, i32([2, 2])
    before = "let f = fn(p, i, k) { let (v, _) = p.pair in sum(gather(p.t, i), 0) * v * k } in"
    row, v = p["t"][2], p["pair"][0]
    want = {"t": np.array([[0, 0], [0, 0], 6 * v]), "pair": (6 * row, i32([0]))}
    close(run("handle f(p, i, 3) with reverseMode", before, p=p, i=i), (6 * row * v, want))


def test_tree_map_and_reduce():
    p = {"a": f32([1, 2]), "b": (f32(3), f32([[4]]))}
    got = run(
        """(tree_map(fn(x, k) { x * k }, p, {a: 2, b: 10}),
           tree_reduce(fn(s, x) { s + sum(x) }, 0, p))""",
        p=p,
    )
    same(got, ({"a": f32([2, 4]), "b": (f32(30), f32([[40]]))}, f32(10)))


def test_leaves_go_in_order_of_name():
    body = "let (n, p) = tree_scan(fn(n, leaf) { (n + 1, leaf + n) }, 1, zeros(P)) in (p, x * n)"
    got = run(
        body, "type P = {z: tensor<F32, []>, a: (tensor<I32, [1]>, tensor<F32, []>)} in", x=f32(1)
    )
    same(got, ({"a": (i32([1]), f32(2)), "z": f32(3)}, f32(4)))


def test_compile_time_lists():
    body = """let (s, _) = fold(fn((s, k), i) { ([..s, i + k], k) }, ([], floor(5 / 2)),
                                range(2)) in
              x.broadcast(s) * len(s) + 0x10"""
    same(run(body, x=f32(1)), f32(np.full((2, 3), 18)))


def test_a_metric_stays_out_of_the_gradient():
    x = f32([1, 2])
    same(
        run(
            "handle f(x) with reverseMode((1, 0))",
            "let f = fn(x) { (sum(x), {squares: x * x}) } in",
            x=x,
        ),
        ((f32(3), {"squares": x * x}), f32([1, 1])),
    )


def test_scan_is_differentiated_through_carry_items_and_captures():
    def rnn(h, xs, w):
        return np.array([h := np.tanh(h @ w + x) for x in xs]) * h

    body = """let (h, hs) = scan(fn(h, x) { let h = tanh(matmul(h, w) + x) in (h, h) }, h, xs) in
              hs * h.broadcast(shape(hs))"""
    value_and_gradients(body, rnn, h=normal(3), xs=normal(5, 3), w=normal(3, 3))


def test_nested_folds():
    body = "fold(fn(c, row) { fold(fn(c, v) { sin(c) * v }, c, row) + c }, c, xs)"
    value_and_gradients(
        body,
        lambda c, xs: [c := np.sin(np.sin(c) * u) * v + c for u, v in xs][-1],
        c=normal(),
        xs=normal(3, 2),
    )


def test_a_long_loop_stays_a_loop():
    same(
        run("fold(fn(c, i) { c + i.cast(I64) }, c, iota(I32, [3000000], 0))", c=np.array(0)),
        np.array(3000000 * 2999999 // 2),
    )


@pytest.mark.parametrize("x, want", [(4.0, (2.0, 0.25)), (-3.0, (9.0, -6.0))])
def test_run_time_if_differentiates_the_chosen_branch(x, want):
    close(
        run(
            "handle f(x) with reverseMode",
            "let f = fn(x) { if x > 0 then sqrt(x) else x * x } in",
            x=f64(x),
        ),
        tuple(map(f64, want)),
    )


def test_seed_and_forward_mode():
    x, w, t, ct = normal(3), normal(3, 2), normal(3), normal(2)
    body = """let f = fn(x) { matmul(x, w) } in
              (handle f(x) with reverseMode(ct), handle f(x) with forwardMode(t))"""
    close(run(body, x=x, w=w, t=t, ct=ct), ((x @ w, w @ ct), (x @ w, t @ w)))


GRAD = "let grad = fn(f) { fn(x) { let (_, g) = handle f(x) with reverseMode in g } } in"


def test_third_derivative():
    x = normal(4)
    close(run("grad(grad(grad(fn(x) { sin(2 * x) })))(x)", GRAD, x=x), -8 * np.cos(2 * x))


def test_hessian_times_vector_both_ways():
    x, v, w = normal(3), normal(3), normal(3, 3)
    body = """let df = grad(fn(x) { sum(tanh(matmul(x, w))) }) in
              let (_, a) = handle df(x) with forwardMode(v) in
              let (_, b) = handle df(x) with reverseMode(v) in (a, b)"""
    want = derivative(lambda x: (w @ (1 - np.tanh(x @ w) ** 2)) @ v, {"x": x}, "x")
    same(run(body, GRAD, x=x, v=v, w=w), (want, want), 1e-6, 1e-8)


def test_inner_handler_keeps_the_outer_variable_apart():
    close(run("grad(fn(x) { x * grad(fn(y) { x + y })(x) })(x)", GRAD, x=f64(1)), f64(1))


def test_half_precision_rounds_each_step():
    w, g = normal(99, dtype="e"), normal(99, dtype="e")
    same(run("(w - g * g, w % g)", w=w, g=g), (w - g * g, np.fmod(w, g)))
    same(run("sum(ones(BF16, [4096])).cast(F32) + x", x=f32(0)), f32(4096))


def test_bits():
    x = np.array([1, 0x80000001], np.uint32)
    same(
        run("bit_xor(shift_left(x, 1), shift_right(x, 31)) - 3", x=x),
        ((x << 1) ^ (x >> 31)) - np.uint32(3),
    )


@pytest.mark.parametrize(
    "line",
    [
        "fold(fn(c, v) { c.cast(F64) }, x, x)",
        "fold(fn(c, v) { c + v }, 0, x)",
        "if x > 0 then x else x",
        "if sum(x) > 0 then x else sum(x)",
        "{a: x}.b",
        "tree_map(fn(a, b) { a }, {a: x}, {b: x})",
        "let r = fn(x) { r(x) } in r(x)",
        "import nothing in x",
        "handle sin(1) with reverseMode",
        "handle sin(x) with reverseMode(sum(x))",
        "let y: tensor<F32, [4]> = x in y",
        "handle (fn(x) { (x, x) })(x) with reverseMode",
        'let _ = static_assert(rank(x) == 2, "needs a matrix") in x',
    ],
)
def test_rejected(line):
    rejected(f"let x = tensor<F32, [3]> in\n{line}", 2)
