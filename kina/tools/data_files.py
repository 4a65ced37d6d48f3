"""The inputs and results of `kinac --run`."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from kina.errors import ArgumentError, LoadError
from kina.files import replacing
from kina.runtime.arguments import as_argument, from_number
from kina.runtime.arrays import Array, numpy_dtype
from kina.runtime.saving import LONE_LEAF, read_safetensors, save_tree
from kina.runtime.trees import Structure
from kina.signature import Export, TensorType
from kina.tools.command import parse_number

RESULT_SUFFIXES = (".npy", ".npz", ".safetensors")


def read_inputs(export: Export, inputs: Sequence[str]) -> list[Array]:
    """An array for each parameter leaf, from `NAME=VALUE` and `FILE` arguments. Later ones win."""
    wanted = dict(export.parameter_leaves)
    found: dict[str, Array] = {}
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
    return [found[name] for name in wanted]


def _under(name: str, wanted: dict[str, TensorType]) -> dict[str, TensorType]:
    return {path: t for path, t in wanted.items() if not name or f"{path}.".startswith(f"{name}.")}


def _read_input(
    name: str, value: str, wanted: dict[str, TensorType]
) -> Iterator[tuple[str, Array]]:
    number = {"true": True, "false": False}.get(value, parse_number(value))
    if number is not None and name:
        for path, tensor in wanted.items():
            is_bit = tensor.dtype == "Bool" and number in (0, 1)
            yield (
                path,
                np.full(
                    tensor.shape, from_number(bool(number) if is_bit else number, tensor, path)
                ),
            )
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
    missing = [path for path in wanted if path not in arrays]
    if (name and missing) or missing == list(wanted):
        raise ArgumentError(f"{value} has no array named `{missing[0] if missing else name}`")
    for path in wanted.keys() - missing:
        array, tensor = arrays[path], wanted[path]
        if tensor.dtype == "BF16" and array.dtype == np.dtype("V2"):  # As NumPy saves bfloat16.
            array = array.view(numpy_dtype("BF16"))
        yield path, as_argument(array, tensor, path)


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
