"""Calling a build whose sizes are known only at run time, from Python and from `kinac --run`."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import f32, i32, normal, run_main, same

import kina
from kina.tools.kinac import main

PROGRAM = """\
let add = fn<?n>(x: tensor<F32, [n]>, p: {i: tensor<I32, []>, y: tensor<F32, [n]>}) {
  ((x + p.y)[p.i], concat((x, p.y), 0))
} in
let inner = fn<?n>(x: tensor<F32, [n]>) {
  x.windows(0, 3).sum(1).reshape([-1, 2])
} in
let outer = fn<?n>(x: tensor<F32, [n]>) { x[:, none].broadcast([n, n]) } in
let tangle = fn<?a, ?b>(x: tensor<F64, [a, 8]>, y: tensor<F64, [b, 8]>, w: tensor<F64, [8, 40]>) {
  let (p, q) = (cumsum(x.matmul(w), 0), cumsum(y.matmul(w), 0)) in
  let r = cumsum(p.matmul(q.transpose([1, 0])), 1) in
  let s = cumsum(w.transpose([1, 0]).matmul(w), 0) in
  cumsum(r.matmul(q).matmul(s), 1) + cumsum(p[1:], 0).sum(0).broadcast([a, 40])
} in
"""


@pytest.fixture(scope="module")
def built():
    return kina.compile_source(PROGRAM)


@pytest.fixture(params=["built", "evaluated"])
def m(request, built):
    return built if request.param == "built" else kina.compile_source(PROGRAM, trap_nan=True)


def ones(n):
    return np.ones(n, np.float32)


def test_the_signature_shows_the_sizes(built):
    assert "inner<?n>(x: tensor<F32, [n]>)" in repr(built)
    assert built.add.result[1].at({"n": 4}) == kina.TensorType("F32", (8,))


def test_results_follow_the_arguments_whatever_their_layout(m):
    for n in 1, 5, 5, 300, 2:
        x = np.arange(2 * n, dtype=np.float32)
        for given in x[:n], x[::2], x[:n].astype(">f4"):
            picked, joined = m.add(given, {"i": n - 1, "y": x[n:]})
            same(joined, np.concatenate([given, x[n:]]).astype(np.float32))
            assert picked == given[-1] + x[-1]
        out = f32(0), np.zeros(4 * n, np.float32)[::2]
        assert m.add(x[:n], {"i": 0, "y": x[n:]}, out=out) is out
        same(out[1], x)


@pytest.mark.parametrize(
    ("n", "words"),
    [
        (0, "`n` is 0, but a run-time size is at least 1"),
        (1, "`n` is 1, which breaks a requirement at <source>:5:"),
        (5, "`n` is 5, which breaks a requirement at <source>:5:"),
    ],
)
def test_a_broken_requirement_is_named_and_nothing_is_written(m, n, words):
    out = np.full((1, 2), 7, np.float32)
    for x in ones(n), ones(2 * n)[::2]:
        for options in {}, {"out": out}:
            with pytest.raises(kina.ArgumentError, match=f"^inner: {words}"):
                m.inner(x, **options)
    same(out, f32([[7, 7]]))
    same(m.inner(ones(4), out=out), f32([[3, 3]]))


def test_what_is_wrong_with_an_argument_is_named(m):
    def refused(words, x, y, **options):
        with pytest.raises(kina.ArgumentError, match=re.escape(words)):
            m.add(x, {"i": 0, "y": y}, **options)

    refused("`p.y` needs tensor<F32, [3]>", ones(3), ones(4))
    refused("(`n` is 3 in `x`)", ones(3), ones(4))
    refused("`out.1` needs tensor<F32, [6]>", ones(3), ones(3), out=(f32(0), ones(7)))
    refused("astype", np.ones(3), ones(3))
    for x in ones((3, 1)), f32(1), [1.0], None:
        refused("`x` needs tensor<F32, [n]>", x, ones(3))


def test_an_index_is_checked_against_this_call(built):
    built.add(ones(9), {"i": i32(5), "y": ones(9)})
    with pytest.raises(kina.RunError, match=re.escape("5 is not in [0, 3)")):
        built.add(ones(3), {"i": i32(5), "y": ones(3)})


def test_a_result_too_large_for_memory_is_an_error(built):
    with pytest.raises(kina.RunError, match=r"out of memory.*`n` is 500000"):
        built.outer(ones(500_000))
    with pytest.raises(kina.ArgumentError, match="`n` is 600000, which breaks a requirement"):
        built.outer(ones(600_000))


def check_tangle(tangle, a, b):
    rng = np.random.default_rng([a, b])
    x, y, w = (rng.integers(-2, 3, shape).astype(float) for shape in ((a, 8), (b, 8), (8, 40)))
    p, q = np.cumsum(x @ w, 0), np.cumsum(y @ w, 0)
    r, s = np.cumsum(p @ q.T, 1), np.cumsum(w.T @ w, 0)
    same(tangle(x, y, w), np.cumsum(r @ q @ s, 1) + np.cumsum(p[1:], 0).sum(0), 1e-12)


def test_concurrent_callers_may_have_different_sizes(built):
    sizes = random.Random(0).choices([1, 2, 7, 64, 150], k=120)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_tangle, [built.tangle] * 60, sizes[:60], sizes[60:]))


def test_the_arena_keeps_live_buffers_apart_at_every_size(checked_build):
    tangle = kina.compile_source(PROGRAM, exports=["tangle"]).tangle
    for a, b in (1, 1), (1, 300), (300, 1), (3, 70), (200, 200):
        check_tangle(tangle, a, b)


def test_jit_builds_once_for_all_marked_sizes(tmp_path, recwarn):
    (path := tmp_path / "m.kina").write_text(
        "let f = fn<?n, d>(p: {w: (tensor<F32, [d]>, tensor<F32, [n, d]>)}, by = 1) {\n"
        "  let (w, x) = p.w in x.matmul(w[:, none]) * by / n\n"
        "} in"
    )
    m = kina.jit(path, profile=True)
    assert "f at n = 1000: " in m.f.report({"w": (ones(3), ones((1000, 3)))})
    m.f({"w": (ones(3), ones((2, 3)))})
    path.write_text("any new build would now fail")
    for n in range(1, 30):
        same(m.f({"w": [ones(3), ones((n, 3))]}), f32(np.full((n, 1), 3 / n)), 1e-6)
    assert not recwarn and re.search(r" 30 .*\(n\)", kina.profile(m))
    with pytest.raises(kina.ArgumentError, match="f: `n` is 0"):
        m.f({"w": (ones(3), ones((0, 3)))})
    for arguments in ({"w": (ones(4), ones((2, 4)))},), ({"w": (ones(3), ones((2, 3)))}, 2):
        with pytest.raises(kina.CompileError):
            m.f(*arguments)


def test_jit_builds_device_code_for_each_size(tmp_path):
    (path := tmp_path / "m.kina").write_text(
        "let f = fn<?n>(x: tensor<F32, [n]>) { x.to(@device).to(@host) * n } in"
    )
    f = kina.jit(path, trap_nan=True).f
    same((f(ones(2)), f(ones(1))), (f32([2, 2]), f32([1])))
    path.write_text("any new build would now fail")
    same(f(ones(2)), f32([2, 2]))
    with pytest.raises(kina.CompileError):
        f(ones(3))


def test_many_builds_suggest_the_mark(tmp_path):
    (path := tmp_path / "m.kina").write_text("let f = fn(x) { x } in")
    f = kina.jit(path, trap_nan=True).f
    with pytest.warns(RuntimeWarning, match=r"`x` keeps changing: mark .*\?n"):
        for n in range(10):
            f(ones(n))


def test_kinac_runs_and_reports(tmp_path, capsys):
    (path := tmp_path / "m.kina").write_text(PROGRAM)
    np.save(y := tmp_path / "y.npy", f32([1, 2, 3]))
    np.save(x := tmp_path / "x.npy", normal(4, dtype=np.float32))

    def run(*inputs, entry="add", status=0):
        words = [word for each in inputs for word in ("--input", each)]
        return run_main(
            main, capsys, [path, "--run", "--interpret", "--entry", entry, *words], status
        )

    assert "tensor<F32, [6]>\n[5.0, 5.0, 5.0, 1.0, 2.0, 3.0]" in run("x=5", "p.i=0", f"p.y={y}")
    assert "a number does not give the size `n`" in run("x=5", "p=0", status=1)
    assert "(`n` is 4 in `x`)" in run(f"x={x}", "p.i=0", f"p.y={y}", status=1)
    assert "`n` is 3, which breaks" in run(f"x={y}", entry="inner", status=1)
    report = run_main(main, capsys, [path, "--report", "--export", "inner"], 0)
    assert report.startswith("inner at n = 64: ") and "needs n - 3 >= 0" in report


def test_ir_with_run_time_sizes_and_device_code_is_refused(tmp_path, capsys):
    (path := tmp_path / "m.kina").write_text(
        "let f = fn<?n>(x: tensor<F32, [n]>, y: tensor<I32, [2]>) { (x, y) } in"
    )
    text = run_main(main, capsys, [path, "--emit", "kina"], 0)
    (path := tmp_path / "m.mlir").write_text(text.replace("2xi32>", "2xi32, #kina.device>"))
    assert "`f` has `@device` code" in run_main(main, capsys, [path, "--check"], 1)
