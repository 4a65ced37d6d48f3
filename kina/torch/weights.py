"""A model's named tensors as the tree that `kina.load_weights` gives, and the ways into it."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from kina.names import spellable
from kina.runtime.arrays import numpy_dtype
from kina.runtime.tensor_files import StoredTensor
from kina.runtime.weights import is_sequence, nest, type_of
from kina.torch.modules import KINA_DTYPES, as_numpy
from kina.torch.terms import Term

Path: TypeAlias = tuple[str, ...]
"""The parts of a dotted name."""


class Stored(Term):
    """The tensors whose names start with `path`."""

    def __init__(self, tree: "Tree", path: Path) -> None:
        super().__init__("", hint="shared", inline=True)
        self.tree, self.path = tree, path


class Tree:
    def __init__(self, name: str, tensors: Mapping[str, Any]) -> None:
        self.name = name
        self._tensors = {tuple(key.split(".")): tensor for key, tensor in tensors.items()}
        self.children: dict[Path, set[str]] = {}
        """Of each path that is no tensor."""
        for path in self._tensors:
            for depth, key in enumerate(path):
                self.children.setdefault(path[:depth], set()).add(key)
        self.at = functools.cache(functools.partial(Stored, self))
        self.kind = functools.cache(self._kind)

    def __contains__(self, path: Path) -> bool:
        return path in self.children or path in self._tensors

    def field(self, path: Path) -> str:
        return spellable(self.children[path[:-1]])[path[-1]]

    def values(self) -> Any:
        return nest({".".join(path): _stored(x) for path, x in self._tensors.items()}, "the model")

    def _kind(self, path: Path) -> Literal["record", "tuple", "stack"]:
        if not is_sequence(self.children[path]):
            return "record"
        first, *rest = (self._type((*path, key)) for key in self.children[path])
        return "stack" if all(each == first for each in rest) else "tuple"

    def _type(self, start: Path) -> object:
        """Tensors with a last axis of size 0 nest as the real ones do, and take no memory."""
        empty = {
            ".".join(("_", *path[len(start) :])): _stored(x.new_empty([*x.shape, 0]))
            for path, x in self._tensors.items()
            if path[: len(start)] == start
        }
        return type_of(nest(empty, "the model"))


def _stored(tensor: Any) -> StoredTensor:
    dtype = np.dtype(numpy_dtype(KINA_DTYPES[tensor.dtype]))
    return StoredTensor(functools.partial(as_numpy, tensor), dtype, tuple(tensor.shape))
