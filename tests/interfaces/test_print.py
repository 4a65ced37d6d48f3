"""`print`: what it shows, and that it runs once and in order under every transformation."""

import re

import numpy as np
import pytest
from gpu.emulator import Program
from kit import ROOT, f32, i32, inf, nan, same
from ops.oracles import interpreted

import kina
from kina.runtime.arrays import numpy_dtype
from kina.signature import ELEMENTS

HEAD = """type X = tensor<F32, [3]> in
let product = fn(x) { fold(fn(c, r) { print("c", c * r) }, ones(F32, []), x) } in
let grad = fn(f) { fn(x) { let (_, g) = handle f(x) with reverseMode in g } } in
"""
X = f32([2, 3, 4])
PRODUCTS = ["c 2", "c 6", "c 24"]

# For each function of `x`: its result, and the label and the value of each line.
CASES = {
    'let _ = print("b", x) in let _ = print("a", sum(x)) in x': (X, ["b [2, 3, 4]", "a 9"]),
    'print("a", x) - print("a", x)': (0 * X, ["a [2, 3, 4]"] * 2),
    "let _ = product(x) in x": (X, PRODUCTS),
    "grad(product)(x)": (f32([12, 8, 6]), PRODUCTS),
    "grad(checkpoint(product))(x)": (f32([12, 8, 6]), PRODUCTS),
    "grad(fn(x) { sum(grad(product)(x)) })(x)": (f32([7, 6, 5]), PRODUCTS),
    "let (_, t) = handle product(x) with forwardMode(1) in t": (f32(26), PRODUCTS),
    "grad(fn(x) { fold(fn(c, _) { c * product(x) }, ones(F32, []), x[:2]) })(x)": (
        f32([576, 384, 288]),
        PRODUCTS * 2,
    ),
    'fold(fn(c, _) { c + print("same", sum(x)) }, sum(x), x)': (f32(36), ["same 9"] * 3),
    'map(fn(r) { if r > 2 then print("big", r) else r }, x)': (X, ["big 3", "big 4"]),
    'grad(fn(x) { map(fn(r) { print("r", r) * r }, x) })(x)': (2 * X, ["r 2", "r 3", "r 4"]),
    'let _ = while_loop(fn(i) { print("i", i) < 4 }, fn(i) { i + 1 }, x[0]) in x': (
        X,
        ["i 2", "i 3", "i 4"],
    ),
    'grad(fn(x) { custom_vjp(fn(x) { x }, fn(x, y, ct) { print("ct", ct) })(x) * 5 })(x)': (
        f32([5, 5, 5]),
        ["ct [5, 5, 5]"],
    ),
    'print("t", {b: (x[::-1], x[:0]), a: 1 - x[1].broadcast([2])}).a': (
        f32([-2, -2]),
        ["t.a [-2, -2]", "t.b.0 [4, 3, 2]", "t.b.1 []"],
    ),
    'let _ = print("k", (iota(I32, [2, 2], 1).transpose(), ones(F16, [2]))) in x': (
        X,
        ["k.0 [0, 0, 1, 1]", "k.1 [1, 1]"],
    ),
}
SOURCE = HEAD + "".join(f"let f{n} = fn(x: X) {{ {body} }} in\n" for n, body in enumerate(CASES))
SOURCE += """let fails = fn(x: X, i: tensor<I32, [3]>) {
  let _ = print("first", sum(x)) in
  fold(fn(c, i) { c + x.gather(print("i", i)) }, sum(x), i)
} in
let late = fn(x: X, i: tensor<I32, []>) { let _ = print("first", sum(x)) in x.gather(i) } in
"""
SOURCE += "".join(
    f'let {name.lower()}_{n} = fn(x: tensor<{name}, [{n}]>) {{ print("50%s \\"é\\"", x) }} in\n'
    for name in ELEMENTS
    for n in (8, 9)
)


@pytest.fixture(scope="module")
def compiled():
    return kina.compile_source(SOURCE)


@pytest.fixture(scope="module")
def evaluated():
    return kina.compile_source(SOURCE, trap_nan=True)


@pytest.fixture(params=["compiled", "evaluated"])
def m(request):
    return request.getfixturevalue(request.param)


def lines(capfd):
    return [re.sub(": tensor<.*> =", "", line) for line in capfd.readouterr().err.splitlines()]


@pytest.mark.parametrize("number, body", list(enumerate(CASES)))
def test_once_and_in_order(m, capfd, number, body):
    result, printed = CASES[body]
    same(m[f"f{number}"](X), result)
    assert lines(capfd) == printed


def test_what_comes_before_a_bad_index_is_printed(m, capfd):
    with pytest.raises(kina.RunError, match="7 is not in"):
        m.fails(X, i32([0, 7, 1]))
    with pytest.raises(kina.RunError, match="7 is not in"):
        m.late(X, 7)
    assert lines(capfd) == ["first 9", "i 0", "i 7", "first 9"]


@pytest.mark.parametrize("name", ELEMENTS)
def test_compiled_code_shows_each_dtype_as_the_evaluator_does(compiled, evaluated, capfd, name):
    dtype = numpy_dtype(name)
    if dtype.kind in "iu":
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 3, 4, 5, 100]
    else:
        edges = [-nan, inf, -0.0, 0, 1e-7, -1.5, 65504, 1 / 3, nan]
    for x in edges[:8], edges, edges[2:8] + edges[2:5], [edges[0]] * 9:
        for m in compiled, evaluated:
            m[f"{name.lower()}_{len(x)}"](np.array(x, dtype))
        first, second = capfd.readouterr().err.splitlines()
        assert first == second and first.startswith(f'50%s "é": tensor<{name}, [{len(x)}]> = [')


def test_a_run_time_size_shows_its_value(capfd):
    source = 'let f = fn<?n>(x: tensor<F32, [n]>) { print("[n - 1, 1]", x[1:, none]) } in'
    kina.compile_source(source).f(X)
    interpreted(source)("f", X)
    assert capfd.readouterr().err == "[n - 1, 1]: tensor<F32, [2, 1]> = [3, 4]\n" * 2


def test_the_manual_shows_what_is_printed(capfd):
    page = (ROOT / "docs/debugging.md").read_text("utf-8")
    source, shown = re.findall(r"```\w+\n(.*?)```", page, re.S)[:2]
    kina.compile_source(source).step({"w": f32(range(12)).reshape(3, 4), "b": f32([0.5, 1])})
    assert capfd.readouterr().err == shown


def test_on_the_device(capfd):
    program = Program(f"{HEAD} let f = fn(x: X) {{ grad(product)(x) }} in", tiles=False)
    same(kina.to_host(program.load().f(kina.to_device(X))), f32([12, 8, 6]))
    printed = capfd.readouterr().err.splitlines()
    assert printed == [f"c: tensor<F32, [], @device> = {value}" for value in (2, 6, 24)]


@pytest.mark.parametrize(
    "call, message", [("print(x, x)", "label comes first"), ('print("n", 3)', "must be a tensor")]
)
def test_bad_arguments(call, message):
    with pytest.raises(kina.CompileError, match=message):
        kina.compile_source(f"let x = tensor<F32, []> in {call}")
