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
