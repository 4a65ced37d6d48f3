"""What is kept when the compiler itself fails."""

import shutil
import tempfile
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import kina
from kina.compiler.request import Request
from kina.errors import InternalError


def internal_error(
    error: Exception, request: Request, sources: Sequence[tuple[str, str]], work: Path | None
) -> InternalError:
    """Saves the `sources` (names and texts), the traceback, and the tools' files in `work`."""
    try:
        kept = f"a reproducer is in {_save(error, request, sources, work)}"
    except OSError as failure:
        kept = f"no reproducer could be saved: {failure}"
    summary = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
    return InternalError(
        f"internal error: {summary}\nnote: this is a fault of Kina, not of your program; {kept}"
    )


def _save(
    error: Exception, request: Request, sources: Sequence[tuple[str, str]], work: Path | None
) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="kina-reproducer-"))
    report = [
        f"kina {kina.__version__}, xdsl {version('xdsl')}",
        repr(request._replace(source=sources[0][0]) if sources else request),
    ]
    for index, (name, text) in enumerate(sources):
        copy = f"source{index}{Path(name).suffix or '.kina'}"
        (folder / copy).write_text(text, "utf-8", "backslashreplace")
        report.append(f"{copy} is {name}")
    report += ["", "".join(traceback.format_exception(error))]
    (folder / "report.txt").write_text("\n".join(report), "utf-8", "backslashreplace")
    if work is not None:
        shutil.copytree(work, folder / "build")
    return folder
