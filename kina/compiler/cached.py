"""`kina.compile`. A build that is found in the cache never imports the compiler proper."""

import hashlib
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from kina.backend import cache
from kina.backend.toolchain import find_c_compiler, find_toolchain, identity_of
from kina.compiler.request import Request
from kina.errors import ArgumentError, CompileError
from kina.model_files import CONVERT_A_MODULE
from kina.runtime.library import Library
from kina.runtime.native import NativeLibrary
from kina.settings import is_checked_build
from kina.signature import DEVICE_SYMBOLS
from kina.specialisation import Declaration, MarkedAxes, Outline, Parameter
from kina.targets.cpu.processors import host_identity
from kina.targets.cuda.description import find_gpu, triton_release

if TYPE_CHECKING:
    from kina.compiler.stages import Compilation

T = TypeVar("T")

Files: TypeAlias = dict[str, str] | None
"""The state of each file that a build read, or None if one changed meanwhile."""

_DEPENDS_ON_THE_GPU = b"see the entry for the GPU"


def compile(
    path: str | os.PathLike[str],
    *,
    defines: Mapping[str, float] | None = None,
    exports: Iterable[str] | None = None,
    profile: bool = False,
    placement: str = "host",
    trap_nan: bool = False,
) -> Library:
    """Builds a `.kina` or `.sexp` file for this machine, or finds it in the cache, and loads it.

    `defines` replace top-level numbers, as `kinac -D` does. `exports` limits what is built, and
    may name instances of generic functions, as `kinac --export` does.
    With `profile`, the library times each of its steps: see `kina.profile`.
    `placement`, `host` or `device`, is that of a tensor whose type names none.
    With `trap_nan`, it runs on the slow reference evaluator, and raises at the first NaN.
    """
    return load_cached(
        new_request(path_of(path, "compile"), defines, exports, placement, profile, trap_nan)
    )


def compile_source(
    text: str,
    *,
    defines: Mapping[str, float] | None = None,
    exports: Iterable[str] | None = None,
    profile: bool = False,
    placement: str = "host",
    trap_nan: bool = False,
) -> Library:
    """As `compile`, for the text of a program. It imports files from the working folder."""
    if not isinstance(text, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"the source must be a str, not {type(text).__name__}")
    return load_cached(new_request(text, defines, exports, placement, profile, trap_nan))


def path_of(path: str | os.PathLike[str], caller: str) -> Path:
    _require_path(path, caller)
    if isinstance(path, str) and "\n" in path and not os.path.exists(path):
        raise ArgumentError(f"`{caller}` takes a path: for a program's text, call `compile_source`")
    return Path(path)


def _require_path(given: object, caller: str) -> None:
    if isinstance(given, str | os.PathLike):
        return
    fault = f"`{caller}` takes the path of a Kina program, but got a {type(given).__name__}"
    if hasattr(given, "graph_signature"):
        fault += ": `kina.torch.convert(exported, folder)` writes it as one"
    elif callable(given):
        fault += (
            f': to run PyTorch code, call `torch.compile(model, backend="kina")`; for Kina source '
            f"and weights, `{CONVERT_A_MODULE}`"
        )
    raise ArgumentError(fault)


def new_request(
    source: Path | str,
    defines: Mapping[str, float] | None,
    exports: Iterable[str] | None,
    placement: str = "host",
    profile: bool = False,
    trap_nan: bool = False,
) -> Request:
    if profile and trap_nan:
        raise ArgumentError("with `trap_nan` nothing is built, so there is nothing to `profile`")
    if placement not in ("host", "device"):
        raise ArgumentError(f'`placement` is "host" or "device", but got {placement!r}')
    if isinstance(exports, str):
        raise ArgumentError(f"`exports` is a list of names: write exports=[{exports!r}]")
    if not isinstance(defines, Mapping | None):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"`defines` is a dict of names and numbers, but got {defines!r}")
    given = {name: _number(name, value) for name, value in (defines or {}).items()}
    values = {name: given[name] for name in sorted(_names("defines", given))}
    wanted = None if exports is None else _names("exports", exports)
    return Request(
        source,
        values,
        wanted,
        placement,
        profile=bool(profile),
        gpu_arch=None,
        trap_nan=bool(trap_nan),
    )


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


