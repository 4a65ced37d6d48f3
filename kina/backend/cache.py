"""A private, bounded store of built things. Whatever is wrong with an entry, it is a miss."""

import hashlib
import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from kina.errors import CompileError
from kina.files import replacing

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FORMAT_FOLDER = "v1"
_DEFAULT_MEGABYTES = 1024
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_DRAFT_NAME = re.compile(r"\.[0-9a-f]{64}\.[0-9a-f]+\.tmp")
_DRAFT_SECONDS = 3600


def key_of(*parts: object) -> str:
    """A key for values whose `repr` says all about them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@cache
def compiler_identity() -> str:
    """What changes with any file of Kina, or with the release of xDSL."""
    xdsl = importlib.util.find_spec("xdsl")
    if xdsl is None or xdsl.origin is None:
        raise CompileError("error: compiling needs the package xdsl, which is not installed")
    releases = sorted(path.name for path in Path(xdsl.origin).parents[1].glob("xdsl-*"))
    digests: dict[str, str] = {}
    for folder, _, names in os.walk(_PACKAGE):
        for name in () if folder.endswith("__pycache__") else names:
            with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                digests[file.name.removeprefix(_PACKAGE)] = hashlib.sha256(file.read()).hexdigest()
    return key_of(sorted(digests.items()), releases, xdsl.origin, os.path.getmtime(xdsl.origin))


def _folders() -> list[Path]:
    """Where entries go, and where they go if that cannot be written."""
    chosen = os.environ.get("KINA_CACHE_DIR")
    base = os.environ.get("XDG_CACHE_HOME", "")
    usual = os.path.join(base if os.path.isabs(base) else "~/.cache", "kina")
    spare = Path(tempfile.gettempdir(), f"kina-cache-{os.geteuid()}-{_FORMAT_FOLDER}")
    first = Path(os.path.expanduser(chosen or usual), _FORMAT_FOLDER)
    has_home = chosen or first.is_absolute()
    return [first, spare] if has_home else [spare]


def read(key: str) -> bytes | None:
    folder = usable_folder()
    if folder is None:
        return None
    try:
        with open(folder / key, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
        os.utime(folder / key)
    except OSError:
        return None
    return payload if digest == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    folder, limit = usable_folder(), _limit()
    if folder is None:
        return
    with suppress(OSError):  # A full disk only costs the next caller a build.
        with replacing(folder / key, durable=False) as draft:
            draft.chmod(0o600)
            draft.write_bytes(_digest(key, payload) + payload)
        _evict(folder, limit)


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    payload = read(key)
    if payload is None:
        payload = make()
        write(key, payload)
    return payload


def usable_folder() -> Path | None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(folder.lstat()) and os.access(folder, os.W_OK):
                return folder
    return None


def _is_private(status: os.stat_result) -> bool:
    """Entries are code that will be run, so nobody else may have written them."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _limit() -> int:
    text = os.environ.get("KINA_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise CompileError(f"error: KINA_CACHE_MB must be a whole number, but is {text!r}")
    return int(text) << 20


def _evict(folder: Path, limit: int) -> None:
    """Removes what a killed build left, and the entries used longest ago."""
    entries: list[tuple[float, int, str]] = []
    for file in os.scandir(folder):
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            status = file.stat()
            if _ENTRY_NAME.fullmatch(file.name):
                entries.append((status.st_mtime, status.st_size, file.path))
            elif (
                _DRAFT_NAME.fullmatch(file.name) and time.time() - status.st_mtime > _DRAFT_SECONDS
            ):
                os.unlink(file.path)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            Path(path).unlink(missing_ok=True)
