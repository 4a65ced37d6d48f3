"""`kina.jit`, and exports of instances."""

from collections import OrderedDict

import numpy as np
import pytest
from kit import command, f32, f64, i32, same

import kina
from kina.compiler import jit, specialiser

SOURCE = """let scale = fn<T, b, d>(x: tensor<T, [b, d]>, by: tensor<T, []>) { x * by.broadcast([b, d]) } in
let total = fn(p, axis = 0) { tree_map(fn(x) { sum(x, axis) }, p) } in
let rows = 2 in
let table = iota(F32, [3], 0) in
let mix = fn(s, (a, b), sizes, T) {
  let y = if s.add then a + table * s.by else b in
  y.reshape(sizes).cast(T)
} in
let late = fn<T>(p: {by: tensor<T, []>}, x: tensor<T, []>) { p.by * x } in
let filled = fn<T, n>() { ones(T, [n]) } in
let count = fn(x) { rank(x) } in
let _hidden = fn(x) { x } in
let shifted = checkpoint(fn(x, by = 1, times = 1) { (x + table + by) * times }) in
let input = tensor<F32, []> in
input + 1
"""  # noqa: E501
X = f32([[1, 2], [3, 4]])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("jit") / "m.kina"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def m(path):
    return kina.jit(path)


def test_it_lists_the_functions(m):
    assert list(m) == ["scale", "total", "mix", "late", "filled", "count", "shifted", "main"]
    assert "total(p, axis=...)" in repr(m)
    same(m.main(2), f32(3))


def test_one_build_serves_every_number_of_a_typed_parameter(path, monkeypatch):
    m = kina.jit(path)
    same(m.scale(X, 2.5), X * 2.5)
    monkeypatch.setattr(jit, "load_with_files", None)
    same(m.scale(by=3, x=X.T), X.T * 3)
    out = X.copy()
    assert m.scale(out, -1.0, out=out) is out
    same(out, -X)


def test_a_number_takes_the_dtype_that_a_later_argument_gives(m):
    same(m.late({"by": 0.1}, f64(3)), f64(0.1 * 3))


def test_trees_with_any_keys_and_defaults(m):
    tree = OrderedDict([("z é", [X, i32(X)]), ("z é.0", X)])
    same(m.total(tree), {"z é": (f32([4, 6]), i32([4, 6])), "z é.0": f32([4, 6])})
    same(m.total(X, axis=1), f32([3, 7]))


def test_a_function_that_a_transformation_made(m):
    same(m.shifted(f32([1, 1, 1]), times=2), f32([4, 6, 8]))


def test_the_evaluator_takes_the_same_arguments(path):
    m, out = kina.jit(path, trap_nan=True), np.zeros((2, 2), "f4").T
    assert m.scale(X.T, 2, out=out) is out
    same(out, X.T * 2)
    with pytest.raises(kina.RunError, match=r"m\.kina:1:\d+: `mul` makes a NaN"):
        m.scale(X - 1, np.inf)
    with pytest.raises(kina.ArgumentError, match="`out` needs"):
        m.scale(X, 2, out=X[0])


def test_compile_time_values_beside_tensors(m):
    a, b = f32([1, 1, 1]), f32([7, 8, 9])
    same(m.mix({"add": True, "by": 2}, (a, b), [3, 1], np.float64), f64([[1], [3], [5]]))
    same(m.mix({"add": False, "by": 2}, (a, b), [3], np.dtype("int32")), i32([7, 8, 9]))


def nested(depth):
    tree = X
    for _ in range(depth):
        tree = tree, 1
    return tree


@pytest.mark.parametrize(
    "call, kind, message",
    [
        (lambda m: m.scale(X[0], 1), kina.CompileError, r"m\.kina:1:"),
        (lambda m: m.scale(1, 1), kina.CompileError, r"m\.kina:1:"),
        (lambda m: m.late({"by": 1}, 1), kina.CompileError, r"m\.kina:9:"),
        (lambda m: m.count(X), kina.CompileError, "does not return a tensor"),
        (lambda m: m.scale(X, True), kina.ArgumentError, r"scale: `by` needs tensor<F32, \[\]>"),
        (lambda m: m.scale(X), kina.ArgumentError, "scale: missing .* 'by'"),
        (lambda m: m.total(X, axes=1), kina.ArgumentError, "keyword argument 'axes'"),
        (lambda m: m.total({"w": X.astype("i2")}), kina.ArgumentError, "`p.w` has the dtype int16"),
        (lambda m: m.total({1: X}), kina.ArgumentError, "keys of `p` must be strings"),
        (
            lambda m: m.total(X, [-(10**5000)]),
            kina.ArgumentError,
            "`axis.0` has more than 512 bits",
        ),
        (lambda m: m.total(nested(300)), kina.ArgumentError, "more than 64 deep"),
        (lambda m: m.total(nested(5000)), kina.ArgumentError, "more than 64 deep"),
        (lambda m: m.total((X,)), kina.ArgumentError, "tuple of 1"),
        (lambda m: m.total(print), kina.ArgumentError, "`p` holds a value of type builtin"),
    ],
)
def test_bad_calls(m, call, kind, message):
    with pytest.raises(kind, match=message):
        call(m)


