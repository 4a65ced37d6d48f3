"""The folder that a training run writes to, which no other run may share."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from common.command import Refusal


@contextmanager
def claimed(out: Path | None) -> Iterator[Path]:
    """Locks `out`, or else a new folder in `runs`. A new folder that stays empty is removed.

    Claim a folder before looking at what it holds, or another run may finish there in between.
    """
    folder, is_new, lock = _claim(out) if out else _claim_unused()
    try:
        yield folder
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        os.close(lock)


def _claim(folder: Path) -> tuple[Path, bool, int]:
    is_new = _create(folder)
    if not os.access(folder, os.W_OK):
        raise Refusal(f"cannot write to {folder}")
    if (lock := _lock(folder)) is None:
        raise Refusal(f"another run is training in {folder}")
    return folder, is_new, lock


def _claim_unused() -> tuple[Path, bool, int]:
    folders = (Path("runs", str(n)) for n in count(1))
    while True:
        folder = next(folders)
        # Only one process can create a folder, even where there are no locks.
        if _create(folder) and (lock := _lock(folder)) is not None:
            return folder, True, lock


def _create(folder: Path) -> bool:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _lock(folder: Path) -> int | None:
    """The descriptor that holds the lock, or None if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor
