"""`kina.jit`: each function of a program, built for the arguments that it is called with."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kina.compiler.cached import Files, load_outline, load_with_files, new_request, path_of
from kina.compiler.request import Request
from kina.compiler.specialiser import Specialiser, has_device_arguments, spell_call
from kina.errors import ArgumentError, CompileError, DeviceSizesError
from kina.runtime.argument_keys import (
    key_of,
)
from kina.runtime.arguments import bind
from kina.runtime.bound import Bindable, own_copy, shared_with
from kina.runtime.function import Function, LoadedCode
from kina.runtime.library import Exports, Library, profile
from kina.runtime.trees import Structure
from kina.signature import TensorType
from kina.specialisation import ANY_SIZE, Call, Declaration, Scalar, owner_of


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


class _Specialising(LoadedCode):
    """Takes an argument for each parameter, by position or name, and optionally `out=`."""

    def __init__(self, specialiser: Specialiser[Callable[..., Any]]) -> None:
        self._specialiser = specialiser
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
        call = specialiser.call_of(keys)
        tensors = (x for x in Structure(self._request_for(call).call).leaves if _is_tensor(x))
        shapes = [getattr(tensor, "shape", ()) for tensor in tensors]

        def report_for(call: Call) -> str:
            with compiling(self._request_for(call)) as compilation:
                return compilation.report(shapes)

        if not has_device_arguments(call):
            with suppress(DeviceSizesError):
                return report_for(specialiser.call_of(specialiser.general(keys)))
        return report_for(call)

    @abstractmethod
    def _request_for(self, call: Call) -> Request: ...

    def __repr__(self) -> str:
        return f"<kina.jit function {self._specialiser}>"


class JitFunction(_Specialising):
    def __init__(self, name: str, declared: Declaration, builds: "_Builds") -> None:
        self._declared, self._builds = declared, builds
        placement = builds.request.placement
        super().__init__(Specialiser(name, declared.parameters, self._build, placement))

    def bind(self, /, *arguments: Any, **named: Any) -> "BoundJitFunction":
        """A function of the remaining parameters. It keeps a copy of what it needs of these.

        Work that depends only on them is done once, on the first call of each build.
        """
        parameters, leaves = self._declared.parameters, list[Any]()
        given = [p for n, p in enumerate(parameters) if n < len(arguments) or p.name in named]
        try:
            if len(given) < len(arguments) + len(named):  # this says which is too many
                bind([p.name for p in parameters], arguments, named)
            bound = Specialiser(self.__name__, given, self._build)
            keys = bound.keys_of(arguments, named, key_of, leaves)
            calls = bound.call_of(keys), bound.call_of(bound.general(keys))
            copies = [own_copy(leaf, "an argument") for leaf in leaves]
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        binding = _Binding(self._declared, self._builds, calls, copies)
        return BoundJitFunction(binding, self._builds.request.placement)

    def _request_for(self, call: Call) -> Request:
        return self._builds.request._replace(call=call)

    def _build(self, call: Call) -> Function:
        return self._builds.function(self._request_for(call))


class _Binding:
    """The bound arguments of a function, and the handle that each build has made of them."""

    def __init__(
        self, declared: Declaration, builds: "_Builds", calls: Sequence[Call], copies: list[Any]
    ) -> None:
        self._declared, self._builds = declared, builds
        self.exact, self._general = calls
        """The bound arguments, with and without their marked sizes."""
        self.rest = [p for p in declared.parameters if p.name not in self.exact.arguments]
        self._copies, self._held = copies, list(copies)
        self._only_build: Callable[..., Any] | None = None

    def request_for(self, call: Call) -> Request:
        bound = (self._general if _has_any_size(call) else self.exact).arguments
        given, names = bound | call.arguments, (p.name for p in self._declared.parameters)
        whole = Call(call.function, {name: given[name] for name in names if name in given})
        return self._builds.request._replace(call=whole, bound=((call.function, tuple(bound)),))

    def build(self, call: Call) -> Callable[..., Any]:
        function = self._builds.function(self.request_for(call))
        if self._only_build:  # the same types, given in another way
            return self._only_build
        if not isinstance(function, Bindable):
            return _with_copies(function, self.exact, self._copies)
        handle = shared_with(function.new_handle(self._copies), self._held)
        self._held += handle
        bound = partial(function.run, handle)
        if self._serves_every_call(call):
            self._only_build, self._copies, self._held = bound, [], []
        return bound

    def _serves_every_call(self, call: Call) -> bool:
        is_typed = all(p.has_type and not p.has_default for p in self.rest)
        takes_any_size = _has_any_size(call) or not any(p.marked for p in self.rest)
        return is_typed and takes_any_size and not self._declared.is_generic


class BoundJitFunction(_Specialising):
    def __init__(self, binding: _Binding, placement: str) -> None:
        self._binding, name = binding, binding.exact.function
        placement = "device" if has_device_arguments(binding.exact) else placement
        super().__init__(Specialiser(name, binding.rest, binding.build, placement))

    def _request_for(self, call: Call) -> Request:
        return self._binding.request_for(call)


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, TensorType | Scalar)


def _has_any_size(call: Call) -> bool:
    leaves = Structure(call.arguments).leaves
    return any(isinstance(leaf, TensorType) and ANY_SIZE in leaf.shape for leaf in leaves)


def _with_copies(function: Function, bound: Call, copies: list[Any]) -> Callable[..., Any]:
    """For the reference evaluator, which makes no handle."""
    is_bound = [owner_of(leaf) in bound.arguments for leaf in function.parameters]

    def call(*leaves: Any, out: Any) -> Any:
        own, given = iter(copies), iter(leaves)
        return function(*[next(own if each else given) for each in is_bound], out=out)

    return call


class _Builds:
    """The libraries that have been built from one program."""

    def __init__(self, request: Request, files: Files) -> None:
        self.request, self._files = request, files
        self.libraries: dict[str, Library] = {}

    def function(self, request: Request) -> Function:
        assert request.call is not None
        if (key := repr(request)) not in self.libraries:
            library, files = load_with_files(request)
            require_unchanged(request, self._files, files, "kina.jit")
            self.libraries[key] = library
        return self.libraries[key][request.call.function]


class JitLibrary(Exports[JitFunction]):
    """The functions of a program, as attributes and as items. Iterating gives their names."""

    def __init__(self, request: Request) -> None:
        outline, files = load_outline(request)
        self._builds = builds = _Builds(request, files)
        self._functions = {name: JitFunction(name, each, builds) for name, each in outline.items()}
        signatures = {name: spell_call(name, each.parameters) for name, each in outline.items()}
        super().__init__(request.name, signatures)

    def _function(self, name: str) -> JitFunction:
        return self._functions[name]

    def _profile(self) -> str | None:
        if not self._builds.request.profile:
            return None
        return "".join(map(profile, self._builds.libraries.values()))


def require_unchanged(request: Request, before: Files, now: Files, maker: str) -> None:
    """Builds that are used together must come from the same text. Each reads only some files."""
    if before is None or now is None or any(now[f] != before[f] for f in now.keys() & before):
        raise CompileError(
            f"{request.name}: error: it or an import has changed since `{maker}` read it, so this "
            f"build would not agree with the earlier ones; call `{maker}` again"
        )
