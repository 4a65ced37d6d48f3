"""Which words can be names in source, and how any other text becomes one."""

import math
import re
from collections.abc import Collection

KEYWORDS = frozenset(
    {"as", "else", "fn", "handle", "if", "import", "in", "let", "tensor", "then", "type"}
    | {"while", "with", "_"}
)
WORD_CONSTANTS: dict[str, bool | float] = {
    "true": True,
    "false": False,
    "inf": math.inf,
    "nan": math.nan,
}


def as_name(text: str) -> str:
    """`0` gives `_0`, `a-b` gives `a_b`, and `type` gives `type_`."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", text, flags=re.ASCII)
    return f"{name}_" if name in KEYWORDS or name in WORD_CONSTANTS else name


def spellable(keys: Collection[str]) -> dict[str, str]:
    """A different name for each key. One that is a name already stays as it is."""
    names = {key: key for key in keys if as_name(key) == key}
    taken = set(names)
    for key in sorted(set(keys) - taken):
        name, count = as_name(key), 1
        while name in taken:
            count += 1
            name = f"{as_name(key)}_{count}"
        names[key] = name
        taken.add(name)
    return names
