"""A hint for a name from another library names only what Kina has."""

import re

import pytest

from kina.frontend.builtins import PREDEFINED
from kina.frontend.diagnostics.hints import NAME_FIXES
from kina.frontend.library import import_fix


@pytest.mark.parametrize("hint", sorted(set(NAME_FIXES.values())))
def test_each_function_in_a_hint_exists(hint):
    for module, name in re.findall(r"(?:(\w\w+)\.)?(\w\w+)\(", hint):
        if module in ("nn", "ad", "optim", "random"):
            assert f"`{module}.{name}(...)`" in import_fix(name)
        else:
            assert name in (*PREDEFINED, "fn", "forwardMode")


def test_no_hint_is_for_a_name_that_kina_defines():
    assert not NAME_FIXES.keys() & PREDEFINED.keys()


@pytest.mark.parametrize(
    "name", ["asinh", "log10", "exp2", "cummax", "erfinv", "nansum", "nn.conv3d", "nn.elu"]
)
def test_no_other_function_is_offered_for_a_missing_one(refuse, name):
    assert "did you mean" not in str(refuse(f"import nn in let x = tensor<F32, [2]> in {name}(x)"))


@pytest.mark.parametrize("name, meant", [("sqr", "sqrt"), ("lgama", "lgamma"), ("nn.gleu", "gelu")])
def test_a_misspelt_function_is_offered(refuse, name, meant):
    error = refuse(f"import nn in let x = tensor<F32, [2]> in {name}(x)")
    assert f"did you mean `{meant}`" in str(error)
