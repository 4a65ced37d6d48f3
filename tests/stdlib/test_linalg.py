"""`linalg`: residuals beside LAPACK's, derivatives to second order, and small matrices in loops."""

import re
from functools import cache

import numpy as np
import pytest
import scipy.linalg
from kit import close, f64, normal, rejected, same, signature
from ops.oracles import assert_near, directional, interpreted

import kina
from kina.compiler.request import Request
from kina.compiler.stages import compiling

N = 147
"""Two panels of whole strips, and some rows that fill none."""


def conditioned(m, n, condition, is_positive=False):
    u, v = (np.linalg.qr(normal(size, min(m, n)))[0] for size in (m, n))
    return u * np.geomspace(1, 1 / condition, min(m, n)) @ (u if is_positive else v).T


def evaluated(body, **args):
    source = f"import linalg in let f = fn({signature(args)}) {{ {body} }} in"
    return interpreted(source)("f", *args.values())


def norm(x):
    return np.linalg.norm(np.float64(x))


def of_solve(a, b, x):
    return [norm(np.float64(a) @ x - b) / norm(a) / norm(x)]


def of_factors(a, left, right):
    return norm(np.float64(left) @ right - a) / norm(a)


def of_basis(q):
    return norm(np.float64(q).T @ q - np.eye(q.shape[1]))


def triangle(dtype, condition):
    return np.linalg.qr(conditioned(N, N, condition))[1].T.astype(dtype)


def graded(dtype, condition):
    """Symmetric, with eigenvalues of every size and two tight clusters."""
    q = np.linalg.qr(normal(N, N))[0]
    values = np.concatenate([np.geomspace(1, 1 / condition, N - 40), np.ones(20), -np.ones(20)])
    a = q * values @ q.T
    return ((a + a.T) / 2).astype(dtype)


# The call, a maker of `a`, LAPACK's answer, and the residuals of an answer.
RESIDUALS = {
    "cholesky(a)": (
        lambda T, c: conditioned(N, N, c, True).astype(T),
        lambda a, b: [scipy.linalg.cholesky(a, lower=True)],
        lambda a, b, low: [of_factors(a, low, low.T)],
    ),
    "solve_triangular(a, b)": (
        triangle,
        lambda a, b: [scipy.linalg.solve_triangular(a, b, lower=True)],
        of_solve,
    ),
    "solve(a, b)": (
        lambda T, c: conditioned(N, N, c).astype(T),
        lambda a, b: [scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)],
        of_solve,
    ),
    "qr(a)": (
        lambda T, c: conditioned(N + 20, N, c).astype(T),
        lambda a, b: scipy.linalg.qr(a, mode="economic"),
        lambda a, b, q, r: [of_factors(a, q, r), of_basis(q)],
    ),
    "lstsq(a, b)": (
        lambda T, c: conditioned(N, 35, c / 100).astype(T),
        lambda a, b: scipy.linalg.lstsq(a, b)[:1],
        lambda a, b, x: [norm(a.T @ (np.float64(a) @ x - b)) / (norm(x) + norm(b))],
    ),
    "eigh(a)": (
        graded,
        lambda a, b: scipy.linalg.eigh(a, driver="evd"),
        lambda a, b, w, v: [of_factors(a, v * w, v.T), of_basis(v)],
    ),
}


@pytest.mark.parametrize(
    "call, dtype, condition",
    [*((call, np.float64, 1e14) for call in RESIDUALS), ("cholesky(a)", np.float32, 1e5)],
)
def test_residuals_are_near_lapack_s(call, dtype, condition):
    make, lapack, residuals = RESIDUALS[call]
    a, b = make(dtype, condition), normal(N, 3, dtype=dtype)
    ours, theirs = (
        residuals(a, b, *x) for x in (evaluated(f"linalg.{call}", a=a, b=b), lapack(a, b))
    )
    assert all(np.array(ours) <= 4 * np.array(theirs)), (ours, theirs)


