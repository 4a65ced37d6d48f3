"""Finds the build of a function for the arguments of a call, or makes it."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from kina.errors import ArgumentError, DeviceSizesError
from kina.runtime.argument_keys import (
    OMITTED,
    TOO_DEEP,
    Key,
    KeyOf,
    argument_of,
    with_any_size,
)
from kina.runtime.arguments import bind
from kina.runtime.trees import Structure
from kina.signature import TensorType
from kina.specialisation import Call, Parameter

Built = TypeVar("Built")

_MANY_BUILDS = 10
"""The build of one function that brings a warning."""

_DEFAULT = object()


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
        return spell_call(self.name, self.parameters)


def spell_call(name: str, parameters: Sequence[Parameter]) -> str:
    shown = (p.name + ("=..." if p.has_default else "") for p in parameters)
    return f"{name}({', '.join(shown)})"


def has_device_arguments(call: Call) -> bool:
    leaves = Structure(call.arguments).leaves
    return any(isinstance(leaf, TensorType) and leaf.placement == "device" for leaf in leaves)
