"""The folder that a training run writes to, which no other run may share."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from common.command import Refusal, optional


@contextmanager
def claimed(out: Path | None) -> Generator[Path]:
    """Locks `out`, or else a new folder in `runs`. A new folder that stays empty is removed.

    Claim a folder before looking at what it holds, or another run may finish there in between.
    """
    filelock, is_new = optional("filelock", "examples"), out is None or _create(out)
    folder = out or next(filter(_create, (Path("runs", str(n)) for n in count(1))))
    lock = filelock.FileLock(path := folder / ".kina-run.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise Refusal(f"another run is training in {folder}") from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            path.unlink()
            if is_new:
                folder.rmdir()
        lock.release()


def _create(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
