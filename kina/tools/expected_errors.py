"""MLIR's `// expected-error` comments."""

import re
from collections.abc import Sequence

from kina.errors import CompileError

_COMMENT = re.compile(r"expected-error\s*(?:@([-+]\d+|above|below))?\s*\{\{(.*)\}\}")


def check_expected_errors(text: str, name: str, errors: Sequence[CompileError]) -> None:
    """If `text` has such comments, each must match an error, and each error a comment."""
    lines = dict(enumerate(text.split("\n"), 1))
    comments = [number for number, line in lines.items() if re.search(r"// *expected-error", line)]
    unexpected, faults = list(map(str, errors)), list[str]()
    for number in comments:
        if not (comment := _COMMENT.search(lines[number])):
            raise CompileError(f"{name}:{number}: error: write `expected-error @+1 {{{{TEXT}}}}`")
        where, wanted = comment.groups("0")
        step = {"above": -1, "below": 1}.get(where, 0)
        target = number if step else number + int(where)
        while step and target in comments:
            target += step
        # An error with no position in this file, such as a pass's own, can match on any line.
        candidates = (
            error
            for error in unexpected
            if error.startswith(f"{name}:{target}:") or not error.startswith(f"{name}:")
        )
        if found := next((e for e in candidates if wanted in e.partition("error: ")[2]), None):
            unexpected.remove(found)
        else:
            faults.append(f'{name}:{number}: error: expected error "{wanted}" was not produced')
    faults += [error.replace("error: ", "error: unexpected error: ", 1) for error in unexpected]
    if comments and faults:
        raise CompileError("\n".join(faults))