SMALL = {
    "cholesky(a.matmul(a.transpose()) + a * 0.01)": lambda a: np.linalg.cholesky(
        a @ a.mT + (a + a.mT) * 0.005
    ),
    "solve_triangular(a, a[0, 1], lower = false)": lambda a: np.linalg.solve(np.triu(a), a[0, 1]),
    "solve(a.flip(1), sin(a[0]))": lambda a: np.linalg.solve(a[:, ::-1], np.sin(a[0])),
    "inv(a.flip(1))": lambda a: np.linalg.inv(a[:, ::-1]),
    "slogdet(a.flip(1))": lambda a: np.linalg.slogdet(a[:, ::-1]),
    "qr(a[:, :2])": lambda a: np.linalg.qr(a[:, :2]),
    "lstsq(a[..., :2], sin(a))": lambda a: np.linalg.pinv(a[..., :2]) @ np.sin(a),
    "lstsq(a[:, :2], a[1, 0, :2])": lambda a: np.linalg.pinv(a[:, :2]) @ a[1, 0, :2],
    "eigh(a)": lambda a: np.linalg.eigh((a + a.mT) / 2),
}


@pytest.mark.parametrize("call", SMALL)
def test_derivatives_nest(call):
    """The sum of cosines has a second derivative, and ignores the sign of an eigenvector."""

    def f(a):
        y = SMALL[call](a)
        return sum(np.cos(leaf).sum() for leaf in (y if isinstance(y, tuple) else [y]))

    a, t = normal(2, 3, 3) + 3 * np.eye(3), normal(2, 3, 3)
    body = f"""
        let add = fn(total, leaf) {{ sum(cos(leaf)) + total }} in
        let f = fn(a) {{ tree_reduce(add, 0, linalg.{call}) }} in
        let along = fn(a) {{ let (_, dy) = handle f(a) with forwardMode(t) in dy }} in
        let back = fn(a) {{ let (_, g) = handle f(a) with reverseMode in sum(g * t) }} in
        (f(a), handle along(a) with forwardMode(t), handle back(a) with reverseMode)"""
    y, forward, twice, backward, gradient = evaluated(body, a=a, t=t)
    first = directional(f, [a], [t], 1e-6)
    second = (f(a + 1e-4 * t) - 2 * f(a) + f(a - 1e-4 * t)) / 1e-8
    got = y, forward, backward, twice, np.sum(gradient * t)
    assert_near(np.array(got), np.array([f(a), first, first, second, second]), 1e-5)


def test_signs_and_edge_cases_are_numpy_s():
    a, s = normal(5, 3), f64([[1, 2], [2, 4]])
    body = """(
        linalg.qr(a * 1e200), linalg.qr(a[:3]), linalg.slogdet(s), linalg.slogdet(s[:0, :0]),
        linalg.eigh(s * 0), linalg.qr(a[:0]), linalg.inv(a[none, :3][:0]),
        linalg.lstsq(a[:0], a[:0]),
    )"""
    want = [*np.linalg.qr(a * 1e200), *np.linalg.qr(a[:3]), 0, -np.inf, 1, 0, [0, 0], np.eye(2)]
    want += [*np.linalg.qr(a[:0]), np.zeros((0, 3, 3)), np.zeros((3, 3))]
    close(tuple(evaluated(body, a=a, s=s)), tuple(map(f64, want)))


def test_no_finite_answer_where_there_is_none():
    body = """(
        linalg.cholesky(s), linalg.cholesky(-s), linalg.inv(s), linalg.solve_triangular(s - 1, s),
        linalg.lstsq(a.take_along_axis(constant(I32, [0, 1, 0]).broadcast([9, 3]), 1), a),
    )"""
    for answer in evaluated(body, s=f64([[1, 2], [2, 4]]), a=normal(9, 3)):
        assert not np.isfinite(answer).all()


