"""Loading a built library."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from kina.errors import ArgumentError, LoadError
from kina.runtime.bound import Bindable, signature_of
from kina.runtime.cuda.function import DeviceFunction
from kina.runtime.function import Function, LoadedCode
from kina.runtime.native import NativeLibrary
from kina.signature import preparer_of

Callee = TypeVar("Callee")


class Exports(LoadedCode, ABC, Generic[Callee]):
    """Functions as attributes and as items. Iterating gives their names."""

    # No export starts with an underscore, so none can be hidden by the attributes here.
    def __init__(self, name: str, signatures: dict[str, str]) -> None:
        self._name, self._signatures = name, signatures
        self.__doc__ = "\n".join([f"The Kina library {name}.\n", *signatures.values()])

    @abstractmethod
    def _function(self, name: str) -> Callee: ...

    @abstractmethod
    def _profile(self) -> str | None: ...

    def __getitem__(self, name: str) -> Callee:
        if name not in self._signatures:
            raise KeyError(self._no_export(name))
        # Made on first use, so that only a function that has BF16 needs ml_dtypes.
        if name not in vars(self):
            vars(self)[name] = self._function(name)
        return vars(self)[name]

    def __getattr__(self, name: str) -> Callee:
        if name.startswith("_"):
            raise AttributeError(f"no export starts with an underscore, as `{name}` does")
        if name not in self._signatures:
            raise AttributeError(self._no_export(name))
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._signatures)

    def __dir__(self) -> list[str]:
        return list(self._signatures)

    def __repr__(self) -> str:
        lines = "".join(f"\n  {signature}" for signature in self._signatures.values())
        return f"<kina library {self._name}{lines}>"

    def _no_export(self, name: str) -> str:
        return (
            f"{self._name} does not export `{name}`; it has: {', '.join(self) or 'nothing'}. "
            f"If `{name}` is defined, `kinac --check --export {name}` on its source says why"
        )


class Library(Exports[Function]):
    """The exports of a program, as attributes and as items. Iterating gives their names."""

    def __init__(self, native: NativeLibrary, name: str) -> None:
        exports = {export.name: export for export in native.exports}
        self._native, self._numbers = native, {name: n for n, name in enumerate(exports)}
        signatures = {name: str(export) for name, export in exports.items()}
        for each, export in exports.items():
            if preparer := exports.get(preparer_of(each)):
                del signatures[preparer.name]
                signatures[each] = signature_of(preparer, export)
        super().__init__(name, signatures)

    def _function(self, name: str) -> Function:
        if preparer_of(name) not in self._numbers:
            return self._export(name)
        return Bindable(self._export(preparer_of(name)), self._export(name), self._native.release)

    def _export(self, name: str) -> Function:
        index, native = self._numbers[name], self._native
        if native.uses_device and not native.exports[index].sizes.sources:
            return DeviceFunction(native, index)
        return Function(native.exports[index], native.bind(index), native.explain)

    def _profile(self) -> str | None:
        return self._native.profile()


def profile(library: Exports[Any]) -> str:
    """The time, GFLOP/s and GB/s of each kernel, over the calls since the last report."""
    if not isinstance(library, Exports):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"`profile` takes a library, not {type(library).__name__}")
    report = library._profile()  # pyright: ignore[reportPrivateUsage]
    if report is None:
        raise ArgumentError(
            "this library keeps no profile: build it with profile=True or --profile"
        )
    return report


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a shared library that `kinac` built. It needs neither xDSL nor LLVM."""
    file = Path(path)
    try:
        binary = file.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None
    return Library(NativeLibrary(binary, str(file), file.parent), str(file))
