"""One build with marked sizes accepts the sizes that fixed builds accept, and gives their results.

Both sides run on the reference evaluator, so this tests the frontend alone.
"""

import json

import numpy as np
import pytest
from kit import same
from ops.oracles import interpreted

import kina
from kina import symbolic
from kina.dialects.kina.module import run_time_sizes
from kina.errors import DeviceSizesError, RunError
from kina.frontend import ProgramError, Source, emit_module, to_sexp
from kina.frontend.format import format_source
from kina.signature import TensorType
from kina.specialisation import ANY_SIZE, Call, MarkedAxes, Scalar

HEAD = "let f = fn<?n, ?m>(x: tensor<F64, [n]>, y: tensor<F64, [m]>) {\n"


def program(body):
    return f"{HEAD}{body} }} in"


def asserting(condition, body="x"):
    return f'let _ = static_assert({condition}, "no") in {body}'


SUBSCRIPTS = [
    "(x[1:], x[:-1], x[::2], x[1::2], x[::-1], x[::-2], x[-1], x[1:-1], x[n:], x[:-n])",
    "(x[2:], x[:-2:2], x[-2::-2], x[2:0:-1], x[-2:1:-3])",
    "(x[:n - 3], x[n - 3:], x[n - 2], x[:2 - n], x[n - 3::-1], x[:n - 3:-2])",
    "x[:n - 2] + x[2:]",
    "(x[:m], x[m:], x[-m:], x[::m], x[::-m], x[m - 1])",
    "x[::n - 1]",
    "(x.slice(0, m, 2), x.update_slice(0, n - m, y), x.gather(m))",
    "x.slice(0, full(I32, [], 1), n - 2)",
]
SHAPES = [
    "x.reshape([-1, 2]).reshape([n]) + x",
    "x.reshape([-1, 2]).transpose().reshape([2, -1, 2]).reshape([n]) + x",
    "x.reshape([n / 3, 3])",
    "x.reshape([floor(n / 2), 2])",
    "x.reshape([m, -1]).reshape([n])",
    "x.broadcast([m, n]).reshape([-1, 2]).reshape([n, m])",
    "x[1:].reshape([n - 1, -1])",
    "x[:(n + 1) / 2] + x[(n - 1) / 2:]",
    "(zeros(F64, [n - 3]), iota(I32, [n % 3, ceil(n / 4), floor(n * 0.75 + 1)], 1))",
    "zeros(F64, [abs(n - 3), (n - 3) % 2 + 1, floor(-n / 4) + 2, maximum(n, m), sign(n - 2) + 1])",
    "zeros(F64, [floor(6 / (n - 3)) + 6, 7 % (m - n), shift_right(n, 1), bit_and(n, 3)])",
    "(x.pad(0, m, n - 2), x.windows(0, m, 2), x.windows(0, 2, m), x.windows(0, 2, 1, m))",
    '(x.pad(0, m, 2, mode = "reflect"), x.pad(0, 1, m, mode = "wrap"), roll(x, m - 3, 0))',
    '(x[1:].pad(0, m - 1, 0, mode = "edge"), roll(x[1:], 2, 0))',
    '(einsum("ii->i", x.broadcast([n, n])), einsum("i,j,i->j", x, y, x), eye(F32, n))',
    "(linspace(F64, 0, m, n), cumprod(x, 0), x.scatter(iota(I32, [m], 0), y))",
]
REDUCTIONS = [
    "(mean(x[1:]), prod(x[1:]), any(x[1:] > 0), all(x[1:] > 0), sort(x[1:]), cumsum(x[1:], 0))",
    "(max(x[1:]), argmin(x[:n - 2], 0))",
    "handle prod(concat((x, zeros(F64, [1])), 0).broadcast([20, n + 1])) with reverseMode",
    "argsort(x, descending = true)[:m]",
]
NUMBERS = [
    "(x / sqrt(n), x * (n / 4), x + pow(2, -n), full(F32, [m], n / 49 * 49), x * floor(n * 0.7))",
    "(x.cast(F16) * (20000 * n), x.cast(F16) / (1e-4 / n), x.cast(BF16) + n / 3)",
    "x.cast(I8) + 25 * n",
    "x.cast(U32) + (3 - n)",
    "x.cast(I32) * (n / 2)",
    "(x.cast(I32) + floor(sqrt(n)) * 2, x.cast(I32) + bit_xor(n, 5), x.cast(I64) + round(n / 2))",
    "x / (n - 2) + 1 / ((n - 3) / 2)",
    "(constant(F32, [[n, 1], [1 / n, m]]), full(Bool, [], n > m), full(Bool, [], n - 1))",
    "(where(n > 2, x, -x), where(sqrt(n) < 1.9 || m == 2, x, 0), x > 0 && full(Bool, [n], n != 2))",
    "handle sin(x) with reverseMode(1 / n)",
    "constant(Bool, [n > 2.5, n < inf, n / 2 == 1, (n > 2) == (m > 1), isnan(sqrt(3 - n))])",
]
ASSERTIONS = [
    asserting("n == m", "x + y"),
    asserting("shape(x) == shape(y)", "x + y"),
    asserting("n == m + 2", "x[2:] + y"),
    asserting("!(n != 2 * m)", "x.reshape([m, 2])"),
    asserting("n == 4 && m == n / 2", "(x + ones(F64, [4]), if m == 2 then y else x)"),
    asserting("2 * n == 3 * m", "concat((x, x), 0) + concat((y, y, y), 0)"),
    asserting("n * m == 4", "x.broadcast([m, n]).reshape([-1]) + ones(F64, [4])"),
    asserting("n * n == 4 * m", "eye(F64, n).reshape([-1]) + y.broadcast([4, m]).reshape([-1])"),
    asserting("floor(n / 2) == ceil(m / 2)", "x[1::2] + y[::2]"),
    "let z = x.broadcast([m, n]) in max(z.reshape([-1, 4]).reshape([-1]) + z.reshape([-1]))",
    asserting("n != 3 && (n < 5 || m > 1)"),
    asserting("n == 1 || 6 % (n - 1) == 0"),
    asserting("1 / n <= 0.25"),
    asserting("n <= 4", "if n > 4 then y else x + iota(F64, [4], 0)[:minimum(n, 4)]"),
    "let early = x[:minimum(n, 3)] in " + asserting("n <= 3", "early + x"),
    "if n == 0 || n * m < n then x[9] else x",
    "if n > 2 && x[minimum(n, 3) - 1] > -9 then x else -x",
    "if n > 4 || x[1] < 0 then x else -x",
    "if n < 3 || x[full(I32, [], 2)] > 0 then x else -x",
    "where(n > 2 && size(-x) < 5, x, -x)",
    "if x[0] > 9 then x[3] else x[0]",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("body", SUBSCRIPTS + SHAPES + REDUCTIONS + NUMBERS + ASSERTIONS)
def test_the_law(emit, body):
    source = program(body)
    requirements = run_time_sizes(emit(source).ops.first).requirements
    once, accepted = interpreted(source), 0
    uses_m = {"m", "y"} & set("".join(c if c.isalpha() else " " for c in body).split())
    for n, m in [(n, m) for n in range(1, 7) for m in ((1, 2, 4) if uses_m else (1,))]:
        sizes, arguments = {"n": n, "m": m}, (np.cos(np.arange(n) * 2.0) * 3, np.arange(m) + 0.5)
        holds = all(symbolic.evaluate(each.margin, sizes) >= 0 for each in requirements)
        try:
            fixed = interpreted(
                source.replace("fn<?n, ?m>", "fn").replace(
                    "let f", f"let (n, m) = ({n}, {m}) in let f", 1
                )
            )
        except ProgramError:
            assert not holds, sizes
            continue
        assert holds, sizes
        try:
            wanted = fixed("f", *arguments)
        except RunError:
            with pytest.raises(RunError):
                once("f", *arguments)
        else:
            rtol = 1e-13 if "prod" in body else 0
            same(tuple(once("f", *arguments)), tuple(wanted), rtol)
            accepted += 1
    assert accepted


@pytest.mark.parametrize(
    "body, code, words",
    [
        ("x + y", "K301", ["[n] against [m]", "static_assert(n == m"]),
        ("x.reshape([-1, 4]).reshape([n]) + x[1:]", "K301", ["[n] against [n - 1]"]),
        ("x.reshape([m])", "K404", ["[n] to [m]"]),
        ("x[n]", "K406", ["index n is out of range"]),
        ("zeros(F64, [-n])", "K401", ["negative"]),
        (asserting("n < 1"), "K409", ["no"]),
        ("x.cast(I32) + sqrt(n)", "K307", ["`sqrt(n)`"]),
        ("if n > 4 then x else -x", "K413", ["`n > 4`", "run time", "full(Bool, [], n > 4)"]),
        ("fold(fn(c, i) { c }, x, range(n))", "K413", ["`n`", "iota"]),
        ("n > 2 && x[2] > 0", "K413", ["index 2 is out of range", "`&&`"]),
        ("sqrt(n) < 2 || x[2] > 0", "K413", ["index 2 is out of range", "`||`"]),
        ("[x, y][n]", "K413", ["a list"]),
        ("sum(x, n - 1)", "K413", ["an axis"]),
        ("x[:floor(n * 0.8)]", "K413", ["floor(4 * n / 5)"]),
        ("x[::n - m]", "K413", ["direction"]),
        (asserting("sqrt(n) < 9"), "K413", ["static_assert"]),
        ("x * fold(fn(a, _) { a + 1 / a }, n, range(99))", "K906", ["2,000 characters"]),
        ("x + ones(F64, [], @device).to(@host).broadcast([n])", "K414", ["kina.jit"]),
    ],
)
def test_errors(refuse, body, code, words):
    error = refuse(program(body))
    assert str(error).startswith("test.kina:2:") and f"[{code}]" in str(error), error
    assert [word for word in words if word not in str(error)] == [], error
    assert isinstance(error, DeviceSizesError) == (code == "K414")


@pytest.mark.parametrize("number", ["floor(sqrt(n)) * 100", "floor(sqrt(3 - n))"])
def test_an_integer_that_is_no_size_is_checked_by_the_call(number):
    run = interpreted(program(f"x.cast(I8) + {number}"))
    assert run("f", np.zeros(3), np.zeros(1))[0][0] == (100 if "100" in number else 0)
    with pytest.raises(RunError, match=r"test\.kina:2:"):
        run("f", np.zeros(4), np.zeros(1))


def sizes_of(module):
    return {op.sym_name.data: run_time_sizes(op) for op in module.ops if not op.sym_visibility}


def test_each_export_has_its_own_requirements_at_the_users_line(emit):
    text = """import nn in let g = fn(x) { nn.top_k(x, 3) } in
        let a = fn<?n>(x: tensor<F32, [n]>) { g(x) } in
        let b = fn<?n>(x: tensor<F32, [n]>) { g(x) } in
        let c = fn<?n>(x: tensor<F32, [n]>) { if n > 0 then x else x[9:] } in"""
    a, b, c = (sizes.requirements for sizes in sizes_of(emit(text)).values())
    assert a == b and len(c) == 1
    assert (str(a[0].margin), a[0].where) == ("n - 3", "test.kina:1:30")


def test_a_size_is_read_where_it_first_stands_alone(emit, refuse):
    text = """type Pair<s> = {b: tensor<F32, s>, a: tensor<F32, [2]>} in
        let f = fn<n, d>(x: tensor<F32, [2 * n]>, p: Pair<[d, n]>) { x } in"""
    sizes = sizes_of(emit(text, exports=["e=f<?, 3>", "both=f<?, ?>", "fixed=f<1, 2>"]))
    assert [each.sources for each in sizes.values()] == [
        {"n": (2, 1)},
        {"n": (2, 1), "d": (2, 0)},
        {},
    ]
    assert "[K310]" in str(refuse("let f = fn<?n>(x: tensor<F32, [2 * n]>) { x } in"))


def test_a_call_from_kina_gives_a_marked_generic_its_size(emit):
    text = """let _first = fn<?n>(x: tensor<F32, [n]>) { if n > 2 then x[2] else x[0] } in
        _first(ones(F32, [3]))"""
    assert sizes_of(emit(text))["main"].sources == {}


@pytest.mark.parametrize(
    "parameters, marked",
    [
        ("x: tensor<F32, [n, d]>", [[((), 0, 1)]]),
        ("x: tensor<F32, [..d, n, 2]>, by", [[((), -2, -1)], []]),
        ("x: tensor<F32, [n]>, y: tensor<F32, [d, ..shape(x)]>", [[((), 0, 1)], [((), 1, None)]]),
        ("p: (P<[d, n]>, P<[d]>)", [[(("0", "w"), 1, 2)]]),
        ("x: tensor<F32, d>, y: tensor<F32, [..d, n, ..d]>", [[], []]),
    ],
)
def test_the_outline_says_which_axes_are_marked(parameters, marked):
    text = f"type P<s> = {{w: tensor<F32, s>}} in let f = fn<?n, d>({parameters}) {{ 0 }} in"
    found = emit_module(Source("a.kina", text)).outline["f"].parameters
    assert [list(each.marked) for each in found] == [[MarkedAxes(*x) for x in xs] for xs in marked]


def test_a_call_from_python_leaves_only_the_marked_sizes_open(emit):
    text = """let f = fn<?n, T, d>(x: tensor<T, [n, d]>, y: tensor<T, shape(x)>, s: tensor<T, []>) {
        (x + y).reshape([n / 2, -1]) * s.broadcast([n / 2, 2 * d]) } in"""
    x, y = TensorType("F32", (ANY_SIZE, 3)), TensorType("F32", (ANY_SIZE, ANY_SIZE))
    function = emit(text, call=Call("f", {"x": x, "y": y, "s": Scalar()})).ops.first
    assert run_time_sizes(function).sources == {"n": (0, 0)}
    assert str(function.function_type.outputs.data[0]).startswith("tensor<?x6xf32")


def test_the_mark_is_formatted_and_spelled_as_an_s_expression(emit):
    text = "let f = fn<?n, ?m>(x: tensor<F32, [n, m]>) { x } in\n"
    assert format_source(Source("a.kina", text.replace("?", " ? "))) == text
    written = to_sexp(Source("a.kina", text))
    assert "(fn <?n ?m> ((x" in written
    assert sizes_of(emit(Source("a.sexp", written)))["f"].sources == {"n": (0, 0), "m": (0, 1)}


def built_from_ir(tmp_path, text):
    (path := tmp_path / "m.mlir").write_text(text)
    return kina.compile(path)


def test_printed_ir_builds_with_the_same_requirements(emit, tmp_path):
    text = str(emit(program(asserting("n == 2 * m - 1", "(x[::2] + y, x[1::2] * sqrt(n))"))))
    f = built_from_ir(tmp_path, text).f
    same(f(np.ones(1), np.ones(1)), (np.full(1, 2.0), np.ones(0)))
    same(f(np.ones(9), np.ones(5)), (np.full(5, 2.0), np.full(4, 3.0)))
    with pytest.raises(kina.ArgumentError, match=r"test\.kina:2:\d+: no"):
        f(np.ones(2), np.ones(2))


WRITTEN = """func.func @f(%x: tensor<?xf64, #kina.sizes<"n">>) -> tensor<3xf64> ATTRIBUTES {
  %start = kina.size <"START"> : tensor<i64>
  %y = kina.slice %x[%start] axis <0> : (tensor<?xf64, #kina.sizes<"n">>, tensor<i64>) -> tensor<3xf64>
  func.return %y : tensor<3xf64>
}"""  # noqa: E501


def test_written_ir_gets_the_requirements_that_its_ops_trust(tmp_path):
    f = built_from_ir(tmp_path, WRITTEN.replace("ATTRIBUTES", "").replace("START", "n - 4")).f
    same(f(np.arange(5.0)), [1.0, 2.0, 3.0])
    with pytest.raises(kina.ArgumentError, match=r"m\.mlir:3:\d+: kina\.slice"):
        f(np.arange(3.0))


@pytest.mark.parametrize(
    "sizes, start, words",
    [
        ({"sources": {"n": [0, 0]}, "requirements": []}, "k", "no source for `k`"),
        ({"sources": {"n": [0, 1]}, "requirements": []}, "n - 3", "no axis of an argument"),
        ({"sources": {"n": [0, 0]}, "requirements": [["k", "", ""]]}, "n - 3", "no source"),
        ({"sources": {"n": [0, 0]}, "requirements": [["n +", "", ""]]}, "n - 3", "must be JSON"),
        ([], "n - 3", "must be JSON"),
        ({"sources": {"n": [0, 0]}, "requirements": []}, "n", "out of range"),
    ],
)
def test_written_ir_with_bad_sizes(tmp_path, sizes, start, words):
    attributes = f"attributes {{kina.run_time_sizes = {json.dumps(json.dumps(sizes))}}}"
    with pytest.raises(kina.CompileError, match=rf"m\.mlir:\d+:\d+: error: .*{words}"):
        built_from_ir(tmp_path, WRITTEN.replace("ATTRIBUTES", attributes).replace("START", start))
