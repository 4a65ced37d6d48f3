"""What `map`, `while_loop`, `checkpoint` and custom rules refuse, and what they then say."""

import pytest
from kit import rejected

HEAD = "let a = tensor<F32, []> in let x = tensor<F32, [3]> in\n"
HALVE = "fn(a) { while_loop(fn(x) { x > 1 }, fn(x) { x / 2 }, a) }"
SAME = "fn(x, y, t) { t }"


def reverse_rule(rule):
    return f"handle custom_jvp(sin, fn(x, y, dx) {{ {rule} }})(x) with reverseMode"


def sorted_triples(n):
    row = "sum(sort(v * (p * q).broadcast(shape(v))))"
    return f"let v = tensor<F32, [{n}]> in map(fn(p) {{ map(fn(q) {{ {row} }}, v)[0] }}, v)"


CASES = [
    (sorted_triples(10_000_000), "K907", "[10000000, 10000000, 10000000]", "`scan`"),
    (sorted_triples(10_000), "K907", "4,000,000,000,000 bytes", "`scan`"),
    (
        "let v = tensor<F32, [1000000]> in "
        "handle (fn(v) { fold(fn(v, _) { sin(v) }, v, v) })(v) with reverseMode",
        *("K907", "`checkpoint`"),
    ),
    ("map(sin, a)", "K410", "`map` needs a leading axis"),
    ("map(fn(r) { 1 }, x)", "K305", "what `map` stacks"),
    ("map(fn(p, q) { p * q }, (x, x))", "K309", "`map` calls it as `f(x)`", "`(a, b)`"),
    ("custom_vjp(sin, fn(x, ct) { ct })(x)", "K309", "`rule(x, y, ct)`"),
    ("scan(fn(c, r) { (c + r, none) }, a, x)", "K305", "`fold`"),
    ("handle sin(3) with reverseMode", "K503", "`full(F32, [], 3)`"),
    ("while_loop(fn(x) { x > 1 }, sin, x)", "K311", "`any`"),
    ("while_loop(fn(x) { true }, sin, x)", "K311", "compile time"),
    ("while_loop(fn(x) { a > 1 }, sum, x)", "K301", "the first carry and the next"),
    ("checkpoint(sin(x))", "K305", "expected a function"),
    (f"custom_vjp(fn(x, n = 1) {{ x }}, {SAME})(x, n = 2)", "K309", "no named arguments"),
    (f"custom_vjp(sum, {SAME})(x)", "K301", "the gradient that the rule gives"),
    (f"custom_jvp(sum, {SAME})(x)", "K301", "the tangent that the rule gives"),
    (f"handle ({HALVE})(a) with reverseMode", "K505", "`custom_jvp`", "`fold`"),
    (f"handle map({HALVE}, x) with reverseMode", "K505"),
    (f"handle checkpoint({HALVE})(a) with reverseMode", "K505"),
    (f"handle custom_vjp(sin, {SAME})(x) with forwardMode(1)", "K506", "`custom_jvp`"),
    (
        f"handle (fn(w) {{ custom_jvp(fn(x) {{ x * w }}, {SAME})(w) }})(x) with forwardMode(1)",
        *("K507", "`w`"),
    ),
    (
        "let f = fn(p) { let g = fn(x) { x * p.w } in "
        f"map(custom_vjp(fn(x) {{ g(x) }}, {SAME}), x) }} in handle f({{w: a}}) with reverseMode",
        *("K507", "`p`"),
    ),
    *(
        (reverse_rule(rule), "K508")
        for rule in [
            *("dx * dx", "dx + 1", "y", "1 / dx", "where(dx > 0, dx, 0)", "where(x > 0, dx, 1)"),
            *("stop_gradient(dx)", "if sum(dx) > 0 then dx else -dx", "dx.cast(I32).cast(F32)"),
            "fold(fn(c, _) { c * dx }, x, x)",
        ]
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_refused(case):
    rejected(HEAD + case[0], 2, *case[1:])
