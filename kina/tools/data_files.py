"""The inputs and results of `kinac --run`, and the types of `--like`."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from kina.errors import ArgumentError, LoadError
from kina.files import replacing
from kina.names import as_name
from kina.runtime.arguments import as_argument, from_number, mismatch
from kina.runtime.arrays import Array, describe, numpy_dtype
from kina.runtime.saving import LONE_LEAF, read_safetensors, save_tree
from kina.runtime.sizes import check_sizes, naming_sizes
from kina.runtime.trees import Structure
from kina.runtime.weights import load_weights, stored_types
from kina.signature import Export, TensorType, Type
from kina.symbolic import variable
from kina.tools.command import parse_number

RESULT_SUFFIXES = (".npy", ".npz", ".safetensors")

_Input = Array | bool | int | float


def read_type(path: Path) -> Type:
    structure = Structure(tree := stored_types(path))
    if not structure.leaves:
        raise LoadError(f"{path} has no tensors")
    for _, _, keys, node, place in structure.branches:
        subject = f"`{place}` in {path}" if place else f"the tree in {path}"
        if keys is None and len(node) < 2:
            raise LoadError(f"{subject} is a tuple of {len(node)}, and Kina's have two or more")
        for key in keys or ():
            if as_name(key) != key:
                raise LoadError(f"{subject} has the key {key!r}, which is no name in Kina")
    return tree


def read_inputs(export: Export, inputs: Sequence[str]) -> tuple[list[Array], dict[str, int]]:
    """An array for each parameter leaf, and the run-time sizes that the arrays have.

    They come from `NAME=VALUE` and `FILE` arguments, of which later ones win.
    """
    wanted = dict(export.parameter_leaves)
    found: dict[str, _Input] = {}
    for argument in inputs:
        name, equals, value = argument.partition("=")
        if not equals or (not _under(name, wanted) and Path(argument).is_file()):
            name, value = "", argument
        elif not name or not _under(name, wanted):
            raise ArgumentError(f"`{name}` is not a parameter of {export}")
        found.update(_read_input(name, value, _under(name, wanted)))
    for name, tensor in wanted.items():
        if name not in found:
            raise ArgumentError(
                f"`{name}` needs {tensor}: give it as --input {name}=FILE or --input {name}=NUMBER"
            )
    sizes = {name: _run_time_size(export, name, found) for name in export.sizes.sources}
    check_sizes(export, sizes)
    with naming_sizes(export, sizes):
        return [_as_input(found[path], t.at(sizes), path) for path, t in wanted.items()], sizes


def _run_time_size(export: Export, name: str, found: dict[str, _Input]) -> int:
    """A number fills any shape, so it takes its sizes from the other inputs."""
    leaves = export.parameter_leaves
    source, _ = first = export.sizes.sources[name]
    axes = ((n, axis) for n, (_, t) in enumerate(leaves) for axis in range(len(t.shape)))
    for leaf, axis in first, *((n, a) for n, a in axes if leaves[n][1].shape[a] == variable(name)):
        path, tensor = leaves[leaf]
        if isinstance(array := found[path], np.ndarray):
            if array.ndim != len(tensor.shape):
                raise mismatch(path, tensor, describe(array))
            return array.shape[axis]
    path = leaves[source][0]
    raise ArgumentError(f"a number does not give the size `{name}`: write --input {path}=FILE")


def _as_input(value: _Input, tensor: TensorType, path: str) -> Array:
    if isinstance(value, np.ndarray):
        return as_argument(value, tensor, path)
    is_bit = tensor.dtype == "Bool" and value in (0, 1)
    return np.full(tensor.fixed_shape, from_number(bool(value) if is_bit else value, tensor, path))


def _under(name: str, wanted: dict[str, TensorType]) -> dict[str, TensorType]:
    return {path: t for path, t in wanted.items() if not name or f"{path}.".startswith(f"{name}.")}


def _read_input(
    name: str, value: str, wanted: dict[str, TensorType]
) -> Iterator[tuple[str, _Input]]:
    number = {"true": True, "false": False}.get(value, parse_number(value))
    if number is not None and name:
        yield from ((path, number) for path in wanted)
        return
    if name and re.fullmatch(r"\W?[\d.,\s]+", value) and not Path(value).exists():
        raise ArgumentError(f"`{value}` is neither a file nor a number; write one as in -1000.5")
    if name and value.startswith("[") and not Path(value).exists():
        raise ArgumentError(f"`{value}` is neither a file nor a number; save it with `numpy.save`")
    if not name and value.endswith(".npy"):
        raise ArgumentError(f"the array in {value} has no name: write --input NAME={value}")
    arrays = _read_arrays(Path(value))
    if name in wanted and len(arrays) == 1:
        arrays = {name: next(iter(arrays.values()))}
    # An archive may name a tree's leaves from the tree, or from the parameter.
    arrays |= {f"{name}.{key}": array for key, array in arrays.items()}
    if name and not wanted.keys() <= arrays.keys() and value.endswith(".safetensors"):
        stacked = Structure(load_weights(value), name)
        arrays = dict(zip(stacked.paths, stacked.leaves, strict=True)) | arrays
    missing = [path for path in wanted if path not in arrays]
    if (name and missing) or missing == list(wanted):
        raise ArgumentError(f"{value} has no array named `{missing[0] if missing else name}`")
    for path in wanted.keys() - missing:
        array, tensor = arrays[path], wanted[path]
        if tensor.dtype == "BF16" and array.dtype == np.dtype("V2"):  # As NumPy saves bfloat16.
            array = array.view(numpy_dtype("BF16"))
        yield path, array


def _read_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        start = file.read(9)
    if not start.startswith((b"\x93NUMPY", b"PK")):
        if start[8:] == b"{" or path.suffix == ".safetensors":
            return read_safetensors(path)[0]
        raise LoadError(f"{path} is not a .npy, .npz or safetensors file")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: cast(Array, loaded)}
        with loaded:
            return dict(loaded)
    except Exception as error:  # NumPy lets through whatever its header parser or zlib raises.
        raise LoadError(f"cannot read {path}: {error}") from None


def format_results(export: Export, results: Sequence[Array]) -> str:
    pairs = zip(export.result_leaves, results, strict=True)
    return "".join(f"{name}: {tensor}\n{_format(array)}\n" for (name, tensor), array in pairs)


def _format(array: Array) -> str:
    # Every digit that tells a value from its neighbours.
    return np.array2string(array, 100, separator=", ", formatter={"all": str})


def write_results(path: Path, export: Export, results: Sequence[Array]) -> None:
    structure = Structure(export.result)
    if path.suffix == ".safetensors":
        save_tree(path, structure.unflatten(results))
        return
    if path.suffix == ".npy" and len(results) != 1:
        raise ArgumentError(f"a .npy file holds one tensor, not {len(results)}: write to a .npz")
    with replacing(path) as temporary:
        if path.suffix == ".npy":
            with temporary.open("wb") as file:
                np.save(file, results[0])
            return
        # `np.savez` would take a leaf named `file` for its own parameter.
        with zipfile.ZipFile(temporary, "w") as archive:
            for name, array in zip(structure.paths, results, strict=True):
                with archive.open(f"{name or LONE_LEAF}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
