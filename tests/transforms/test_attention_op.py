"""Making attention one op changes no value and no derivative. Both sides run on the evaluator."""

import numpy as np
import pytest
from kit import normal, same, signature
from xdsl.context import Context

from kina.compiler.pipeline import DIFFERENTIATE
from kina.dialects import kina as k
from kina.frontend import Source, emit_module
from kina.interpreter import evaluate
from kina.transforms.ad import ReverseADPass
from kina.transforms.attention import (
    AbsorbAttentionInputsPass,
    DecomposeAttentionPass,
    RecogniseAttentionPass,
)

PRELUDE = """import nn in
let all = [2, 4, 3, 5] in
let each = fn(x) { x.broadcast(all) } in
let rows = fn(reduce, x) { reduce(x, -1, keepdims = true).broadcast(shape(x)) } in
let along = fn(axis) { iota(I32, all, axis) } in
let repeated = fn(x) {
  x.slice(1, 0, 2).reshape([2, 2, 1, 5, -1]).broadcast([2, 2, 2, 5, shape(x)[3]]).reshape(shape(x))
} in
let flat = fn(x) { x.reshape([8, shape(x)[2], shape(x)[3]]) } in
"""
SCORES = "let s = q.matmul(k.transpose()) in let e = exp(s - rows(max, s)) in"

FUSED = {
    "library": "nn.causal_attention(q, k.slice(2, 0, 3), v.slice(2, 0, 3))",
    "everything": "nn.attention(q, k.slice(1, 0, 2), v.slice(1, 0, 2), seen, bias, true, scale)",
    "one shared head": "nn.attention(q, k.slice(1, 0, 1), v.slice(1, 0, 1), mask = seen)",
    "one query": "nn.attention(q.slice(2, 0, 1), k, v, bias = bias.gather(0))",
    "divided": "(e / rows(sum, e)).matmul(v)",
    "reciprocal": "(1 / rows(sum, e) * e).matmul(v)",
    "divided last": "e.matmul(v) / sum(e, -1, keepdims = true).broadcast([2, 4, 3, 6])",
    "frozen": "let e = exp(s - rows(max, s.stop_gradient())) in (e / rows(sum, e)).matmul(v)",
    "logarithm": "exp(nn.log_softmax(s)).matmul(v)",
    "soft cap": "nn.softmax(2 * tanh(s / 2) + each(bias)).matmul(v)",
    "added mask": "nn.softmax(s + where(along(3) <= along(2), zeros_like(s), -inf)).matmul(v)",
    "finite mask": "nn.softmax(where(each(seen), s, -1e30)).matmul(v)",
    "row of NaN": "nn.softmax(where(each(seen), s, -inf)).matmul(v)",
    "slopes": """let slopes = exp(-iota(F64, all, 1)) * each(scale) in
        nn.softmax(s - slopes * abs(along(2) - along(3)).cast(F64)).matmul(v)""",
    "repeated heads": "nn.softmax(q.matmul(repeated(k).transpose())).matmul(repeated(v))",
    "only keys repeated": "nn.softmax(q.matmul(repeated(k).transpose())).matmul(v)",
    "flat batch": """let s = flat(q).matmul(flat(k).transpose()).reshape(all) + each(bias) in
        flat(nn.softmax(s)).matmul(flat(v))""",
    "transposed": "v.transpose().matmul(nn.softmax(k.matmul(q.transpose()), -2))",
    "einsum": """let (q, k, v) = tree_map(fn(x) { x.transpose([0, 2, 1, 3]) }, (q, k, v)) in
        einsum("bhqk,bkhd->bqhd", nn.softmax(einsum("bqhd,bkhd->bhqk", q, k)), v)""",
    "two products": "nn.softmax(s + (q * q).matmul(k.transpose())).matmul(v)",
    "no batch": "nn.softmax(q[0, 1].matmul(k[1, 1].transpose())).matmul(v[1, 2])",
    "captured mask": "nn.attention(q, k, v, outside, bias, scale = scale)",
    "in a loop": "fold(fn(q, _) { nn.attention(q, k, k, bias = bias) }, q, zeros(I32, [2]))",
    "mapped": "map(fn(q) { nn.attention(q, k[0], v[1], mask = seen, bias = bias) }, q)",
    "mapped branch": """
        let f = fn(q) { if q[0, 0, 0] > 0 then nn.attention(q, k[0], k[1]) else q } in
        map(f, q)""",
    "checkpoint": "checkpoint(fn(q) { nn.attention(q, k, v, bias = bias) })(q)",
    "in a rule": """let (q, k) = tree_map(stop_gradient, (q, k)) in
        let f = fn(x) { nn.attention(q, k, x) } in
        custom_jvp(f, fn(x, y, dx) { f(dx) })(v)""",
    "in a branch": "if scale > 0 then nn.attention(q, k, k, mask = seen) else q",
}
AS_WRITTEN = {
    "no shift": "(exp(s) / rows(sum, exp(s))).matmul(v)",
    "over the queries": "nn.softmax(s, -2).matmul(v)",
    "over both": "nn.softmax(s, [2, 3]).matmul(v)",
    "another row's sum": """let s = q.matmul(k.slice(2, 0, 3).transpose()) in
        let e = exp(s - rows(max, s)) in (e / rows(sum, e).transpose()).matmul(v.slice(2, 0, 3))""",
    "another head's sum": """let total = sum(e, -1).transpose([1, 0, 2]).reshape([2, 4, 3, 1]) in
        (e / each(total)).matmul(v)""",
    "frozen sum": "(e / rows(sum, e).stop_gradient()).matmul(v)",
    "padded sum": "(e / (rows(sum, e) + 1)).matmul(v)",
    "weights reused": "let w = nn.softmax(s) in w.matmul(v) * sum(w * w).broadcast([2, 4, 3, 6])",
    "centred scores": "nn.softmax(s * rows(mean, s)).matmul(v)",
    "masked weights": "where(each(seen), nn.softmax(s), 0).matmul(v)",
}

