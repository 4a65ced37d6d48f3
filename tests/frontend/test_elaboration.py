"""Compile-time evaluation, specialisation, exports, and what the emitted module holds."""

import pytest
from xdsl.dialects.builtin import FileLineColLoc

from kina.dialects import kina as k
from kina.dialects.kina.module import Signature, is_public
from kina.frontend import Source, emit_module
from kina.frontend.elaborate.describe import show

X = "let x = tensor<F32, [2, 3]> in "


def public(module):
    return {op.sym_name.data: op for op in module.ops if is_public(op)}


def private(module):
    return sorted(op.sym_name.data for op in module.ops if not is_public(op))


class Recorder:
    def __init__(self):
        self.values, self.uses = {}, {}

    def value(self, span, value):
        self.values[span.text] = show(value, width=2_000)

    def call(self, function, arguments, result):
        pass

    def use(self, span, definition):
        self.uses[span.start] = definition.start


@pytest.mark.parametrize(
    "expression, want",
    [
        ("1 + 2 * 3 - 4 - -5", "8"),
        ("(let (F32, I8, Bool) = (F64, 2, 3) in (F32, I8 + Bool), F32)", "((F64, 5), F32)"),
        ("(12 / 4, 10 / 4, 12.0 / 4, -7 % 3, 7 % -3, -7.5 % 2)", "(3, 2.5, 3.0, -1, 1, -1.5)"),
        ("(1 / 0.0, 1 / -0.0, 0.0 / 0.0, 1 % 0.0)", "(inf, -inf, nan, nan)"),
        ("(pow(2, 64) + 1, pow(2, -1), pow(-8, 0.5))", "(18446744073709551617, 0.5, nan)"),
        ("(floor(-2.5), ceil(2.5), sqrt(4), rsqrt(4), sqrt(-1))", "(-3, 3, 2.0, 0.5, nan)"),
        ("(log(0), exp(1000), sigmoid(-1000), sigmoid(0))", "(-inf, inf, 0.0, 0.5)"),
        (
            "(abs(-2), sign(-2), sign(-0.0), maximum(1, 2), minimum(1, nan))",
            "(2, -1, -0.0, 2, nan)",
        ),
        (
            "(bit_xor(0xFF, 15), shift_left(1, 40), shift_right(-8, 999))",
            "(240, 1099511627776, -1)",
        ),
        ("([1, 2] == [1, 2.0], F32 != F64, true == 1, nan == nan)", "(true, true, false, false)"),
        ("(!true || 1 < 2 && 2 <= 2, false && [][0], true || [][0])", "(true, false, true)"),
        ("[..range(2), ..shape(x), rank(x), size(x), [7, 8][-1]]", "[0, 1, 2, 3, 2, 6, 8]"),
        ("(dtype(x), placement(x), is_number(x), is_number(1))", "(F32, @host, false, true)"),
        ("{b: 1, ..{b: 2, a: 3}, c: broadcast(4, [5])}", "{a: 3, b: 2, c: 4}"),
        ("let a = 1 in (let a = 2 in a, a)", "(2, 1)"),
        ("let f = fn(a, b = a + 1, c = 5) { [a, b, c] } in f(c = 0, a = 1)", "[1, 2, 0]"),
        ("let sum = fn(a) { 7 } in (x.sum(), {sum: fn() { 8 }}.sum(), {}.sum())", "(7, 8, 7)"),
        ("let f = fn(a) { 1 / a } in (f(1), f(1.0), f(0.0), f(-0.0))", "(1, 1.0, inf, -inf)"),
        ("let by = fn(n) { fn(a) { a * n } } in (by(2)(5), by(3)(5))", "(10, 15)"),
        ("(fn<T, a, b, p>(t: tensor<T, [a, ..b], p>) { (T, a, b, p) })(x)", "(F32, 2, [3], @host)"),
        ("(fn<n>(t: tensor<F32, [n - 1, n]>) { n })(x)", "3"),
        ("(fn<n>(m, t: tensor<F32, [..m, n]>) { n })([2], x)", "3"),
        ("(fn<n>(m = [2], t: tensor<F32, [..m, n]> = x) { n })()", "3"),
        ("(fn<n, s>(t: tensor<F32, [n, 3]>, u: tensor<F32, [n, ..s]>) { s })(x, x)", "[3]"),
        ("type C<a, b> = tensor<F32, [..a, ..b]> in (fn<s>(t: C<[2], s>) { s })(x)", "[3]"),
        ("type S<s> = {w: tensor<F32, s>} in (fn<n>(t: S<[2, n]>) { n })({w: x})", "3"),
        ("shape(matmul(x.reshape([2, 1, 3]), x.transpose()))", "[2, 1, 2]"),
        ("shape(zeros(F32, [0, 3]).reshape([-1, 6]))", "[0, 6]"),
        ("handle (fn(p) { p.a })({a: x.sum(), n: 3}) with reverseMode", None),
    ],
)
def test_compile_time_value(emit, expression, want):
    scalar = "tensor<F32, [], @host>"
    emit(f"{X} let result = ({expression}) in", observer=(seen := Recorder()))
    assert seen.values["result"] == (want or f"({scalar}, {{a: {scalar}, n: 3}})")


