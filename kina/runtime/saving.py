"""Trees as safetensors files, which any other reader of that format can open too."""

import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from kina.errors import ArgumentError, KinaError, LoadError
from kina.files import replacing
from kina.runtime.arrays import Array, as_array, describe, is_dense
from kina.runtime.tensor_files import (
    DTYPES,
    StoredTensor,
    import_safetensors,
    open_tensors,
    read_header,
)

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
    tensors: dict[str, Array] = {}
    structure = _take_apart(tree, "", tensors)
    header = dict(metadata or {})
    for key, value in cast(dict[object, object], header).items():
        if not isinstance(key, str) or not isinstance(value, str) or key.startswith(_OWN_PREFIX):
            raise ArgumentError(
                f"metadata maps strings to strings, and keys that start with `{_OWN_PREFIX}` are "
                f"Kina's, but got {key!r}: {value!r}"
            )
    header |= {_FORMAT_KEY: str(TREE_FORMAT), _TREE_KEY: json.dumps(structure)}
    header[_CHECKSUM_KEY] = _checksum(header, tensors, np.asarray)
    safetensors = import_safetensors()
    with replacing(Path(path)) as draft:
        mode = (Path(path) if os.path.isfile(path) else draft).stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise KinaError(f"cannot save {path}: {error}") from None
        _sort_header(draft)
        draft.chmod(mode)


def _sort_header(path: Path) -> None:
    """safetensors writes metadata in a random order, and equal trees should give equal files."""
    with path.open("r+b") as file:
        header, start = read_header(file)
        size = start - 8
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        if len(text) <= size:
            file.seek(8)
            file.write(text.ljust(size))


def load_tree(path: str | os.PathLike[str]) -> tuple[Any, dict[str, str]]:
    """Gives the tree and its metadata. A file from another writer gives a flat dict of arrays."""
    tensors, header = read_safetensors(Path(path))
    metadata = {key: value for key, value in header.items() if not key.startswith(_OWN_PREFIX)}
    if _TREE_KEY not in header:
        return tensors, metadata
    return _put_together(json.loads(header[_TREE_KEY]), tensors), metadata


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


def _take_apart(tree: object, path: str, tensors: dict[str, Array]) -> Any:
    """Puts the leaves in `tensors`, and gives the tree with each one's name in its place."""
    prefix = f"{path}." if path else ""
    if isinstance(tree, Mapping):
        fields = cast(Mapping[object, object], tree)
        if not all(isinstance(key, str) for key in fields):
            raise ArgumentError(f"the keys of `{path or 'tree'}` must be strings")
        return {key: _take_apart(child, f"{prefix}{key}", tensors) for key, child in fields.items()}
    if isinstance(tree, tuple | list):
        items = enumerate(cast(Sequence[object], tree))
        return [_take_apart(child, f"{prefix}{index}", tensors) for index, child in items]
    name = path or LONE_LEAF
    array = as_array(tree, name)
    if array is None:
        raise ArgumentError(
            f"`{name}` must be an array, a tuple or a dict, but is {describe(tree)}"
        )
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise ArgumentError(f"`{name}` must hold numbers, but is {describe(array)}")
    if array.dtype.name not in DTYPES.values():
        raise ArgumentError(f"cannot save `{name}`: safetensors has no dtype {array.dtype.name}")
    if name in tensors or name == "__metadata__":
        raise ArgumentError(f"the name `{name}` is taken, so that leaf cannot be saved")
    tensors[name] = array if is_dense(array) else array.astype(array.dtype.newbyteorder("="), "C")
    return name


def _put_together(structure: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(structure, dict):
        fields = cast(dict[str, Any], structure)
        return {key: _put_together(child, tensors) for key, child in fields.items()}
    if isinstance(structure, list):
        return tuple(_put_together(child, tensors) for child in cast(list[Any], structure))
    return tensors[structure]
