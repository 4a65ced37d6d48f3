"""S-expressions spell the same tree."""

import pytest
from kit import ROOT

from kina.frontend import ProgramError, Source, to_sexp

EVERY_FORM = """
let n = -2 in
let f = fn(a: tensor<F32, [4]>, (b, _): (tensor<F32, [4]>, tensor<I32, []>)) { a * b % 0.5 } in
let g = fn(a) { let m = a.reshape([-n, 2]) in (m - maximum(m, -inf)).sum() } in
let x = tensor<F32, [4], @host> in
let (y, dy) = handle g(x) with forwardMode(x / 0x10) in
let x = x[none, ..., ::-1][0, 1:][:n + 4][none:none:n] in
if !(y > 0) || dy == 1e-3 then (y, (let z = x in z) + x) else (dy, y.broadcast([1]))
"""
EXAMPLES = [(ROOT / f"examples/{name}.kina").read_text() for name in ("sgd_step", "ad_sgd_step")]


@pytest.mark.parametrize("text", [*EXAMPLES, EVERY_FORM, "let f = fn() { ones(F32, []) } in", ""])
def test_round_trip(emit, text):
    written = Source("a.sexp", to_sexp(Source("a.kina", text)))
    assert str(emit(written)) == str(emit(text))
    assert to_sexp(written) == written.text


def test_the_shape_comes_first():
    source = Source("a.kina", "w - lr.broadcast([4, 8]) * g")
    assert to_sexp(source) == "(sub w (mul (broadcast [4 8] lr) g))\n"


@pytest.mark.parametrize(
    "body, code",
    [
        ("(mul (sum x) x)", "K301"),
        ("(let (a a) x a)", "K106"),
        ("(let (a b) x a)", "K308"),
        ("(let (a) x a)", "K105"),
        ("(add x)", "K105"),
        ("(add x x x)", "K105"),
        ("(+ x x)", "K105"),
        ("(reshape [-1])", "K105"),
        ("([] x)", "K105"),
        ("([] x (: 0 1 1 1))", "K105"),
        ("([] x (: 0 3))", "K406"),
        ("(sin x", "K105"),
        ("x))", "K105"),
    ],
)
def test_the_same_errors(refuse, body, code):
    error = refuse(Source("a.sexp", f"(let x (tensor F32 [2]) ; an input\n{body})"))
    assert str(error).startswith("a.sexp:2:") and error.diagnostics[0].code.value == code


@pytest.mark.parametrize(
    "text",
    [
        "import nn in",
        "{a: 1}",
        "sum(x, axis = 0)",
        "add(1, 2)",
        "handle x.sum() with reverseMode",
        "x" + ".sin()" * 200,
    ],
)
def test_what_cannot_be_spelled(text):
    with pytest.raises(ProgramError, match=r"a\.kina:1:\d+: error: .*\[K107\]"):
        to_sexp(Source("a.kina", text))
