"""`kina.load_weights`: a published model's tensors, as the tree that a Kina program wants."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kina.errors import ArgumentError, LoadError
from kina.names import spellable
from kina.runtime.arrays import KINA_NAMES, Array, as_array, describe
from kina.runtime.saving import saved_tree, verify
from kina.runtime.tensor_files import StoredTensor, open_tensors, refuse_other_format
from kina.runtime.trees import Structure, map_leaves
from kina.signature import TensorType

Convert: TypeAlias = Callable[[str, Array], Any]

Names: TypeAlias = "str | dict[str, Names]"
"""The tensors' full names, grouped by the parts between their dots."""

_USUAL_FILE = "model.safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"


class WeightFiles(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    files: list[Path]


def load_weights(path: str | os.PathLike[str], *, convert: Convert | None = None) -> Any:
    """A safetensors file, or a folder with one or with an index of shards, as nested dicts.

    Siblings numbered from 0 are stacked if their types are equal, and are otherwise a tuple.
    Each tensor is replaced by the tree `convert(name, tensor)`, or left out if that is None.
    """
    with ExitStack() as open_files:
        return nest(open_weights(Path(path), open_files).tensors, path, convert)


def open_weights(path: Path, open_files: ExitStack) -> WeightFiles:
    file = _choose_file(path)
    return (_read_index if file.suffix == ".json" else _read_file)(file, open_files)


def stored_types(path: Path) -> Any:
    """The `TensorType`s of a saved tree, or else of what `load_weights` gives."""
    with ExitStack() as open_files:
        tensors, metadata, files = open_weights(path, open_files)
    # With a last axis of size 0, tensors nest as the real ones do and take no memory.
    empty = {name: _without_elements(tensor) for name, tensor in tensors.items()}
    tree = saved_tree(metadata, lambda name: empty[name].read()) if len(files) == 1 else None

    def tensor_type(leaf: Array, name: str) -> TensorType:
        if leaf.dtype.name not in KINA_NAMES:
            raise LoadError(f"`{name}` in {path} has the dtype {leaf.dtype.name}, which Kina lacks")
        return TensorType(KINA_NAMES[leaf.dtype.name], leaf.shape[:-1])

    return map_leaves(tensor_type, nest(empty, path) if tree is None else tree)


def _without_elements(tensor: StoredTensor) -> StoredTensor:
    shape = (*tensor.shape, 0)
    return StoredTensor(lambda: np.empty(shape, tensor.dtype), tensor.dtype, shape)


def nest(stored: Mapping[str, StoredTensor], file: object, convert: Convert | None = None) -> Any:
    tree = _Reader(stored, convert).tree(group(stored, file))
    return {} if tree is None else tree


def is_sequence(keys: Collection[str]) -> bool:
    return bool(keys) and set(keys) == set(map(str, range(len(keys))))


def _choose_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / _USUAL_FILE).exists():
        return path / _USUAL_FILE
    # macOS puts a `._NAME` beside each file that it copies to another kind of disk.
    names = sorted(file.name for file in path.iterdir() if not file.name.startswith("."))
    for suffix in _INDEX_SUFFIX, ".safetensors":
        if found := [name for name in names if name.endswith(suffix)]:
            if len(found) > 1 or "-of-" in found[0]:
                raise LoadError(
                    f"{path} has {', '.join(found)}: name the one file to load, or add the "
                    f"model{_INDEX_SUFFIX} that lists the shards"
                )
            return path / found[0]
    for name in names:
        if not name.endswith(".py"):
            refuse_other_format(path / name)
    raise LoadError(f"{path} has no .safetensors file, and no {_INDEX_SUFFIX} file")


def _read_file(path: Path, open_files: ExitStack) -> WeightFiles:
    tensors, metadata = open_files.enter_context(open_tensors(path))
    verify(path, metadata, tensors, lambda tensor: tensor.read())
    return WeightFiles(tensors, metadata, [path])


