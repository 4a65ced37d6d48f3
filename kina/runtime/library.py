"""Loading a built library."""

import os
from collections.abc import Iterator
from pathlib import Path

from kina.errors import ArgumentError, LoadError
from kina.runtime.cuda.function import DeviceFunction
from kina.runtime.function import Function, LoadedCode
from kina.runtime.native import NativeLibrary


class Library(LoadedCode):
    """The exports of a program, as attributes and as items. Iterating gives their names."""

    # No export starts with an underscore, so none can be hidden by the attributes here.
    def __init__(self, native: NativeLibrary, name: str) -> None:
        self._name = name
        self._native = native
        self._indices = {export.name: index for index, export in enumerate(native.exports)}
        self.__doc__ = "\n".join([f"The Kina library {name}.\n", *map(str, native.exports)])

    def __getitem__(self, name: str) -> Function:
        if name not in self._indices:
            raise KeyError(self._no_export(name))
        # Made on first use, so that only a function that has BF16 needs ml_dtypes.
        if name not in vars(self):
            index, native = self._indices[name], self._native
            vars(self)[name] = (
                DeviceFunction(native, index)
                if native.uses_device
                else Function(native.exports[index], native.bind(index))
            )
        return vars(self)[name]

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(f"no export starts with an underscore, as `{name}` does")
        if name not in self._indices:
            raise AttributeError(self._no_export(name))
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __dir__(self) -> list[str]:
        return list(self._indices)

    def __repr__(self) -> str:
        lines = "".join(f"\n  {export}" for export in self._native.exports)
        return f"<kina library {self._name}{lines}>"

    def _no_export(self, name: str) -> str:
        return (
            f"{self._name} does not export `{name}`; it has: {', '.join(self) or 'nothing'}. "
            f"If `{name}` is defined, `kinac --check --export {name}` on its source says why"
        )


def profile(library: Library) -> str:
    """The time, GFLOP/s and GB/s of each kernel, over the calls since the last report."""
    if not isinstance(library, Library):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ArgumentError(f"`profile` takes a library, not {type(library).__name__}")
    report = library._native.profile()  # pyright: ignore[reportPrivateUsage]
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
