"""Long programs need no deep stack, and one past a limit is refused by name."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from kit import ROOT

from kina import limits
from kina.frontend import Source, emit_module, to_sexp

X = "let x = tensor<F32, []> in "
COUNTDOWN = "let f = fn(f, n) { if n == 0 then x else OPEN f(f, n - 1) CLOSE } in f(f, DEPTH)"


def countdown(depth, opening="", closing=""):
    text = COUNTDOWN.replace("OPEN", opening).replace("CLOSE", closing)
    return X + text.replace("DEPTH", str(depth))


def doubling(count):
    steps = "let f = fn(a) { f(f(a)) } in " * count
    return f"{X} let f = fn(a) {{ sin(a) }} in {steps} f(x)"


@pytest.mark.parametrize(
    "body, ops",
    [
        ("let x = sin(x) in\n" * 10_000 + "x", 10_000),
        ("(fn(x) {" + "let x = sin(x) in\n" * 3_000 + "x })(x)", 3_000),
        ("(fn(x) { x" + " + x" * 3_000 + " })(x)", 3_000),
        ("x" + ".sin()" * 3_000, 3_000),
    ],
    ids=["top-level lets", "lets", "operators", "methods"],
)
def test_long_chains(emit, body, ops):
    assert sum(op.name.startswith("kina.") for op in emit(X + body).walk()) == ops


def test_long_chains_as_s_expressions(emit):
    text = to_sexp(Source("a.kina", X + "let x = -x in " * 1_500 + "x" + " + x" * 1_500))
    assert sum(op.name.startswith("kina.") for op in emit(Source("a.sexp", text)).walk()) == 3_000


def test_a_long_chain_of_closures(emit):
    links = "let g = f in let f = fn(a) { if true then a + x else f(g(a)) } in " * 1_500
    assert len(emit(f"{X} let f = sin in {links} f(x)").ops) == 2


DEEPEST = limits.NESTING - 3
DEEP = {
    "parentheses": X + "(" * DEEPEST + "x" + ")" * DEEPEST,
    "calls": X + "x + x * sin(" * DEEPEST + "x" + ")" * DEEPEST,
    "branches": X + "if x > 0 then x else " * DEEPEST + "x",
    "functions": X + "fn() { " * DEEPEST + "x" + " }()" * DEEPEST,
    "self-application": countdown(limits.CALL_DEPTH - 1, "sin(sin(sin(", ")))"),
    "trees": X + "tree_map(sin, " + "(x, " * 60 + "x" + ")" * 61,
}


@pytest.mark.parametrize("name", DEEP)
def test_the_deepest_programs_compile_in_any_thread_at_any_depth(name):
    def at_depth(frames):
        return at_depth(frames - 1) if frames else emit_module(Source("a.kina", DEEP[name]))

    limit = sys.getrecursionlimit()
    with ThreadPoolExecutor(2) as pool:
        for emitted in pool.map(at_depth, [0, limit // 2 - 30, limit - 100]):
            assert emitted.module.body.block.first_op.sym_name.data == "main"
    assert sys.getrecursionlimit() == limit


PAST = {
    "source": ("K901", " " * (limits.SOURCE_CHARACTERS + 1)),
    "parentheses": ("K902", "(" * 10_000),
    "signs": ("K902", "-" * 10_000),
    "patterns": ("K902", "let " + "(" * 10_000),
    "types": ("K902", "type T = " + "tensor<" * 10_000),
    "s-expression": ("K902", Source("a.sexp", "(f " * 10_000)),
    "self-application": ("K903", "(fn(f) { f(f) })(fn(f) { f(f) })"),
    "deep self-application": ("K903", countdown(150, "sin(" * 80, ")" * 80)),
    "unrolling": ("K904", "fold(fn(a, i) { len(range(200000)) }, 0, range(100))"),
    "inlining": ("K905", doubling(60)),
    "handlers": (
        "K905",
        f"{X} let d = fn(f, _) {{ fn(a) {{ let (_, g) = handle f(a) with reverseMode in g }} }} in"
        " fold(d, sin, range(40))(x)",
    ),
    "literal": ("K906", "9" * 5_000),
    "power": ("K906", "pow(3, pow(2, 100))"),
    "shift": ("K906", "shift_left(1, pow(2, 100))"),
    "squaring": ("K906", "fold(fn(n, _) { n * n }, 2, range(100))"),
    "range": ("K906", "range(pow(10, 30))"),
    "list": ("K906", "fold(fn(s, _) { [..s, ..s] }, range(100000), range(100))"),
    "tuple": ("K906", "let t = 1 in " + "let t = (t, t) in " * 100),
    "alias": ("K906", "type T = tensor<F32, []> in " + "type T = (T, T) in " * 100),
    "deep tuple": ("K906", "fold(fn(t, i) { (t, i) }, 0, range(1000))"),
    "rank": ("K907", "zeros(F32, range(17))"),
    "bytes": ("K907", "let x = tensor<F32, [1000000, 1000000]> in"),
    "empty": ("K907", "zeros(F32, [0, pow(2, 64)])"),
    "broadcast": ("K907", X + "x.broadcast([1000000, 1000000])"),
    "stack": (
        "K907",
        "let v = zeros(F32, [1000000]) in scan(fn(c, _) { (c, c) }, v, v)",
    ),
}


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit(refuse, name):
    code, program = PAST[name]
    error = refuse(program)
    assert [diagnostic.code.value for diagnostic in error.diagnostics] == [code], error
    assert len(str(error)) < 4_000


def test_errors_are_counted(refuse):
    assert len(refuse("let a = missing in " * 100).diagnostics) == limits.ERRORS


def test_the_manual_states_each_limit():
    manual = (ROOT / "docs/errors.md").read_text("utf-8")
    for name, value in vars(limits).items():
        assert not name.isupper() or f"| {value:,} |" in manual, name
