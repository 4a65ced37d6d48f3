"""Any call of a built-in gives a diagnostic, or a module that the dialect's verifiers accept."""

import random

import pytest

from kina.frontend import ProgramError
from kina.frontend.builtins import BUILTINS

HEAD = """type P = {w: tensor<F32, [2]>} in
let m = tensor<F32, [2, 2]> in let v = tensor<F32, [2]> in let s = tensor<F32, []> in
let i = tensor<I32, [2]> in let n = tensor<U32, []> in let c = tensor<Bool, [2]> in
"""
TENSORS = [
    *("m", "v", "s", "i", "n", "c", "m", "v"),
    *("zeros(F16, [0, 2])", "v.to(@device)", "ones(F32, [2, 2, 2])", "ones(I64, [2, 2])"),
]
NUMBERS = ["0", "1", "-1", "2", "0.5", "nan", "-inf", "pow(2, 400)"]
LISTS = ["[]", "[2]", "[2, 2]", "[1, 0]", "[-1]", "[0, 2]", "[[1], [2]]", "[v, v]"]
TREES = ["(v, v)", "(m, v)", "{w: v}", "(s, 1)", "{}"]
FUNCTIONS = ["sin", "maximum", "fn(a, b) { a }", "fn(a, b) { (a, b) }", "fn(a) { fn() { a } }"]
ANYTHING = [*TENSORS, *NUMBERS, *LISTS, *TREES, *FUNCTIONS, "true", "F32", "@host", '"a"', "P"]
LIKELY = {
    **dict.fromkeys(("axis", "start", "size", "n"), NUMBERS),
    **dict.fromkeys(("before", "after", "stride", "dilation", "value"), NUMBERS[:4]),
    **dict.fromkeys(("shape", "perm", "values", "list"), LISTS),
    "T": ["F32", "I32", "Bool", "BF16", "P"],
    "f": FUNCTIONS,
    "label": ['"x"'],
    "parts": TREES,
    "placement": ["@host", "@device"],
    **dict.fromkeys(("keepdims", "descending", "condition"), ("true", "false")),
    **dict.fromkeys(("name", "message"), ('"w"',)),
    "spec": ['"i->"', '"ii->i"', '"...j->j..."', '"ij,j->i"', '"->"'],
}
LIKELY_FOR = {
    "scatter_add": {"table": ["m", "v"], "i": ["i", "n", "0"], "updates": ["m", "v", "s"]},
    "update_slice": {"x": ["m", "v"], "axis": ["0", "-1"], "start": ["0", "n"], "y": ["m", "v"]},
    "take_along_axis": {"x": ["m", "v"], "i": ["i", "ones(I64, [2, 2])"]},
    "where": {"c": ["c", "true"], "a": ["v", "i", "0.5"], "b": ["v", "i", "0"]},
    "custom_jvp": {"rule": ["fn(x, y, t) { t }", "sin"]},
    "custom_vjp": {"rule": ["fn(x, y, t) { t }", "sin"]},
    "while_loop": {"condition": ["fn(a) { sum(a) < 1 }"], "step": ["sin", "sum"]},
}


def random_call(rng, name):
    usual = rng.choice([TENSORS, TENSORS, NUMBERS])
    likely = LIKELY | LIKELY_FOR.get(name, {})
    arguments = [
        rng.choice(likely.get(parameter, usual) if rng.random() < 0.85 else ANYTHING)
        for parameter, is_required in BUILTINS[name].parameters.items()
        if is_required or rng.random() < 0.5
    ]
    call = f"{name}({', '.join(arguments)})"
    if rng.random() < 0.2:
        call = f"handle {call} with {rng.choice(['reverseMode', 'forwardMode(1)'])}"
    return call


def is_accepted(emit, call):
    try:
        module = emit(f"{HEAD}let result = {call} in s")
    except ProgramError as error:
        assert str(error).startswith("test.kina:4:"), call
        return False
    assert module.ops.first.sym_name.data == "main"
    return True


@pytest.mark.parametrize("name", BUILTINS)
def test_any_arguments(emit, name):
    """It goes on until some calls have been accepted, since only those reach the verifiers."""
    rng, accepted = random.Random(name), 0
    for tried in range(1, 501):
        accepted += is_accepted(emit, random_call(rng, name))
        if tried >= 20 and accepted >= 2:
            return
    pytest.fail(f"only {accepted} calls were accepted: add arguments that suit `{name}`")