def test_the_observer_links_uses_to_definitions(emit):
    text = "let a = 1 in let f = fn(b) { a + b } in let a = f(2) in"
    emit(text, observer=(seen := Recorder()))
    assert seen.uses == {text.index("a +"): 4, text.index("b }"): text.index("b)"), 48: 17}


def test_one_function_for_each_specialisation(emit):
    program = """let f = fn(a, n) { a * n } in let with_ = fn(c) { fn(a) { a + c } } in
        let unused = f(x, 4) in
        let _ = (f(x, 2), f(sin(x), 2), f(x, 3), f(x.sum(), 2)) in
        (with_(x)(x), with_(cos(x))(x))"""
    assert private(emit(X + program)) == ["f", "f.1", "f.2", "f.3", "fn"]


def test_a_closure_takes_only_the_tensors_that_it_uses(emit):
    module = emit(X + "let r = {a: x, b: x.sum()} in let f = fn(n) { r.b * n } in f(2)")
    assert [k.Tensor.of(t).shape for t in module.ops.last.function_type.inputs] == [()]


EXPORTS = """
let w = tensor<F32, [2]> in
let table = constant(F32, [1, 2]) in
type V = tensor<F32, [2]> in
let plain = fn(a: V) { -a } in
let again = plain in
let _hidden = fn(a: V) { -a } in
let generic = fn<n>(a: tensor<F32, [n]>) { -a } in
let loose = fn(a: V, b) { -a } in
let number = fn(a: V) { 1 } in
let reads = fn(a: V) { a + w } in
let derived = sin(w) in
let reads_derived = fn(a: V) { a + derived } in
let sized = fn(a: tensor<F32, shape(w)>) { a + table } in
let later = fn(a: V) { a } in
let later = fn(z: {y: V, x: (V, V)}, (arg1, _): (V, V)) { {b: z.x, a: arg1} } in
"""


def test_what_is_exported(emit):
    functions = public(emit(EXPORTS + "w"))
    assert list(functions) == ["plain", "again", "sized", "later", "main"]
    pair = [None, None]
    assert Signature.of(functions["later"]) == (
        {"z": {"x": pair, "y": None}, "arg1": pair},
        {"a": None, "b": pair},
    )
    assert [op.name for op in functions["sized"].body.ops][:2] == ["kina.constant", "func.call"]


def test_only_what_the_named_exports_reach_is_emitted(emit):
    module = emit(EXPORTS + "plain(w)", exports=["again"])
    assert (list(public(module)), private(module)) == (["again"], ["plain"])


def test_defines_and_the_default_placement(emit):
    program = "let n = -1 in let x = tensor<F32, [n]> in x + ones(F32, [n])"
    module = emit(program, defines={"n": 5}, placement=k.Placement.DEVICE)
    (result,) = module.ops.first.function_type.outputs
    assert str(k.Tensor.of(result)) == "tensor<F32, [5], @device>"


def test_a_module_with_tensors_may_be_imported_anywhere(emit, tmp_path):
    (tmp_path / "table.kina").write_text("let t = ones(F32, [2]) in let f = fn(a) { a + t } in")
    (tmp_path / "main.kina").write_text(
        """import "table.kina" as outer in
        let f = fn(a: tensor<F32, [2]>) { import "./table.kina" as m in m.f(a) * outer.t } in"""
    )
    source = Source.read(tmp_path / "main.kina")
    assert list(public(emit(source))) == ["f"]
    assert [file.path.name for file in emit_module(source).files] == ["main.kina", "table.kina"]


def test_every_op_has_its_source_position(emit):
    module = emit(X + "\nfold(fn(c, r) {\n  if c > 0 then c else sum(r) }, sum(x), x)")
    ops = [op for function in module.ops for op in function.walk()]
    assert all(isinstance(op.location, FileLineColLoc) for op in ops)
    sums = [op.location for op in ops if isinstance(op, k.SumOp)]
    assert sorted((at.line.data, at.column.data) for at in sums) == [(3, 24), (3, 34)]
