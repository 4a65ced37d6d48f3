"""`%load_ext kina`, in a real IPython."""

import pytest
from kit import command

pytest.importorskip("IPython")

CELLS = [
    "%load_ext kina\nimport numpy as np",
    "%%kina m\nlet twice = fn(x) { x * 2 } in",
    "print(m.twice(np.float32([1, 2])))",
    "m.twice(np.ones(2, bool))",
    "m.twice()",
    "%%kina bad\nlet f = fn(x) { x } in\nnothing",
    "%%kina\n1",
]


def test_cells_become_functions_and_errors_have_no_traceback(tmp_path):
    script = f"""if True:
        from IPython import InteractiveShell
        for cell in {CELLS!r}:
            InteractiveShell.instance().run_cell(cell)"""
    result = command("python", "-c", script, env={"IPYTHONDIR": tmp_path})
    shown = result.stdout + result.stderr
    for words in "[2. 4.]", "%%kina m:2:", "argument: 'x'", "%%kina bad:3:1", "`%%kina NAME`":
        assert words in shown
    assert "Traceback" not in shown and ".py" not in shown
