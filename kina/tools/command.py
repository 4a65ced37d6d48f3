"""What the commands share."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kina.errors import CompileError, KinaError

if TYPE_CHECKING:
    from kina.frontend import Source

STANDARD_INPUT = Path("-")


def run_command(name: str, action: Callable[[], None]) -> int:
    """Runs `action`, and gives the exit status."""
    try:
        action()
        sys.stdout.flush()
    except CompileError as error:
        print(error, file=sys.stderr)
    except KinaError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        print(f"{name}: error: {subject}{error.strerror or error}", file=sys.stderr)
    except MemoryError as error:  # NumPy's says how much it asked for.
        print(f"{name}: error: out of memory: {error}".removesuffix(": "), file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1


def read_source(path: Path) -> "Source":
    from kina.frontend import Source

    if path == STANDARD_INPUT:
        if not sys.stdin:
            raise KinaError("standard input is closed")
        return Source.read_stream(sys.stdin.buffer, "<stdin>")
    return Source.read(path)


def parse_number(text: str) -> int | float | None:
    """An exact integer or a double, spelled as in Kina source, or None."""
    for parse in int, partial(int, base=0), float:
        with suppress(ValueError):
            return parse(text)
    return None
