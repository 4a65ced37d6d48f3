"""`%load_ext kina`, for IPython: a `%%kina name` cell becomes `kina.jit` of its text."""

import keyword
from typing import Any

from kina.compiler.cached import new_request
from kina.compiler.jit import JitLibrary
from kina.errors import ArgumentError, CompileError, KinaError

_PLACEMENTS = {"": "host", "@host": "host", "@device": "device"}


def load_ipython_extension(shell: Any) -> None:
    def kina(line: str, cell: str) -> None:
        """`%%kina NAME [@device]`: gives NAME the cell's functions, as `kina.jit` would."""
        name, *rest = line.split() or [""]
        placement = _PLACEMENTS.get(" ".join(rest))
        if not name.isidentifier() or keyword.iskeyword(name) or placement is None:
            raise ArgumentError("start the cell with `%%kina NAME`, or `%%kina NAME @device`")
        # The empty line stands for that of the magic, so that errors number lines as the cell does.
        request = new_request(f"\n{cell}", None, None, placement)
        shell.user_ns[name] = JitLibrary(request._replace(text_name=f"%%kina {name}"))

    shell.register_magic_function(kina, "cell")
    # IPython shows what this method gives in place of a traceback.
    setattr(KinaError, "_render_traceback_", _render)  # noqa: B010


def _render(error: KinaError) -> list[str]:
    """A compile error says what it is itself."""
    if isinstance(error, CompileError):
        return str(error).splitlines()
    return [f"{type(error).__name__}: {error}"]
