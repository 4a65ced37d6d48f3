"""`kina.compile`. A build that is found in the cache never imports the compiler proper."""

import hashlib
import importlib.util
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from functools import cache as once
from pathlib import Path
from typing import cast

from kina.backend import cache
from kina.backend.toolchain import find_c_compiler, find_toolchain, identity_of
from kina.compiler.request import Request
from kina.errors import ArgumentError, CompileError
from kina.runtime.library import Library
from kina.runtime.native import NativeLibrary
from kina.targets.cpu.processors import host_identity
from kina.targets.cuda.libdevice import find_libdevice

_PACKAGE = Path(__file__).parents[1]


def compile(
    path: str | os.PathLike[str],
    *,
    defines: Mapping[str, float] | None = None,
    exports: Iterable[str] | None = None,
    profile: bool = False,
    placement: str = "host",
) -> Library:
    """Builds a `.kina` or `.sexp` file for this machine, or finds it in the cache, and loads it.

    `defines` replace top-level numbers, as `kinac -D` does. `exports` limits what is built.
    With `profile`, the library times each of its steps: see `kina.profile`.
    `placement`, `host` or `device`, is that of a tensor whose type names none.
    """
    if isinstance(path, str) and "\n" in path and not os.path.exists(path):
        raise ArgumentError("`compile` takes a path: for a program's text, call `compile_source`")
    return load_cached(_with_options(new_request(Path(path), defines, exports), profile, placement))


def compile_source(
    text: str,
    *,
    defines: Mapping[str, float] | None = None,
    exports: Iterable[str] | None = None,
    profile: bool = False,
    placement: str = "host",
) -> Library:
    """As `compile`, for the text of a program. It imports files from the working folder."""
    if not isinstance(text, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"the source must be a str, not {type(text).__name__}")
    return load_cached(_with_options(new_request(text, defines, exports), profile, placement))


def _with_options(request: Request, profile: bool, placement: str) -> Request:
    if placement not in ("host", "device"):
        raise ArgumentError(f'`placement` is "host" or "device", but got {placement!r}')
    return request._replace(profile=bool(profile), placement=placement)


def new_request(
    source: Path | str, defines: Mapping[str, float] | None, exports: Iterable[str] | None
) -> Request:
    if isinstance(exports, str):
        raise ArgumentError(f"`exports` is a list of names: write exports=[{exports!r}]")
    if not isinstance(defines, Mapping | None):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"`defines` is a dict of names and numbers, but got {defines!r}")
    given = {name: _number(name, value) for name, value in (defines or {}).items()}
    values = {name: given[name] for name in sorted(_names("defines", given))}
    return Request(source, values, None if exports is None else _names("exports", exports))


def _names(parameter: str, names: object) -> tuple[str, ...]:
    found = tuple(cast(Iterable[object], names)) if isinstance(names, Iterable) else (names,)
    for name in found:
        if not isinstance(name, str):
            raise ArgumentError(f"`{parameter}` needs names as strings, but got {name!r}")
    return cast(tuple[str, ...], found)


def _number(name: str, value: object) -> int | float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise CompileError(f"error: the define `{name}` must be a number, but is {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def load_cached(request: Request) -> Library:
    return load_with_files(request)[0]


def load_with_files(request: Request) -> tuple[Library, dict[str, str] | None]:
    """The library, and the state of its files as `_build` gives it."""
    key = _key(request)
    if found := key and _still_valid(cache.read(key)):
        binary, files = found
    else:
        binary, files = _build(request)
        if key and files is not None:
            cache.write(key, json.dumps(files).encode() + b"\n" + binary)
    name = "<source>" if isinstance(request.source, str) else str(request.source)
    return Library(NativeLibrary(binary, name, cache.usable_folder()), name), files


def _key(request: Request) -> str | None:
    """All that a build depends on, but for its imports, which its entry lists."""
    try:
        compiler = find_c_compiler(os.uname().machine)
        tools = (find_toolchain().identity(), compiler, identity_of(compiler[0]))
    except CompileError:
        return None  # The build will say so, after any error in the program.
    if libdevice := find_libdevice():
        tools = (*tools, identity_of(str(libdevice)))
    source = request.source
    entry = None if isinstance(source, str) else (source.absolute(), _state(source))
    return cache.key_of(request, entry, _compiler_identity(), tools, host_identity())


def _still_valid(entry: bytes | None) -> tuple[bytes, dict[str, str]] | None:
    if entry is None:
        return None
    listing, _, binary = entry.partition(b"\n")
    files: dict[str, str] = json.loads(listing)
    is_valid = all(_state(Path(path)) == was for path, was in files.items())
    return (binary, files) if is_valid else None


def _build(request: Request) -> tuple[bytes, dict[str, str] | None]:
    """The library, and the state of each file that it came from, unless one changed meanwhile."""
    from kina.compiler.stages import compiling

    with compiling(request) as compilation:
        binary = compilation.build("shared", "export").binary
        entry = [] if isinstance(request.source, str) else [request.source]
        files = {str(path): _state(path) for path in [*entry, *compilation.routes]}
        return binary, files if compilation.files_are_unchanged() else None


def _state(path: Path) -> str:
    """Where a path leads matters too, since a file's imports are found beside it."""
    return f"{_digest(path)} {os.path.realpath(path)}"


def _digest(path: Path) -> str | None:
    try:
        # A pipe can be read only once, and that is for the compiler to do.
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None


@once
def _compiler_identity() -> str:
    files = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(_PACKAGE)
        for name in names
        if os.path.basename(folder) != "__pycache__"
    )
    xdsl = importlib.util.find_spec("xdsl")
    if xdsl is None or xdsl.origin is None:
        raise CompileError("error: compiling needs the package xdsl, which is not installed")
    releases = sorted(path.name for path in Path(xdsl.origin).parents[1].glob("xdsl-*"))
    ours = [(str(path.relative_to(_PACKAGE)), _digest(path)) for path in files]
    return cache.key_of(ours, releases, identity_of(xdsl.origin))
