"""`kina.save_weights`: a tree under the names of the model that it came from."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from kina.errors import ArgumentError
from kina.names import spellable
from kina.runtime.arrays import Array, describe
from kina.runtime.saving import as_storable, users_metadata, write_tensors
from kina.runtime.trees import Structure, map_leaves
from kina.runtime.weights import Names, group, is_sequence, open_weights

# transformers before version 5 refuses a file without this.
_METADATA = {"format": "pt"}


class _Original(NamedTuple):
    """A tensor of `like`."""

    read: Callable[[], Array]
    dtype: str
    shape: tuple[int, ...]
    memory: Hashable
    """Tied weights have the same."""


def save_weights(
    path: str | os.PathLike[str], tree: Any, like: str | os.PathLike[str] | Mapping[str, Any]
) -> None:
    """The inverse of `load_weights`: a plain safetensors file, with stacked layers taken apart.

    `like` gives the names: the file or folder that the weights came from, or a dict of tensors.
    What it has and `tree` lacks is copied from it. A failure leaves the old file.
    """
    path = Path(path)
    if path.is_dir() or path.suffix == ".json":
        whole = (path if path.is_dir() else path.parent) / "model.safetensors"
        raise ArgumentError(f"`save_weights` writes one file, and not {path}: name {whole}")
    arrays = map_leaves(_storable, tree, "tree")
    with ExitStack() as open_files:
        if isinstance(like, str | os.PathLike):
            originals, metadata = _from_files(Path(like), path, open_files)
        else:
            originals, metadata = _from_memory(like), {}
        tensors = _Splitter(originals).split(arrays, group(originals, "`like`"), "tree")
        tied = {originals[name].memory: tensor for name, tensor in tensors.items()}
        for name, original in originals.items():
            if name not in tensors:
                tensors[name] = tied[key] if (key := original.memory) in tied else original.read()
    write_tensors(path, tensors, _METADATA | metadata)


def _storable(tensor: Any, name: str) -> Array:
    # PyTorch does not lend the memory of a parameter.
    return as_storable(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor, name)


def _from_files(
    like: Path, output: Path, open_files: ExitStack
) -> tuple[dict[str, _Original], dict[str, str]]:
    stored, metadata, files = open_weights(like, open_files)
    if len(files) > 1 and output.exists() and any(map(output.samefile, files)):
        raise ArgumentError(
            f"{output} is one shard of {like}, and the others would keep their old weights: name "
            "a model.safetensors, which is read in place of the shards beside it"
        )
    originals = {name: _Original(x.read, x.dtype.name, x.shape, name) for name, x in stored.items()}
    return originals, users_metadata(metadata)


def _from_memory(like: object) -> dict[str, _Original]:
    usage = "`like` is a path, or a dict of tensors such as `dict(model.named_parameters())`"
    if not isinstance(like, Mapping):
        raise ArgumentError(f"{usage}, but got {describe(like)}")
    originals: dict[str, _Original] = {}
    for name, tensor in cast(Mapping[object, Any], like).items():
        if not (isinstance(name, str) and hasattr(tensor, "dtype") and hasattr(tensor, "shape")):
            raise ArgumentError(f"{usage}, but it has {name!r}: {describe(tensor)}")
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        memory = _place_of(tensor), dtype, shape
        originals[name] = _Original(partial(_storable, tensor, name), dtype, shape, memory)
    return originals


def _place_of(tensor: Any) -> Hashable:
    if hasattr(tensor, "data_ptr") and tensor.data_ptr():
        return tensor.data_ptr(), tensor.stride()
    if hasattr(tensor, "__array_interface__") and not isinstance(tensor, np.generic):
        return tensor.__array_interface__["data"][0], tensor.strides
    return id(cast(object, tensor))


class _Splitter:
    """Gives each part of a tree its name. `path` is how messages call that part."""

    def __init__(self, originals: Mapping[str, _Original]) -> None:
        self._originals = originals

    def split(self, tree: Any, names: Names, path: str) -> dict[str, Array]:
        if isinstance(names, str):
            return {names: self._tensor(tree, names, path)}
        return (self._sequence if is_sequence(names) else self._children)(tree, names, path)

    def _sequence(self, tree: object, names: dict[str, Names], path: str) -> dict[str, Array]:
        """A `convert` may have made siblings equal or unequal, so only the tree tells its form."""
        fits, faults = list[dict[str, Array]](), list[ArgumentError]()
        for reading in self._rows, self._children:
            try:
                fits.append(reading(tree, names, path))
            except ArgumentError as fault:
                faults.append(fault)
        if not fits:
            raise faults[isinstance(tree, tuple)]
        if len(fits) == 1 or not fits[0]:
            return fits[0]
        fits = [tensors for tensors in fits if self._has_original_dtypes(tensors)]
        if len(fits) != 1:
            raise ArgumentError(
                f"`{path}` may be a tuple of stacks or a stack of tuples, and its dtypes do not "
                "tell: make it a tuple of tuples"
            )
        return fits[0]

    def _has_original_dtypes(self, tensors: dict[str, Array]) -> bool:
        return all(x.dtype.name == self._originals[name].dtype for name, x in tensors.items())

    def _tensor(self, tree: object, name: str, path: str) -> Array:
        shape = self._originals[name].shape
        if not isinstance(tree, np.ndarray) or (array := cast(Array, tree)).shape != shape:
            raise ArgumentError(
                f"`{name}` has the shape {list(shape)} in `like`, but `{path}` is "
                f"{describe(cast(object, tree))}"
            )
        return array

    def _children(self, tree: object, names: dict[str, Names], path: str) -> dict[str, Array]:
        keys: dict[Any, str]
        if isinstance(tree, tuple):
            children = dict(enumerate(cast(Sequence[object], tree)))
            keys = {index: str(index) for index in children if str(index) in names}
        elif isinstance(tree, dict):
            children = cast(dict[Any, object], tree)
            keys = {key: key for key in names} | {f: key for key, f in spellable(names).items()}
        else:
            raise ArgumentError(f"`{path}` is one array, but `like` has {_some(names)} there")
        tensors: dict[str, Array] = {}
        for field, child in children.items():
            if field not in keys:
                hint = '; of a converted model, save tree["parameters"]'
                raise ArgumentError(
                    f"`{path}.{field}` has no name in `like`, which has {_some(names)} there"
                    + hint * (path == "tree" and "parameters" in children)
                )
            tensors |= self.split(child, names[keys[field]], f"{path}.{field}")
        return tensors

    def _rows(self, tree: object, names: dict[str, Names], path: str) -> dict[str, Array]:
        stack = Structure(tree, path)
        for leaf, leaf_path in zip(stack.leaves, stack.paths, strict=True):
            if leaf.shape[:1] != (len(names),):
                raise ArgumentError(
                    f"`{leaf_path}` needs a first axis of {len(names)}, for the numbered parts of "
                    f"`like` there, but is {describe(leaf)}"
                )
        tensors: dict[str, Array] = {}
        for index in range(len(names)):
            row = stack.unflatten(leaf[index, ...] for leaf in stack.leaves)
            tensors |= self.split(row, names[str(index)], f"{path}[{index}]")
        return tensors


def _some(names: dict[str, Names]) -> str:
    shown = [f"`{key}`" for key in list(names)[:8]]
    return ", ".join(shown + ["..."] * (len(names) > len(shown))) or "nothing"