def load_with_files(request: Request) -> tuple[Library, Files]:
    if request.trap_nan:
        return _compiled(request, lambda compilation: compilation.evaluated())
    binary, files = _remembered(request, "library", lambda c: c.build("shared", "export").binary)
    return Library(NativeLibrary(binary, request.name, cache.usable_folder()), request.name), files


def load_outline(request: Request) -> tuple[Outline, Files]:
    """Checks a program, and builds nothing."""
    text, files = _remembered(
        request._replace(exports=()), "outline", lambda c: json.dumps(c.outline()).encode()
    )
    outline = {
        name: Declaration([_parameter(*each) for each in parameters], *flags)
        for name, (parameters, *flags) in json.loads(text).items()
    }
    return outline, files


def _parameter(name: str, has_type: bool, has_default: bool, marked: list[Any]) -> Parameter:
    axes = tuple(MarkedAxes(tuple(path), start, stop) for path, start, stop in marked)
    return Parameter(name, has_type, has_default, axes)


def _remembered(
    request: Request, kind: str, make: Callable[["Compilation"], bytes]
) -> tuple[bytes, Files]:
    key = _key(request, kind)
    stored = cache.read(key) if key else None
    if key and stored == _DEPENDS_ON_THE_GPU:
        stored = cache.read(_key_for_this_gpu(key, request))
    if found := _still_valid(stored):
        return found
    product, files = _compiled(request, make)
    if files is None:
        return product, None
    if key and DEVICE_SYMBOLS[0].encode() in product:
        cache.write(key, _DEPENDS_ON_THE_GPU)
        key = _key_for_this_gpu(key, request)
    if key:
        cache.write(key, json.dumps(files).encode() + b"\n" + product)
    return product, files


def _compiled(request: Request, make: Callable[["Compilation"], T]) -> tuple[T, Files]:
    from kina.compiler.stages import compiling

    with compiling(request) as compilation:
        product = make(compilation)
        entry = [] if isinstance(request.source, str) else [request.source]
        files = {str(path): _state(path) for path in [*entry, *compilation.routes]}
        return product, files if compilation.files_are_unchanged() else None


def _key(request: Request, kind: str) -> str | None:
    """All that a build depends on, but for its imports, which its entry lists."""
    try:
        compiler = find_c_compiler(os.uname().machine)
        tools = (find_toolchain().identity(), compiler, identity_of(compiler[0]))
    except CompileError:
        return None  # The build will say so, after any error in the program.
    source = request.source
    entry = None if isinstance(source, str) else (source.absolute(), _state(source))
    compiler = cache.compiler_identity(), is_checked_build()
    with suppress(ValueError):  # an integer too long to print, which the frontend will refuse
        return cache.key_of(kind, request, entry, compiler, tools, host_identity())


def _key_for_this_gpu(key: str, request: Request) -> str:
    """Finding the GPU takes a process, which a program for the host should not wait for."""
    return cache.key_of(key, find_gpu(request.gpu_arch), triton_release())


def _still_valid(entry: bytes | None) -> tuple[bytes, dict[str, str]] | None:
    if entry is None:
        return None
    listing, _, binary = entry.partition(b"\n")
    files: dict[str, str] = json.loads(listing)
    is_valid = all(_state(Path(path)) == was for path, was in files.items())
    return (binary, files) if is_valid else None


def _state(path: Path) -> str:
    """Where a path leads matters too, since a file's imports are found beside it."""
    return f"{_digest(path)} {os.path.realpath(path)}"


def _digest(path: Path) -> str | None:
    try:
        # A pipe can be read only once, and that is for the compiler to do.
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None
