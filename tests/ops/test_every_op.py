"""No op of the dialect lacks a rule."""

import pytest
from kit import signature
from ops.table import OPS
from ops.test_table import arguments
from xdsl.context import Context
from xdsl.utils.exceptions import PassFailedException

from kina.dialects import kina as k
from kina.frontend import Source, emit_module
from kina.transforms.ad import ReverseADPass
from kina.transforms.ad import rules as derivative_rules
from kina.transforms.ad.derivatives import FLAT
from kina.transforms.batching import rules as batching_rules

# These are gone before a derivative or a `map` around them is expanded, or give no value.
EXPANDED_FIRST = (k.HandleOp, k.MapOp, k.DestructureOp, k.YieldOp, k.PrintOp)
WITHOUT_OPERANDS = (k.LiteralOp, k.IotaOp, k.SizeOp)
NEVER_FLOATING = (
    *(k.ComparisonOp, k.NotOp, k.AndOp, k.OrOp, k.ArgmaxOp, k.ArgsortOp, k.CheckIndexOp),
    *(k.BitAndOp, k.BitOrOp, k.BitXorOp, k.ShiftLeftOp, k.ShiftRightOp),
)
# Handlers, `print`, moves, fused attention and run-time sizes have test files of their own.
TESTED_ELSEWHERE = (k.HandleOp, k.PrintOp, k.ToOp, k.ScoredOp, k.SizeOp)


def ops_but(*families):
    return {op for op in k.Kina.operations if not issubclass(op, families)}


def test_each_op_has_derivative_rules():
    """A linear op gets them from its entry in the table of transposes."""
    needed = ops_but(*EXPANDED_FIRST, *WITHOUT_OPERANDS, *NEVER_FLOATING, *FLAT)
    assert needed - set(derivative_rules.RULES) == set()


def test_each_op_has_a_batching_rule():
    assert ops_but(*EXPANDED_FIRST, *WITHOUT_OPERANDS) - set(batching_rules.RULES) == set()


def test_the_op_table_reaches_each_op():
    """The table runs on the evaluator and is compiled, so it finds a missing rule of either."""
    lines = []
    for name, op in OPS.items():
        dtype = "F32" if "F32" in op.dtypes else op.dtypes[0]
        given, body = arguments(name, dtype), f"let T = {dtype} in {op.source}"
        if dtype == "F32" and op.differentiable:
            xs = ", ".join(given)
            body = f"handle (fn({xs}) {{ {body} }})({xs}) with reverseMode"
        lines.append(f"let case_{name} = fn({signature(given)}) {{ {body} }} in")
    module = emit_module(Source("test.kina", "\n".join(lines))).module
    reached = {type(op) for op in module.walk()}
    ReverseADPass().apply(Context(), module)
    reached.update(type(op) for op in module.walk())
    assert ops_but(*TESTED_ELSEWHERE) - reached == set()


@pytest.mark.parametrize(
    "table, body",
    [
        (derivative_rules, "handle sin(x) with forwardMode(1)"),
        (derivative_rules, "handle sin(x) with reverseMode"),
        (batching_rules, "map(sin, x)"),
    ],
)
def test_a_missing_rule_is_an_error(monkeypatch, table, body):
    monkeypatch.delitem(table.RULES, k.SinOp)
    module = emit_module(Source("test.kina", f"let x = tensor<F32, [2]> in {body}")).module
    with pytest.raises(PassFailedException, match=r"kina\.sin has no \w+ rule"):
        ReverseADPass().apply(Context(), module)
