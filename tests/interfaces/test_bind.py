"""`bind`, in Python and in C."""

import gc
import platform
import weakref

import ml_dtypes
import numpy as np
import pytest
from kit import command, f32, i32, normal, run_main, same

import kina
from kina.tools import kinac

SOURCE = """
let layers = fn<?n>(p, x: tensor<F32, [n, 72]>) {
  fold(fn(x, {w, b}) { x.matmul((w * 2).transpose()) + (b - 1).broadcast([n, 72]) }, x, p) % 7
} in
let nested = fn(p, gain, x) {
  let inner = fn(x, w) { if x[0] > 0 then x + (w * w * gain).broadcast([5]) else x - 1 } in
  scan(fn(x, ws) { let y = fold(inner, x, ws * 3) in (y, y) }, x, p)
} in
let widened = fn(w, x) { x.matmul(w.cast(F32).transpose()) } in
let narrowed = fn(p, x) { x.matmul(p.w.cast(BF16).cast(F32)) } in
let tied = fn(w, ids) { w[ids].matmul(w.transpose()) } in
let picked = fn(table, order, x) { table[order] + x } in
let scaled = fn(x, by: tensor<F32, []>, axis = 0) { sum(x * by.broadcast(shape(x)), axis) } in
let memory = fn<?n, ?m>(keys: tensor<F32, [n, 3]>, x: tensor<F32, [m, 3]>) {
  x.matmul(keys.transpose())
} in
let ignored = fn(w, x) { x + 1 } in
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (file := tmp_path_factory.mktemp("bind") / "m.kina").write_text(SOURCE)
    return file


def whole(*shape):
    """Their sums are exact in any order."""
    return f32(np.round(normal(*shape)))


def handle_of(bound):
    (build,) = bound._specialiser.builds.values()
    return build.args[0]


def test_work_on_layers_is_done_once_for_every_size(path):
    f, p = kina.jit(path).layers, {"w": whole(2, 72, 72), "b": whole(2, 72)}
    bound, inputs = f.bind(p), [whole(n, 72) for n in (1, 5, 50)]
    wanted = [f(p, x) for x in inputs]
    p["w"][:] = 0
    for x, want in zip(inputs, wanted, strict=True):
        same(bound(x), want)
    assert not bound._binding._copies, "no other build can need them"
    once, each_call = bound.report(inputs[0]).split("layers at")
    assert "mulf" in once and "mulf" not in each_call and "packed" in each_call


def test_nested_loops_and_branches(path):
    f, p, gain = kina.jit(path).nested, whole(3, 4), np.float32(2)
    bound = f.bind(p, gain)
    for x in whole(5), -whole(5), np.ones(5, np.float32):
        same(bound(x), f(p, gain, x))
    assert [leaf.shape for leaf in handle_of(bound)] == [(3, 4)]


def test_a_handle_is_never_larger_than_its_source(path):
    m, w, x = kina.jit(path), whole(80, 80), whole(9, 80)
    cases = [
        (m.widened, w.astype(ml_dtypes.bfloat16), x, w.nbytes // 2),
        (m.narrowed, {"w": w, "unused": w}, x, w.nbytes // 2),
        (m.tied, w, i32(range(9)), w.nbytes),
        (m.ignored, w, x, 1),
    ]
    for f, weights, argument, size in cases:
        bound = f.bind(weights)
        same(bound(argument), f(weights, argument))
        assert sum(leaf.nbytes for leaf in handle_of(bound)) == size


def test_builds_share_equal_tensors_and_go_with_their_function(path):
    w = whole(80, 80)
    bound = kina.jit(path).tied.bind(w)
    bound(i32([1])), bound(i32([1, 2]))
    first, second = (build.args[0][0] for build in bound._specialiser.builds.values())
    assert np.shares_memory(first, second) and not np.shares_memory(first, w)
    memory = weakref.ref(first.base)
    gc.disable()
    try:
        del bound, first, second
        assert memory() is None
    finally:
        gc.enable()


def test_a_bound_index_is_checked(path):
    f, table, x = kina.jit(path).picked, whole(4), whole(2)
    same(f.bind(table, i32([3, 0]))(x), table[[3, 0]] + x)
    with pytest.raises(kina.RunError, match=r"picked: .*4 is not in"):
        f.bind(table, i32([4, 0]))(x)


@pytest.mark.parametrize("trap_nan", [False, True])
def test_arguments_by_name_numbers_and_out(path, trap_nan):
    f, x, out = kina.jit(path, trap_nan=trap_nan).scaled, whole(2, 3), np.empty(2, np.float32)
    assert f.bind(by=2, axis=1)(x=x, out=out) is out
    same(out, 2 * x.sum(1))


def test_mistakes_are_named(path):
    f, x = kina.jit(path).ignored, whole(2)
    for call, words in [
        (lambda: f.bind(x, x, x), "too many"),
        (lambda: f.bind(y=x), "takes"),
        (lambda: f.bind(x, w=x), "multiple values"),
        (lambda: f.bind(object()), "`w` holds"),
        (lambda: f.bind(x)(), r"it takes \(x\)"),
    ]:
        with pytest.raises(kina.ArgumentError, match=f"ignored: .*{words}"):
            call()


def test_a_bound_argument_with_a_run_time_size(path):
    keys = whole(4, 3)
    bound = kina.jit(path).memory.bind(keys)
    for x in whole(1, 3), whole(6, 3):
        same(bound(x), x @ keys.T)


def test_a_bound_argument_may_be_empty(tmp_path):
    parameters = "past: tensor<F32, [n - 1, 3]>, x: tensor<F32, [n, 3]>"
    (file := tmp_path / "f.kina").write_text(
        f"let f = fn<?n>({parameters}) {{ concat((past, x), 0) }} in"
    )
    for n in 1, 3:
        past, x = whole(n - 1, 3), whole(n, 3)
        same(kina.jit(file).f.bind(past)(x), np.concatenate([past, x]))


PRODUCTS = {  # m or None for any, k, n, dtype and how the product is written
    "ragged": (None, 70, 203, "F32", "x.matmul(w.transpose())"),
    "narrow": (None, 40, 48, "F32", "x.matmul(w.transpose()) + 1"),
    "deep": (None, 1100, 130, "F32", "maximum(x.matmul(w.transpose()), 0)"),
    "doubles": (None, 300, 75, "F64", "x.matmul(w.transpose())"),
    "integers": (None, 50, 100, "I32", "x.matmul(w.transpose())"),
    "computed": (None, 600, 200, "F32", "x.cast(BF16).cast(F32).matmul(w.transpose())"),
    "local_sums": (300, 40, 260, "F32", "(x.matmul(w.transpose()) > 0).cast(I8)"),
    "small": (50, 40, 8, "F32", "x.matmul(w.transpose())"),
    "few_rows": (2, 90, 70, "F32", "x.matmul(w.transpose())"),
}


@pytest.mark.parametrize("cpu", ["native", "x86-64-v2"])
def test_products_read_packed_weights(tmp_path, checked_build, cpu):
    if cpu != "native" and platform.machine() != "x86_64":
        pytest.skip("this is no x86")
    lines, options = [], ["--cpu", cpu]
    for name, (m, k, n, dtype, body) in PRODUCTS.items():
        types = f"w: tensor<{dtype}, [{n}, {k}]>, x: tensor<{dtype}, [{m or 'm'}, {k}]>"
        lines.append(f"let {name} = fn{'' if m else '<?m>'}({types}) {{ {body} }} in")
        options += ["--bind", f"{name}:w"]
    (source := tmp_path / "p.kina").write_text("\n".join(lines))
    assert kinac.main([str(source), "-o", str(tmp_path / "p.so"), *options]) == 0
    library = kina.load(tmp_path / "p.so")
    after = {"narrow": lambda y: y + 1, "deep": lambda y: y.clip(0), "local_sums": lambda y: y > 0}
    for name, (m, k, n, dtype, _) in PRODUCTS.items():
        dtype = {"F32": np.float32, "F64": np.float64, "I32": np.int32}[dtype]
        bound = library[name].bind(w := whole(n, k).astype(dtype))
        for rows in [m] if m else [1, 2, 3, 4, 7, 11, 12, 49, 250]:
            got = bound(x := whole(rows, k).astype(dtype))
            same(got, after.get(name, lambda y: y)(x @ w.T).astype(got.dtype))
    assert list(library) == list(PRODUCTS)
    with pytest.raises(kina.ArgumentError, match=r"call `.bind\(w\)`"):
        library.small(w, x)


C_SOURCE = """
let f = fn<?n>(x: tensor<F32, [n, 80]>, p: {w: tensor<F32, [2, 80, 80]>}) {
  fold(fn(x, w) { x.matmul((w + 1).transpose()) }, x, p.w)
} in
let g = fn<?n, ?m>(keys: tensor<F32, [n, 2]>, x: tensor<F32, [m, 2]>) {
  x.matmul(keys.transpose())
} in
"""

C_CALLER = """#include "libm.h"
int main(void) {
  m_f_p p;
  m_f_handle handle;
  if (m_f_p_alloc(&p)) return 1;
  p.w.aligned[0] = 1;
  if (m_f_bind(&handle, &p)) return 2;
  p.w.sizes[0] = 3;
  m_f_handle refused;
  if (m_f_bind(&refused, &p) != KINA_BAD_DESCRIPTOR) return 3;
  m_f_p_free(&p);
  float x[400] = {1}, y[400];
  kina_memref_f32_2 a = kina_view_f32_2(x, 5, 80), b = kina_view_f32_2(y, 5, 80);
  if (m_f_trees(&handle, &a, &b) || y[0] != 81 || y[80] != 0) return 4;
  m_f_handle_free(&handle);

  float numbers[] = {1, 2, 3, 4, 5, 6};
  kina_memref_f32_2 keys = kina_view_f32_2(numbers, 3, 2), row = kina_view_f32_2(x, 1, 2);
  m_g_handle memory;
  m_g_result scores;
  if (m_g_bind(&memory, &keys)) return 5;
  numbers[4] = 0;
  if (m_g_result_alloc(&scores, m_g_sizes_of(&memory, &row))) return 6;
  if (m_g_trees(&memory, &row, &scores) || scores.aligned[2] != 5) return 7;
  m_g_result_free(&scores);
  m_g_handle_free(&memory);
}"""


def test_a_handle_in_c(tmp_path):
    (tmp_path / "m.kina").write_text(C_SOURCE)
    (tmp_path / "c.c").write_text(C_CALLER)
    output = ["-o", str(tmp_path / "libm.so")]
    assert kinac.main([str(tmp_path / "m.kina"), "--bind=f:p", "--bind=g:keys", *output]) == 0
    command("cc", "-Wall", "-Wextra", "-Werror", "c.c", "./libm.so", "-o", "c", cwd=tmp_path)
    command("./c", cwd=tmp_path)


@pytest.mark.parametrize(
    ("option", "status", "words"),
    [("h:p", 1, "no export `h`"), ("f:q", 1, "no parameter `q`"), ("f", 2, "EXPORT:PARAMETER")],
)
def test_kinac_names_a_wrong_binding(capsys, option, status, words):
    arguments = ["-e", C_SOURCE, "--check", "--bind", option]
    assert words in run_main(kinac.main, capsys, arguments, status)