def _read_index(index: Path, open_files: ExitStack) -> WeightFiles:
    try:
        shard_of: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        paths = {shard: index.parent / shard for shard in shard_of.values()}
    except OSError as error:
        raise LoadError(f"cannot read {index}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{index} is not valid JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise LoadError(f"{index} needs a `weight_map` from tensors to file names") from None
    files = {shard: _read_file(path, open_files) for shard, path in paths.items()}
    shards = {shard: file.tensors for shard, file in files.items()}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise LoadError(f"{index} says that `{name}` is in {shard}, but it is not")
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    listed = {name: shards[shard][name] for name, shard in shard_of.items()}
    metadata = {key: text for file in files.values() for key, text in file.metadata.items()}
    return WeightFiles(unlisted | listed, metadata, list(paths.values()))


def group(stored: Collection[str], file: object) -> Names:
    root: dict[str, Names] = {}
    for name in sorted(stored):  # so `a` comes before `a.b`
        *parents, last = name.split(".")
        group = root
        for key in parents:
            child = group.setdefault(key, {})
            if isinstance(child, str):
                raise LoadError(f"{file} has both `{child}` and `{name}`, which no tree can hold")
            group = child
        group[last] = name
    return root


class _Reader:
    def __init__(self, stored: Mapping[str, StoredTensor], convert: Convert | None) -> None:
        self._stored, self._convert = stored, convert

    def tree(self, names: Names) -> Any:
        """The tensors under `names`, or None if `convert` drops them all."""
        if isinstance(names, str):
            return self._tensor(names)
        if is_sequence(names):
            return self._sequence([names[str(index)] for index in range(len(names))])
        # The largest tensors come first, when there is most room for what `convert` needs.
        order = sorted(names, key=lambda key: self._largest(names[key]), reverse=True)
        return _record({key: self.tree(names[key]) for key in order})

    def _largest(self, names: Names) -> int:
        if isinstance(names, str):
            return self._stored[names].nbytes
        return max(map(self._largest, names.values()))

    def _tensor(self, name: str) -> Any:
        tensor = self._stored[name].read()
        converted = tensor if self._convert is None else self._convert(name, tensor)
        return None if converted is None else map_leaves(_require_array, converted, name)

    def _sequence(self, siblings: Sequence[Names]) -> Any:
        """Each sibling moves into the stack as it is read, so that only one is held twice."""
        rows = [self.tree(siblings[0])]
        kind = type_of(rows[0])
        stack = None if rows[0] is None else _new_stack(rows[0], len(siblings))
        for index in range(len(siblings)):
            if index:
                rows.append(self.tree(siblings[index]))
            if stack is not None and type_of(rows[index]) == kind:
                rows.append(_move_into(stack, index, stack.flatten(rows.pop())))
            else:
                stack = None
        if stack is not None:
            return stack.unflatten(stack.leaves)
        if any(row is None for row in rows):
            return _record({str(index): row for index, row in enumerate(rows)})
        return tuple(rows)


def _record(children: Mapping[str, Any]) -> dict[str, Any] | None:
    fields = spellable(children)
    found = {fields[key]: child for key, child in sorted(children.items()) if child is not None}
    return found or None


def _require_array(leaf: object, name: str) -> Array:
    if (array := as_array(leaf, name)) is None:
        raise ArgumentError(f"`convert` gave {describe(leaf)} for `{name}`, and not an array")
    return array


def type_of(tree: Any) -> Any:
    return tree if tree is None else map_leaves(lambda leaf, _: [leaf.dtype, leaf.shape], tree)


def _new_stack(row: Any, count: int) -> Structure:
    """It takes memory only as it is written."""
    return Structure(map_leaves(lambda leaf, _: np.empty((count, *leaf.shape), leaf.dtype), row))


def _move_into(stack: Structure, index: int, leaves: list[Array]) -> Any:
    """Lets go of each leaf once it is copied, and gives the same values as views of the stack."""
    for whole in stack.leaves:
        whole[index] = leaves.pop(0)
    return stack.unflatten(whole[index, ...] for whole in stack.leaves)
