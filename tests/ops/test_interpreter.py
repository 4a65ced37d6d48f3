"""What the reference evaluator reports. Its values are checked beside the compiled ones."""

import pytest
from kit import f32, i32, inf, nan, same
from ops.oracles import interpreted

import kina

SOURCE = """let roots = fn(x: tensor<F32, [2]>) {
  let shifted = x - 1 in
  sqrt(shifted) * 2
} in
let derivative = fn(x: tensor<F32, [2]>) {
  let f = fn(x) { sqrt(x) * x } in
  handle f(x) with reverseMode
} in
let unused_rows = fn(x: tensor<F32, [2]>, indices: tensor<I32, [2]>) {
  fold(fn(c, i) { let _ = x.gather(i) in c }, x, indices)
} in import nn in
type X = tensor<F32, [2]> in
let library = fn(x: X) { nn.softmax(x) } in
let beside = fn(x: X) { nn.silu(x) * inf } in
let softmax = fn(x) { nn.softmax(x) } in
let layer = fn(x: X) { let (_, g) = handle softmax(x) with reverseMode(inf) in g } in
let odd = custom_vjp(sin, fn(x, y, ct) { sqrt(-x) * ct }) in
let rule = fn(x: X) { handle odd(x) with reverseMode } in
let handled = fn(x: X) { handle nn.log_softmax(x) with reverseMode } in
let masked = fn(x: X) { handle nn.logsumexp(x) with reverseMode } in
"""


@pytest.mark.parametrize(
    "name, x, message",
    [
        ("roots", [0, 2], r"^roots: <source>:3:\d+: `sqrt` makes a NaN$"),
        ("roots", [nan, 2], r":2:\d+: `sub` reads a NaN from an input$"),
        ("derivative", [0, 1], r":6:\d+: `\w+` makes a NaN, in a derivative$"),
        ("library", [-inf, -inf], r":13:\d+: `sub` makes a NaN, in `nn.softmax`$"),
        ("beside", [0, 1], r":14:\d+: `mul` makes a NaN$"),
        ("layer", [1, 2], r":15:\d+: `\w+` makes a NaN, in the derivative of `nn.softmax`$"),
        ("rule", [1, 2], r":17:\d+: `sqrt` makes a NaN, in a derivative$"),
        ("handled", [inf, 2], r"<source>:19:\d+: `sub` makes a NaN, in `nn.log_softmax`$"),
    ],
)
def test_the_first_nan_is_traced_to_its_line(name, x, message):
    with pytest.raises(kina.RunError, match=message):
        kina.compile_source(SOURCE, trap_nan=True)[name](f32(x))


def test_the_library_makes_no_nan_on_its_way_to_a_number():
    masked = kina.compile_source(SOURCE, trap_nan=True).masked
    same(masked(f32([-inf, -inf])), (f32(-inf), f32([0, 0])))


def test_a_nan_is_a_value_unless_trapped():
    same(interpreted(SOURCE)("roots", f32([0, 2]))[0], f32([nan, 2]))


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_fails_even_if_unused(index):
    message = rf"^index out of range: {index} is not in \[0, 2\), at test\.kina:10:\d+$"
    with pytest.raises(kina.RunError, match=message):
        interpreted(SOURCE)("unused_rows", f32([1, 2]), i32([0, index]))
