"""`kina.jit`: each function of a program, built for the arguments that it is called with."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from kina.compiler.cached import Files, load_outline, load_with_files, new_request, path_of
from kina.compiler.request import Request
from kina.errors import ArgumentError, CompileError, DeviceSizesError
from kina.runtime.argument_keys import (
    OMITTED,
    TOO_DEEP,
    Key,
    KeyOf,
    argument_of,
    key_of,
    with_any_size,
)
from kina.runtime.arguments import bind
from kina.runtime.function import Function, LoadedCode
from kina.runtime.library import Exports, Library, profile
from kina.runtime.trees import Structure
from kina.signature import TensorType
from kina.specialisation import Call, Parameter

Built = TypeVar("Built")

_MANY_BUILDS = 10
"""The build of one function that brings a warning."""

_DEFAULT = object()


def jit(
    path: str | os.PathLike[str],
    *,
    defines: Mapping[str, float] | None = None,
    placement: str = "host",
    profile: bool = False,
    trap_nan: bool = False,
) -> "JitLibrary":
    """Each top-level function of a file, generic or unannotated too.

    A call builds the function for the types of its arguments, once, whatever the sizes that it
    marks with `?`. The options are those of `compile`.
    """
    file = path_of(path, "jit").absolute()
    return JitLibrary(new_request(file, defines, None, placement, profile, trap_nan))


class Specialiser(Generic[Built]):
    """The builds of one function, by the keys of their arguments."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        build: Callable[[Call], Built],
        placement: str = "host",
    ) -> None:
        self.name, self.parameters = name, parameters
        self.builds: dict[tuple[Key, ...], Built] = {}
        self._build = build
        marks = ((n, axes) for n, p in enumerate(parameters) for axes in p.marked)
        self.marks = list(marks) if placement == "host" else []
        self._on_device: set[tuple[Key, ...]] = set()
        """The general keys whose calls have `@device` code, and so need a build for each size."""
        self._lock = threading.Lock()

    def keys_of(
        self,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
        key_of: KeyOf,
        leaves: list[Any],
    ) -> tuple[Key, ...]:
        """A key for each parameter. The run-time leaves are appended to `leaves`."""
        parameters = self.parameters
        if named or len(arguments) != len(parameters):
            omitted = {p.name: _DEFAULT for p in parameters[len(arguments) :] if p.has_default}
            arguments = bind([p.name for p in parameters], arguments, omitted | named)
        try:
            return tuple(
                [
                    OMITTED if value is _DEFAULT else key_of(value, name, has_type, leaves)
                    for value, (name, has_type, _, _) in zip(arguments, parameters, strict=True)
                ]
            )
        except RecursionError:
            raise ArgumentError(TOO_DEEP) from None

    def general(self, keys: tuple[Key, ...]) -> tuple[Key, ...]:
        """Without the sizes that are marked."""
        general = list(keys)
        for n, (path, start, stop) in self.marks:
            general[n] = with_any_size(general[n], path, start, stop)
        return tuple(general)

    def call_of(self, keys: tuple[Key, ...]) -> Call:
        given = [
            (p.name, key) for p, key in zip(self.parameters, keys, strict=True) if key != OMITTED
        ]
        return Call(self.name, {name: argument_of(key, name) for name, key in given})

    def build_general(self, keys: tuple[Key, ...]) -> Built | None:
        """The build for keys that `general` gave, unless each size needs its own."""
        if not self.marks or keys in self._on_device:
            return None
        if not has_device_arguments(self.call_of(keys)):
            with suppress(DeviceSizesError):
                return self.build(keys, stacklevel=4)
        self._on_device.add(keys)
        return None

    def build(self, keys: tuple[Key, ...], stacklevel: int = 3) -> Built:
        with self._lock:
            if keys not in self.builds:
                self.builds[keys] = self._build(self.call_of(keys))
                if len(self.builds) == _MANY_BUILDS:
                    warnings.warn(self._why_so_many(), RuntimeWarning, stacklevel=stacklevel)
            return self.builds[keys]

    def _why_so_many(self) -> str:
        variants = [set(keys) for keys in zip(*self.builds, strict=True)]
        parameter, keys = max(zip(self.parameters, variants, strict=True), key=lambda p: len(p[1]))
        is_number = all(isinstance(key[0], str) and key[0] in ("int", "float") for key in keys)
        advice = (
            "give that parameter a type such as `tensor<F32, []>`, so that it is a run-time value"
            if is_number
            else "mark the sizes that change, as in `fn<?n>(x: tensor<F32, [n]>)`, or pass its "
            "changing numbers as NumPy scalars; on the GPU, pad it to a few fixed sizes"
        )
        return (
            f"`{self.name}` has been built {len(self.builds)} times, because its argument "
            f"`{parameter.name}` keeps changing: {advice}"
        )

    def __str__(self) -> str:
        shown = (p.name + ("=..." if p.has_default else "") for p in self.parameters)
        return f"{self.name}({', '.join(shown)})"


