"""Trees as safetensors files, which any other reader of that format can open too."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from kina.errors import ArgumentError, KinaError, LoadError
from kina.files import replacing
from kina.runtime.arrays import Array, as_array, describe, is_dense
from kina.runtime.tensor_files import DTYPES, StoredTensor, import_safetensors, open_tensors
from kina.runtime.trees import Structure, map_leaves

Tensor = TypeVar("Tensor", Array, StoredTensor)

TREE_FORMAT = 1

_FORMAT_KEY = "kina.format"
_TREE_KEY = "kina.tree"
_CHECKSUM_KEY = "kina.crc32"
_OWN_PREFIX = "kina."
LONE_LEAF = "value"


def save_tree(
    path: str | os.PathLike[str], tree: Any, metadata: Mapping[str, str] | None = None
) -> None:
    """Saves arrays in tuples and dicts, with text `metadata`. A failure leaves the old file."""
    tensors, names = _take_apart(tree)
    header = dict(metadata or {})
    for key, value in cast(dict[object, object], header).items():
        if not isinstance(key, str) or not isinstance(value, str) or key.startswith(_OWN_PREFIX):
            raise ArgumentError(
                f"metadata maps strings to strings, and keys that start with `{_OWN_PREFIX}` are "
                f"Kina's, but got {key!r}: {value!r}"
            )
    header |= {_FORMAT_KEY: str(TREE_FORMAT), _TREE_KEY: json.dumps(names)}
    header[_CHECKSUM_KEY] = _checksum(header, tensors, np.asarray)
    write_tensors(Path(path), tensors, header)


def write_tensors(path: Path, tensors: dict[str, Array], header: dict[str, str]) -> None:
    safetensors = import_safetensors()
    with replacing(path) as temporary:
        mode = (path if os.path.isfile(path) else temporary).stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, temporary, header)
        except safetensors.SafetensorError as error:
            raise KinaError(f"cannot save {path}: {error}") from None
        _sort_header(temporary)
        temporary.chmod(mode)


def _sort_header(path: Path) -> None:
    """safetensors writes metadata in a random order, and equal trees should give equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        if len(text) <= size:
            file.seek(8)
            file.write(text.ljust(size))


def load_tree(path: str | os.PathLike[str]) -> tuple[Any, dict[str, str]]:
    """Gives the tree and its metadata. A file from another writer gives a flat dict of arrays."""
    tensors, header = read_safetensors(Path(path))
    tree = saved_tree(header, tensors.__getitem__)
    return tensors if tree is None else tree, users_metadata(header)


def saved_tree(header: dict[str, str], leaf: Callable[[str], Array]) -> Any:
    """The tree that `save_tree` described in `header`, or None for a file of another writer."""
    if _TREE_KEY not in header:
        return None
    return map_leaves(lambda name, _: leaf(name), json.loads(header[_TREE_KEY]))


def users_metadata(header: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in header.items() if not key.startswith(_OWN_PREFIX)}


def read_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays by name and all the metadata, checked for damage if Kina wrote them."""
    with open_tensors(path) as (stored, header):
        tensors = {name: tensor.read() for name, tensor in stored.items()}
    verify(path, header, tensors, np.asarray)
    return tensors, header


def verify(
    path: Path,
    header: dict[str, str],
    tensors: Mapping[str, Tensor],
    read: Callable[[Tensor], Array],
) -> None:
    """Checks the format and the checksum of a file, if Kina wrote it."""
    if not any(key.startswith(_OWN_PREFIX) for key in header):
        return
    version = header.get(_FORMAT_KEY, "")
    if version.isdecimal() and int(version) > TREE_FORMAT:
        raise LoadError(
            f"{path} is of tree format {version}, and this Kina reads up to format {TREE_FORMAT}: "
            "upgrade Kina"
        )
    if header.get(_CHECKSUM_KEY) != _checksum(header, tensors, read):
        raise LoadError(f"{path} is damaged: its contents do not match its checksum")


def _checksum(
    header: dict[str, str], tensors: Mapping[str, Tensor], read: Callable[[Tensor], Array]
) -> str:
    texts = sorted(item for item in header.items() if item[0] != _CHECKSUM_KEY)
    types = [(name, tensors[name].dtype.name, tensors[name].shape) for name in sorted(tensors)]
    checksum = zlib.crc32(json.dumps([texts, types]).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(read(tensors[name]).reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _take_apart(tree: object) -> tuple[dict[str, Array], Any]:
    """The leaves by name, and the tree with each one's name in its place."""
    structure, tensors = Structure(tree), dict[str, Array]()
    for _, _, keys, _, path in structure.branches:
        if not all(isinstance(key, str) for key in keys or ()):
            raise ArgumentError(f"the keys of `{path or 'tree'}` must be strings")
    for leaf, path in zip(structure.leaves, structure.paths, strict=True):
        name = path or LONE_LEAF
        if name in tensors or name == "__metadata__":
            raise ArgumentError(f"the name `{name}` is taken, so that leaf cannot be saved")
        tensors[name] = as_storable(leaf, name)
    return tensors, structure.unflatten(tensors)


def as_storable(leaf: object, name: str) -> Array:
    array = as_array(leaf, name)
    if array is None:
        raise ArgumentError(
            f"`{name}` must be an array, a tuple or a dict, but is {describe(leaf)}"
        )
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise ArgumentError(f"`{name}` must hold numbers, but is {describe(array)}")
    if array.dtype.name not in DTYPES.values():
        raise ArgumentError(f"cannot save `{name}`: safetensors has no dtype {array.dtype.name}")
    return array if is_dense(array) else array.astype(array.dtype.newbyteorder("="), "C")
