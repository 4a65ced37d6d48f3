"""A coarse sweep of values and derivatives. `scripts/sweep_derivatives.py` makes a fine one."""

import pytest

pytest.importorskip("torch")

from sampling import all_or_sample

from hard import derivative_sweep as sweep
from hard.derivative_cases import ELEMENTWISE
from kina.transforms.ad.derivatives import BINARY, UNARY


@pytest.mark.parametrize("name", sweep.CASES)
@pytest.mark.parametrize("T", all_or_sample(sweep.DTYPES, ["F32", "BF16"]))
def test_every_exponent_to_second_order(name, T):
    for order, errors in enumerate(sweep.measure(name, T, 4096)):
        assert errors.kina <= max(4, 2 * errors.pytorch), (order, errors)
        # PyTorch's worst is often an overflow, which would excuse anything.
        assert errors.ordinary <= sweep.ordinary_limit(name, T), (order, errors)


def test_every_rule_that_rounds_is_swept():
    operators = {"mul": "*", "div": "/", "rem": "%"}
    exact = {"neg", "add", "sub", "minimum"}
    second_order = {"sigmoid_derivative"}
    names = {op.name.removeprefix("kina.") for op in (*UNARY, *BINARY)} - exact - second_order
    swept = " ".join(f" {case.source}" for case in ELEMENTWISE)
    assert [name for name in names if f" {operators.get(name, f'{name}(')}" not in swept] == []
