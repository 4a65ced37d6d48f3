"""What each error says, and where it points."""

import pickle
import re

import pytest

from kina.frontend import Source

HEAD = """import nn in let x = tensor<F32, [2, 3]> in let v = tensor<F32, [3]> in \
let i = tensor<I32, [2]> in let s = tensor<F32, []> in\n"""

# The marked text is where the error must point.
CASES = [
    ("K103", "x «$» x", "`$`"),
    ("K103", "x «&» x", "bit_and"),
    ("K103", "x «@» x", "matmul"),
    ("K104", "x * «0.5f»", "suffix"),
    ("K104", "x * «1e999»", "inf"),
    ("K104", "x.to(«@devise»)", "`@device`"),
    ("K104", 'import «"»a.kina as a in', "does not end"),
    ("K104", r'import «"a\b.kina"» as a in', "escape"),
    ("K105", "let y = x «let» z = y in z", "`in`"),
    ("K105", "let «(y)» = x in y", "two or more"),
    ("K105", "«(x,)»", "two or more"),
    ("K105", "(x, x).«0»", "pattern"),
    ("K105", "x * 1. «+» x", "`1.0`"),
    ("K105", "1 < 2 «<» 3", "do not chain"),
    ("K105", "zeros(P<3«>»)", "name it first"),
    ("K105", "let f = fn(a: «[»T, T]) { a } in x", "write a tuple"),
    ("K202", "x.«nn».relu()", "`nn.f(x)`"),
    ("K105", "let «while» = 1 in x", "reserved"),
    ("K105", "x + «if» true then x else x", "parentheses"),
    ("K305", "let f = fn(n: «I32») { n } in x", "tensor<I32, []>"),
    ("K105", "let y = «tensor<F32>» in y", "list of sizes"),
    ("K105", "let f«(»a) = a in x", "fn(x)"),
    ("K105", "x «x»", "end of the file"),
    ("K106", "let (a, {b, «a»}) = x in a", "first written here"),
    ("K106", "{a: x, «a»: x}", "record"),
    ("K106", "fn<n>(«n») { n }", "parameters"),
    ("K201", "«tahn»(x)", "`tanh`"),
    ("K201", "let weights = x in let f = fn(a) { a + «weigths» } in f(x)", "`weights`"),
    ("K201", "let f = fn(a) { «f»(a) } in f(x)", "cannot name itself"),
    ("K201", "«optim».sgd(x, x, 1)", "import optim in"),
    ("K201", "zeros(«f32», [2])", "`F32`"),
    ("K201", "(let y = x in y) + «y»", "`y`"),
    ("K202", "{weight: x}.«wieght»", "`weight`"),
    ("K202", "let {«b»} = {a: x} in b", "it has `a`"),
    ("K202", "nn.«sofmax»(x)", "`softmax`"),
    ("K202", "nn.«_wide»(x)", "has no"),
    ("K202", "x.«shape»", ".shape()"),
    ("K203", "import «optin» in x", "`optim`"),
    ("K205", "x + «tensor<F32, [2, 3]>»", "input"),
    ("K205", "let «x» = tensor<F32, []> in x", "two inputs"),
    ("K205", "let «_» = tensor<F32, []> in x", "needs a name"),
    ("K207", "let «main» = fn(a) { a } in x", "final expression"),
    ("K301", "«s» * x", "[] against [2, 3]", "`s.broadcast([2, 3])`"),
    ("K301", "«x» - max(x, 1)", "keepdims = true"),
    ("K301", "«x» + x.transpose()", "axis 0 differs: 2 against 3", "`x.transpose()`"),
    ("K301", "let y: {a: tensor<F32, [4]>} = «{a: v}» in y", "at `.a`", "3 against 4"),
    ("K301", "let f = fn() -> tensor<F32, [2]> { let y = v in «y» } in x", "declared type"),
    ("K301", "nn.linear(x, «x», v)", "parameter `w`", "[2, 3] against [3, 3]"),
    ("K301", "if s > 0 then x else «v»", "branches"),
    ("K301", "where(«v > 0», x, x)", "condition"),
    ("K301", "concat(«(x, x.transpose())», 0)", "axis 1 differs: 2 against 3"),
    ("K301", "x.update_slice(0, 0, «v»)", "ranks differ"),
    ("K301", "x.slice(0, «i», 1)", "rank 0"),
    ("K301", "scatter_add(x, i, «v»)", "updates"),
    ("K301", "take_along_axis(x, «i», 1)", "ranks differ"),
    ("K301", "handle sin(x) with forwardMode(«v»)", "tangent"),
    ("K302", "«v» + v.cast(F64)", "`v.cast(F64)`"),
    ("K302", "fold(fn(c, r) { c.cast(F64) }, «s», v)", "carry"),
    ("K302", "matmul(x, «x.transpose().cast(F16)»)", "F16 against F32"),
    ("K303", "«v» + v.to(@device)", "`v.to(@device)`"),
    ("K303", "gather(x.to(@device), «i»)", "`i.to(@device)`"),
    ("K304", "fold(fn(c, r) { c + r }, «0», v)", "full(F32, [], 0)"),
    ("K304", "let y: {a: tensor<F32, [3]>} = «{b: v}» in y", "missing fields: `a`"),
    ("K304", "tree_map(maximum, (x, x), «(x, x, x)»)", "structure"),
    ("K304", "if s > 0 then 1 else «2»", "integer `2`"),
    ("K305", "«1»", "final expression", "full("),
    ("K305", "«(x, x)»[0]", "pattern"),
    ("K305", "«x»(1)", "function"),
    ("K305", "«max(x, x)»", "maximum(a, b)"),
    ("K305", "«where(x > 0, 1, 0)»", "must be a tensor"),
    ("K305", "«(x, x)» * 2", "tree_map"),
    ("K305", "«sin» == sin", "do not compare"),
    ("K305", "[..«x»]", "list"),
    ("K305", "let y: «v» = x in y", "a type"),
    ("K305", "scan(«fn(c, r) { (c, 1) }», s, v)", "stacks"),
    ("K306", "exp(«i»)", "`i.cast(F32)`"),
    ("K306", "sum(«x > 0»)", "Bool"),
    ("K306", "mean(«i»)", "floating"),
    ("K306", "!«x»", "!= 0"),
    ("K306", "iota(«Bool», [2], 0)", "I32"),
    ("K307", "i * «0.5»", "floating dtype"),
    ("K307", "i + «2147483648»", "2147483647"),
    ("K307", "i.cast(U32) + «-1»", "0 to 4294967295"),
    ("K307", "x + «true»", "write a number"),
    ("K308", "let «(a, b)» = x in a", "tuple of 2"),
    ("K308", "let «(a, b)» = (x, x, x) in a", "has 3"),
    ("K308", "let «{a}» = x in a", "record"),
    ("K309", "«sin(x, x)»", "takes 1 argument"),
    ("K309", "«matmul(x)»", "`b`"),
    ("K309", "sum(x, «keepdim» = true)", "`keepdims`"),
    ("K309", "sum(x, 0, «axis» = 1)", "twice"),
    ("K309", "sum(axis = 0, «x»)", "follows a named one"),
    ("K309", "«zeros(F32)»", "shape"),
    ("K309", "type V<n> = tensor<F32, [n]> in let y: «V» = v in y", "takes 1 argument"),
    ("K310", "let f = fn<n>(a: tensor<F32, [n]>) { a } in f(«x»)", "tensor<F32, [n]>"),
    ("K310", "let f = fn<n>(a: tensor<F32, [2 * n]>) { a } in «f(v)»", "`n`"),
    ("K310", "let f = fn<T>(a: T) { a } in «f(v)»", "not a type"),
    ("K311", "if «x > 0» then x else x", "where"),
    ("K311", "if «1» then x else x", "compare"),
    ("K401", "zeros(F32, «[10 / 4]»)", "2.5", "floor"),
    ("K401", "zeros(F32, «[-1]»)", "0 or more"),
    ("K401", "constant(F32, «[[1, 2], [3]]»)", "axis 1"),
    ("K402", "sum(x, «2»)", "-2 to 1"),
    ("K402", "sum(x, «[1, -1]»)", "repeats"),
    ("K402", "x.transpose(«[0, 0]»)", "once"),
    ("K402", "«v».transpose()", "rank 1"),
    ("K402", "gather(«s», i)", "no rows"),
    ("K403", "«i».broadcast([2, 3])", "axis -1 differs, 2 against 3", "keepdims"),
    ("K403", "«x».broadcast([3])", "fewer axes"),
    ("K404", "«x».reshape([5])", "6 elements"),
    ("K404", "«x».reshape([4, -1])", "multiple of 4"),
    ("K404", "«x».reshape([-1, -1])", "only one"),
    ("K405", "matmul(«x», x)", "`x.transpose()`"),
    ("K405", "matmul(«x», v)", "too few axes"),
    ("K405", "matmul(«x», zeros(F32, [4, 3, 2]))", "batch axes"),
    ("K406", "x.slice(1, «2», 2)", "0 to 1"),
    ("K406", "x.slice(1, 0, «4»)", "size 3"),
    ("K406", "gather(x, «-1»)", "row -1"),
    ("K406", "shape(x)[«-3»]", "2 items"),
    ("K407", "max(«zeros(F32, [0])»)", "empty"),
    ("K407", "argmax(«zeros(F32, [0])», 0)", "empty"),
    ("K408", "«1.5 / 0»", "integer 0"),
    ("K408", "«1 % 0»", "integer 0"),
    ("K408", "«floor(inf)»", "no integer"),
    ("K408", "«shift_left(1, -1)»", "shifts"),
    ("K409", "«nn.top_k(x, 4)»", "size of the last axis"),
    ("K410", "fold(maximum, s, «s»)", "leading axis"),
    ("K410", "fold(maximum, s, «(x, v)»)", "2 against 3"),
    ("K410", "scan(«maximum», s, v)", "(carry, y)"),
    ("K406", "x[:, «-4»]", "axis 1, which has size 3", "-3 to 2"),
    ("K406", "x[0, 1:«4»]", "axis 1", "never clamped"),
    ("K406", "shape(x)[«-3»:]", "2 items"),
    ("K406", "pad(x, 0, «-1», 0)", "take a slice"),
    ("K406", "windows(x, 1, «2», dilation = 3)", "spans 4"),
    ("K406", "windows(x, 1, 2, «0»)", "`stride` must be 1 or more"),
    ("K301", "stack(«(x, v)»)", "ranks differ"),
    ("K301", "pad(x, 0, 1, 1, «v»)", "the value of `pad`"),
    ("K306", "any(«x»)", "!= 0"),
    ("K306", "matmul(«x.cast(I8)», x)", "I32"),
    ("K307", "i.cast(I8) + «128»", "-128 to 127"),
    ("K105", "x[«]»", "a subscript"),
    ("K106", "let {a: b, «a»: c} = {a: x} in b", "repeated"),
    ("K411", "«x»[0, ..., 0, none, 0]", "rank 2", "3 subscripts"),
    ("K411", "x[..., «...»]", "at most one"),
    ("K411", "x[«::0»]", "step"),
    ("K411", "shape(x)[0, «1»]", "one index"),
    ("K412", 'einsum(«"ij,j"», x, v)', "`->`"),
    ("K412", 'einsum(«"i1->i"», x)', "a letter for each axis"),
    ("K412", 'einsum(«"ij,j->i"», x)', "2 operands"),
    ("K412", 'einsum("ij,jk->i", x, «v»)', "rank 1"),
    ("K412", 'einsum("ij,i->j", x, «v»)', "`i`", "3 against 2"),
    ("K412", 'einsum(«"ij->ii"», x)', "repeated"),
    ("K412", 'einsum(«"ij->k"», x)', "in no operand"),
    ("K412", 'einsum(«"...j->j"», x)', "lacks the `...`"),
    ("K501", "handle sin(x) with «reversemode»", "`reverseMode`"),
    ("K502", "handle «x.exp().sum()» with reverseMode", "plain call"),
    ("K502", "handle «x» with reverseMode", "plain call"),
    ("K502", "handle sum(x, «axis = 0») with reverseMode", "named"),
    ("K502", "handle concat(«[x, x]», 0) with reverseMode", "tuple"),
    ("K503", "handle «abs(i)» with reverseMode", "floating"),
    ("K504", "handle (fn(a) { (a, a) })(x) with «reverseMode»", "reverseMode((1, 0))"),
    ("K504", "handle sin(x) with «reverseMode»(1, 0)", "one seed"),
    ("K504", "handle maximum(x, x) with «forwardMode»(x)", "2 tangents"),
    # Habits from Python and its array libraries.
    ("K103", "«~»(x > 0)", "`!`"),
    ("K105", "s > 0 «?» x : x", "then a else b"),
    ("K105", "def «f»(a): a", "fn(x)"),
    ("K105", "let f = fn(a) { return «a» } in x", "no `return`"),
    ("K105", "let f = lambda «a»: a in x", "fn(x)"),
    ("K105", "let f = fn(a) «=»> a in x", "braces"),
    ("K105", "let f = fn(a)«:» tensor<F32, []> { a } in x", "`->`"),
    ("K105", "let f = fn(a) { a«,» a } in x", "`(a, b)`"),
    ("K105", "let f = fn(a) { b «=» a } in x", "let name = value in"),
    ("K105", "let f = fn(a) { let b = a in «}» in x", "ends with its value"),
    ("K105", "for «k» in range(3) { x }", "`fold`"),
    ("K105", "[k «for» k in range(3)]", "`fold`"),
    ("K105", "from «nn» import relu", "import nn in"),
    ("K105", "import numpy «as» np", "import nn in"),
    ("K105", "x «if» s > 0 else x", "then a else b"),
    ("K105", "if s > 0 «and» s < 1 then x else x", "`&&`"),
    ("K105", "if not «true» then x else x", "`!`"),
    ("K105", "if s «=» 0 then x else x", "`==`"),
    ("K105", "[«...»shape(x)]", "two points"),
    ("K411", "x[«x > 0»]", "where(mask, x, 0)"),
    ("K411", "x[i, «i»]", "take_along_axis"),
    ("K305", "x[«[0, 1]»]", "constant(I32"),
    ("K305", "x[«sum(i)»:]", "x.slice(axis, start, size)"),
    ("K305", "x.matmul(«(x, x)»)", "fold(f, x, [..layers])"),
    ("K201", "«vmap»(sin)", "`map(f, xs)`"),
    ("K201", "«remat»(sin)", "`checkpoint(f)`"),
    ("K201", "x.«squeeze»(1)", "x[:, 0]"),
    ("K105", "x +«=» 1", "let x = x + y in"),
    ("K105", "i <«<» 2", "shift_left"),
    ("K105", "let a«,» b = (x, x) in a", "parentheses"),
    ("K105", "let «[»a, b] = shape(x) in x", "shape(x)[0]"),
    ("K105", "{a «=» x}", "{name: value}"),
    ("K105", "let n = 8«» // 2 in", "floor(a / b)"),
    ("K105", "zeros(F32, [8«» // 2])", "floor(a / b)"),
    ("K105", "let n = 8«» // the width (in words)", "ends with `in`"),
    ("K201", "x.«unsqueeze»(0)", "x[:, none]"),
    ("K201", "x.«astype»(F16)", "cast"),
    ("K201", "«np».exp(x)", "no prefix"),
    ("K201", "sum(x, «None»)", "`none`"),
    ("K201", "«layer_norm»(x, v, v)", "`nn.layer_norm(...)`"),
    ("K201", "«categorical»(x)", "import random in"),
    ("K202", "x.«T»", "transpose"),
    ("K202", "nn.«sigmoid»(x)", "built-in"),
    ("K305", '«{a: x}»["a"]', "record.name"),
    ("K305", "sum(x, «(0, 1)»)", "square brackets"),
    ("K305", "x.to(«F16»)", "cast(x, F16)"),
    ("K305", "x.gather(«[0, 1]»)", "constant(I32"),
    ("K305", "x.slice(0, 0, «sum(i)»)", "compile time"),
    ("K305", "scan(maximum, s, «range(5)»)", "iota"),
    ("K305", "fold(maximum, s, «5»)", "iota"),
    ("K308", "let «(a, b)» = shape(x) in x", "by position"),
    ("K309", "«x.reshape(3, 2)»", "one list"),
    ("K405", "«x».matmul(v)", "`v.reshape([3, 1])`"),
    # A fix loses no precision, and changes no declared type.
    ("K302", "let j = iota(I32, [3], 0) in «v» + j", "`j.cast(F32)`"),
    ("K302", "«v» + v.cast(F16)", "`(...).cast(F32)`"),
    ("K302", "let y: tensor<F16, [3]> = «v» in y", "`v.cast(F16)`"),
    ("K306", "let mask = x > 0 in x * «mask»", "`mask.cast(F32)`"),
    ("K301", "nn.cross_entropy(x, «x»)", "make the shapes agree"),
    # The library names its own parameters.
    ("K301", "nn.dropout(«x», i.cast(U32), 0.1)", "parameter `key`"),
    ("K409", "«nn.top_k(x, i)»", "`k` is a compile-time number"),
    ("K409", "import optim in «optim.sgd(x, v, 0.1)»", "shape of its parameter"),
    ("K409", "import optim in «optim.momentum(x, v, x, 0.1)»", "shape of its parameter"),
    ("K409", "import optim in «optim.adamw(x, v, optim.adamw_init(x), 1)»", "of its parameter"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_message(refuse, case):
    code, marked, *words = case
    error = refuse(HEAD + re.sub("[«»]", "", marked))
    (diagnostic,) = error.diagnostics
    assert diagnostic.code.value == code, error
    assert diagnostic.span.text == re.search("«(.*)»", marked)[1], error
    assert str(error).startswith(f"test.kina:2:{marked.index('«') + 1}: error: ")
    assert [word for word in words if word not in str(error)] == [], error


def test_a_library_error_shows_the_calls_from_the_users_own(refuse):
    program = "let f = fn(a) {\nnn.softmax(a, 5) } in\nf(x)"
    (diagnostic,) = refuse(HEAD + program).diagnostics
    assert [call.span.text for call in diagnostic.calls[:2]] == ["f(x)", "nn.softmax(a, 5)"]
    assert diagnostic.labels[0].span.source.name == "<nn>"


def test_independent_errors_come_together_and_others_do_not_follow(refuse):
    error = refuse(
        """let f = fn(a: tensor<F32, [2]>) { a + missing } in
        let g = fn(a: tensor<F32, [2]>) { f(a) + a.sum() } in
        let h = fn(a: tensor<F32, [2]>) { a + a.sum() } in
        g(1)"""
    )
    assert [str(d.span) for d in error.diagnostics] == ["test.kina:1:39", "test.kina:3:43"]


def test_a_generic_function_is_checked_only_when_called(emit):
    assert not list(emit("let f = fn(a) { a + missing } in").ops)


def test_an_import_cycle_is_shown(refuse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, other in ("a", "b"), ("b", "c"), ("c", "b"):
        (tmp_path / f"{name}.kina").write_text(f'import "./{other}.kina" as m in')
    assert "b.kina -> c.kina -> b.kina [K204]" in str(refuse(Source.read("a.kina")))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"defines": {"widht": 1}}, "did you mean `width`?"),
        ({"defines": {"twice": 1}}, "[K206]"),
        ({"defines": {"width": "1"}}, "no number"),
        ({"defines": {"width": 2**600}}, "[K906]"),
        ({"exports": ["stepp"]}, "did you mean `step`?"),
        ({"exports": ["loose"]}, "a parameter has no type"),
        ({"exports": ["reads"]}, "it uses an input"),
    ],
)
def test_options(refuse, options, words):
    program = """let width = 2 in let twice = 2 * width in let w = tensor<F32, []> in
        let step = fn(a: tensor<F32, [width]>) { a } in
        let loose = fn(a) { a } in let reads = fn() { w } in"""
    assert words in str(refuse(program, **options))


def test_an_error_can_cross_processes(refuse):
    error = refuse("missing")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.diagnostics) == (str(error), error.diagnostics)