@cache
def kalman():
    return kina.compile_source("""
        import linalg in
        let filter = fn<?series, ?steps>(
          f: tensor<F64, [3, 3]>, ys: tensor<F64, [series, steps, 3]>,
        ) {
          let step = fn((x, p), y) {
            let s = p + eye(F64, 3) in
            let gain = linalg.solve(s, p).transpose() in
            let z = linalg.solve_triangular(linalg.cholesky(s), y - x) in
            let (x, p) = (x + (y - x).matmul(gain.transpose()), p - gain.matmul(p)) in
            ((x.matmul(f.transpose()), f.matmul(p).matmul(f.transpose()) + eye(F64, 3)), sum(z * z))
          } in
          let one = fn(ys) { let (_, e) = scan(step, (ys[0] * 0, eye(F64, 3)), ys) in e } in
          (map(one, ys), one(ys[0]))
        } in""").filter


@pytest.mark.parametrize("series, steps", [(1, 1), (37, 6)])
def test_a_kalman_filter_under_map_at_run_time_sizes(series, steps):
    f, ys = normal(3, 3) / 2, normal(series, steps, 3)
    x, p, errors = np.zeros((series, 3)), np.eye(3), []
    for y in ys.swapaxes(0, 1):
        inverse = np.linalg.inv(p + np.eye(3))
        errors.append(np.einsum("si,ij,sj->s", y - x, inverse, y - x))
        x, p = (x + (y - x) @ inverse @ p) @ f.T, f @ (p - p @ inverse @ p) @ f.T + np.eye(3)
    close(kalman()(f, ys), (np.stack(errors, 1), np.stack(errors, 1)[0]))


def test_a_half_type_is_worked_out_in_f32():
    a = normal(3, 3, dtype=np.float16)
    w, _ = evaluated("linalg.eigh(a)", a=a)
    same(w, np.float16(np.linalg.eigvalsh((f64(a) + a.T) / 2)))


def test_a_gradient_keeps_a_few_matrices():
    source = """import linalg in
        let f = fn(a: tensor<F64, [128, 128]>) { handle linalg.inv(a) with reverseMode } in"""
    with compiling(Request(source, {})) as compilation:
        report = compilation.report()
    assert float(re.search(r"an arena of ([\d.]+) kB", report)[1]) < 7 * 131


@pytest.mark.parametrize(
    "call, words",
    [
        ("inv(a.cast(I32)[:3])", "floating"),
        ("solve(a[:3], a)", "as many rows"),
        ("lstsq(a, a[0, 0])", "a vector or a matrix"),
    ],
)
def test_a_wrong_argument_is_named(call, words):
    rejected(f"import linalg in let a = tensor<F32, [4, 3]> in linalg.{call}", 1, words)


def test_a_jacobian_is_the_same_in_either_mode():
    source = """import ad in
        let bend = fn({a, b, i}) { (sin(a) * sum(b).broadcast([2]), {c: b[i] * b[i], d: i}) } in
        let hidden = fn(x) { bend({..x, a: custom_vjp(fn(a) { a }, fn(_, _, t) { t })(x.a)}) } in
        let f = fn(a: tensor<F64, [2]>, b: tensor<F64, [3]>, i: tensor<I32, [4]>) {
          let modes = (cheaper_mode(bend, {a, b, i}), cheaper_mode(hidden, {a, b, i})) in
          let _ = static_assert(modes == ("forward", "reverse"), "the modes") in
          (ad.jacobian(bend)({a, b, i}), ad.jacobian(hidden)({a, b, i}))
        } in"""
    a, b = normal(2), normal(3)
    blocks = tuple(interpreted(source)("f", a, b, np.int32([2, 0, 2, 1])))
    close(blocks[:9], blocks[9:])
    close(blocks[:2], (np.diag(np.cos(a) * b.sum()), np.outer(np.sin(a), np.ones(3))))