class JitFunction(LoadedCode):
    """Takes an argument for each parameter, by position or name, and optionally `out=`."""

    def __init__(self, specialiser: Specialiser[Function], request: Request) -> None:
        self._specialiser, self._request = specialiser, request
        self.__name__ = specialiser.name
        self.__doc__ = f"{specialiser}\n\nWith `out=`, the results go into the given arrays."

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        specialiser, leaves = self._specialiser, list[Any]()
        try:
            keys = specialiser.keys_of(arguments, named, key_of, leaves)
            general = specialiser.general(keys) if specialiser.marks else keys
            function = (
                specialiser.builds.get(general)
                or specialiser.build_general(general)
                or specialiser.builds.get(keys)
                or specialiser.build(keys)
            )
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        return function(*leaves, out=out)

    def report(self, /, *arguments: Any, **named: Any) -> str:
        """The kernels and the planned memory of this call, as `kinac --report` prints them."""
        from kina.compiler.stages import compiling

        specialiser, leaves = self._specialiser, list[Any]()
        keys = specialiser.keys_of(arguments, named, key_of, leaves)

        def report_for(call: Call) -> str:
            with compiling(self._request._replace(call=call)) as compilation:
                return compilation.report([getattr(leaf, "shape", ()) for leaf in leaves])

        call = specialiser.call_of(keys)
        if not has_device_arguments(call):
            with suppress(DeviceSizesError):
                return report_for(specialiser.call_of(specialiser.general(keys)))
        return report_for(call)

    def __repr__(self) -> str:
        return f"<kina.jit function {self._specialiser}>"


class JitLibrary(Exports[JitFunction]):
    """The functions of a program, as attributes and as items. Iterating gives their names."""

    def __init__(self, request: Request) -> None:
        outline, self._files = load_outline(request)
        self._request = request
        self._built: list[Library] = []
        self._specialisers = {
            name: Specialiser(name, declared.parameters, self._build, request.placement)
            for name, declared in outline.items()
        }
        super().__init__(request.name, {name: str(s) for name, s in self._specialisers.items()})

    def _function(self, name: str) -> JitFunction:
        return JitFunction(self._specialisers[name], self._request)

    def _profile(self) -> str | None:
        if not self._request.profile:
            return None
        return "".join(map(profile, self._built))

    def _build(self, call: Call) -> Function:
        library, files = load_with_files(self._request._replace(call=call))
        require_unchanged(self._request, self._files, files, "kina.jit")
        self._built.append(library)
        return library[call.function]


def has_device_arguments(call: Call) -> bool:
    leaves = Structure(call.arguments).leaves
    return any(isinstance(leaf, TensorType) and leaf.placement == "device" for leaf in leaves)


def require_unchanged(request: Request, before: Files, now: Files, maker: str) -> None:
    """Builds that are used together must come from the same text. Each reads only some files."""
    if before is None or now is None or any(now[f] != before[f] for f in now.keys() & before):
        raise CompileError(
            f"{request.name}: error: it or an import has changed since `{maker}` read it, so this "
            f"build would not agree with the earlier ones; call `{maker}` again"
        )