ARGUMENTS = "q, k, v, bias, scale"
TRANSFORMATIONS = {
    "value": f"f({ARGUMENTS})",
    "reverse": f"gradient({ARGUMENTS})",
    "forward": f"handle f({ARGUMENTS}) with forwardMode({ARGUMENTS})",
    "reverse twice": f"handle squares({ARGUMENTS}) with reverseMode",
    "forward over reverse": f"handle squares({ARGUMENTS}) with forwardMode({ARGUMENTS})",
}


def arguments():
    seen = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
    tensors = {"q": normal(2, 4, 3, 7), "k": normal(2, 4, 5, 7), "v": normal(2, 4, 5, 6)}
    return dict(tensors, bias=normal(3, 5), scale=np.array(0.7), seen=seen)


def outcome(body, transformation, values, recognise):
    """The results, and the kinds of op that the program had after differentiation."""
    text = f"""{PRELUDE} let test = fn({signature(values)}) {{
      let outside = along(3) <= along(2) + along(1) && (each(seen) || along(2) == 1) in
      let f = fn({ARGUMENTS}) {{ {SCORES} sin(({body})) }} in
      let gradient = fn({ARGUMENTS}) {{ handle f({ARGUMENTS}) with reverseMode }} in
      let squares = fn({ARGUMENTS}) {{
        let (y, a, b, c, d, e) = tree_map(fn(x) {{ sum(x * x) }}, gradient({ARGUMENTS})) in
        y + a + b + c + d + e
      }} in
      {TRANSFORMATIONS[transformation]}
    }} in"""
    module = emit_module(Source("test.kina", text, None)).module
    passes = list(DIFFERENTIATE)
    if recognise:
        passes.insert(passes.index(ReverseADPass), RecogniseAttentionPass)
        passes.append(AbsorbAttentionInputsPass)
    for each in passes:
        each().apply(Context(), module)
    module.verify()
    kinds = {type(op) for op in module.walk()}
    DecomposeAttentionPass().apply(Context(), module)
    return tuple(evaluate(module, "test", list(values.values()))), kinds


def compare(body, transformation):
    values = arguments()
    got, kinds = outcome(body, transformation, values, recognise=True)
    same(got, outcome(body, transformation, values, recognise=False)[0], 1e-10, 1e-11)
    return kinds


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_becomes_one_op_with_the_same_value_and_gradient(name):
    kinds = compare(FUSED[name], "reverse")
    assert {k.AttentionOp, k.AttentionGradientOp} <= kinds


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_only_resembles_attention_stays(name):
    assert k.AttentionOp not in compare(AS_WRITTEN[name], "reverse")


@pytest.mark.parametrize("name", ["everything", "in a loop", "in a branch"])
@pytest.mark.parametrize("transformation", ["forward", "reverse twice", "forward over reverse"])
def test_other_derivatives_use_the_decomposition(name, transformation):
    compare(FUSED[name], transformation)


def test_gradients_for_each_example():
    body = """let f = fn(q, k, bias) { nn.attention(q, k, k, bias = bias) } in
        let one = fn(q) { let (_, _, a, b) = handle f(q, k[0], bias) with reverseMode in (a, b) } in
        let (a, b) = map(one, q) in concat((a.reshape([2, -1]), b.reshape([2, -1])), 1)"""
    assert k.AttentionGradientOp in compare(body, "value")
    compare(body, "reverse")
