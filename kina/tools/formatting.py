"""`kinac --format`."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from kina.errors import KinaError
from kina.files import replacing
from kina.frontend.format import format_source
from kina.tools.command import STANDARD_INPUT, read_source, run_command


def format_files(paths: Sequence[Path], *, check: bool) -> int:
    """Gives the exit status. A fault in one file does not stop the others."""
    status = 0
    for path in paths:
        status = max(status, run_command("kinac", partial(_format_file, path, check)))
        if status > 1:  # interrupted
            break
    return status


def _format_file(path: Path, check: bool) -> None:
    source = read_source(path)
    text = format_source(source)
    if path == STANDARD_INPUT and not check:
        sys.stdout.buffer.write(text.encode())
        return
    if text == source.text:
        return
    if check:
        pairs = enumerate(zip_longest(text, source.text))
        line, _ = source.position(next(offset for offset, (a, b) in pairs if a != b))
        raise KinaError(f"{source.name}:{line}: not formatted; run `kinac --format` on it")
    if not path.is_file() or not os.access(path, os.W_OK):
        raise KinaError(f"{path} is not a file that can be written to")
    with replacing(path) as temporary:
        shutil.copymode(path, temporary)
        temporary.write_bytes(text.encode())
