"""Where the library's modules are, and what they hold."""

import re
from pathlib import Path

from kina.frontend.source import Source

LIBRARY = Path(__file__).parents[1] / "stdlib"


def is_library(source: Source) -> bool:
    return source.path is not None and source.path.parent == LIBRARY


def module_names() -> list[str]:
    return sorted(path.stem for path in LIBRARY.glob("*.kina"))


def import_fix(name: str) -> str:
    """How to reach `name`, if it is a module of the library or a function of one."""
    for module in module_names():
        if name == module:
            return f"load the module with `import {module} in`"
        text = (LIBRARY / f"{module}.kina").read_text("utf-8")
        if name in re.findall(r"^let ([a-z]\w*) =", text, re.MULTILINE):
            return f"it is in the library: write `{module}.{name}(...)`, after `import {module} in`"
    return ""