def test_many_builds_warn_once_and_name_the_argument(path, monkeypatch):
    monkeypatch.setattr(specialiser, "_MANY_BUILDS", 2)
    m = kina.jit(path)
    with pytest.warns(RuntimeWarning, match="`total`.* `axis` keeps changing") as seen:
        for axis in 0, 1, -1:
            m.total(X, axis)
    assert [warning.filename for warning in seen] == [__file__]


def test_a_changed_file_is_not_mixed_with_earlier_builds(tmp_path):
    (tmp_path / "a.kina").write_text("let f = fn(x) { x + 1 } in")
    m = kina.jit(tmp_path / "a.kina")
    (tmp_path / "a.kina").write_text("let f = fn(x) { x + 2 } in")
    with pytest.raises(kina.CompileError, match="has changed"):
        m.f(X)


def test_a_function_may_import_in_its_body(tmp_path):
    (tmp_path / "a.kina").write_text("""import nn in
        let f = fn(key, x) { import "b.kina" as b in b.scale(nn.dropout(key, x, 0.5)) } in
        let unused = fn(x) { import "missing.kina" as m in import "a.kina" as a in x } in""")
    (tmp_path / "b.kina").write_text('let scale = fn(x) { import "c.kina" as c in x * c.by } in')
    (tmp_path / "c.kina").write_text("let by = 3 in")
    m, key = kina.jit(tmp_path / "a.kina"), np.uint32([1, 2])
    assert set(m.f(key, np.ones(99, np.float32))) == {0, 6}
    (tmp_path / "c.kina").write_text("let by = 4 in")
    with pytest.raises(kina.CompileError, match="has changed"):
        m.f(key, np.ones(9, np.float32))
    assert set(kina.jit(tmp_path / "a.kina").f(key, np.ones(9, np.float32))) == {0, 8}


def test_a_huge_define_names_its_limit():
    with pytest.raises(kina.CompileError, match="more than 512 bits"):
        kina.compile_source("let n = 1 in", defines={"n": 10**5000})


def test_a_cached_call_imports_no_compiler(m, path):
    m.scale(X, 1)
    call = f"kina.jit({str(path)!r}).scale(numpy.ones((2, 2), 'f4'), 1)"
    command("python", "-c", f"import sys, kina, numpy; {call}; assert 'xdsl' not in sys.modules")


def test_a_report_and_a_profile(path):
    m = kina.jit(path, profile=True)
    assert "an arena of" in m.scale.report(X, 2)
    m.scale(X, 2)
    assert "m.kina:1" in kina.profile(m)


def test_instances(path):
    wanted = ["scale=scale<F32, rows, 1 + 1>", "wide=scale<F64,1,3>", "three=filled<I32,3>", "main"]
    m = kina.compile(path, exports=wanted)
    assert set(m) == {"scale", "wide", "three", "main"}
    same(m.scale(X, 2), X * 2)
    same(m.wide(f64([[1, 2, 3]]), 2), f64([[2, 4, 6]]))
    same(m.three(), i32([1, 1, 1]))


@pytest.mark.parametrize(
    "exports, message",
    [
        (["scale"], "`NAME=scale<T, b, d>`"),
        (["a=scale<F32,2>"], "has 3 generics, not 2"),
        (["a=scael<F32,2,2>"], "did you mean `scale`"),
        (["a=scale<F32,2,2"], "expected `,` or `>`"),
        (["a=scale<2,2,2>"], r"(?s)--export:1:3.*m\.kina:1"),
        (["a=scale<F32,2,table>"], "a compile-time value"),
        (["a=rows"], "a function"),
        (["a=total"], "a parameter has no type"),
        (["scale<F32,2,2>"], "write `name=function<"),
        (["a b=total"], "expected `=`"),
        (["a=filled<F32,1>", "a=filled<F32,2>"], "two instances are named `a`"),
    ],
)
def test_bad_instances(path, exports, message):
    with pytest.raises(kina.CompileError, match=message):
        kina.compile(path, exports=exports)
