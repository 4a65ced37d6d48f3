"""`kina.torch.convert`, which replaces only files that it wrote and that nobody has changed."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from kina.errors import ArgumentError, KinaError, LoadError
from kina.files import replacing
from kina.runtime.saving import load_tree, save_tree
from kina.runtime.trees import Structure
from kina.torch.modules import torch

_HEADER = "// Converted from PyTorch. Once you edit this file, no conversion replaces it: {}\n\n"
_CHECKSUM_KEY = "converted"


def convert(exported: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a program of `torch.export` as `model.kina` and `weights.safetensors`."""
    from kina.torch.program import translate  # which imports the frontend

    if not isinstance(exported, torch.export.ExportedProgram):
        raise ArgumentError(
            f"`convert` takes an exported program, but got a {type(exported).__name__}: pass "
            "`torch.export.export(model, example_inputs)`"
        )
    source, weights = Path(folder, "model.kina"), Path(folder, "weights.safetensors")
    for path, is_untouched in (source, _is_own_source), (weights, _is_own_weights):
        if os.path.lexists(path) and not (path.is_file() and is_untouched(path)):
            raise KinaError(
                f"{path} has been changed, or is not from a conversion, so it is not replaced: "
                "move it away, or choose another folder"
            )
    code, tree = translate(exported)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(source) as draft:
        draft.write_text(_signed(code), "utf-8")
        save_tree(weights, tree, _metadata(tree))


def _signed(code: str) -> str:
    return _HEADER.format(hashlib.sha256(code.encode()).hexdigest()[:16]) + code


def _is_own_source(path: Path) -> bool:
    text = path.read_text("utf-8-sig", errors="replace")
    return text == _signed(text.partition("\n\n")[2])


def _metadata(tree: Any) -> dict[str, str]:
    """The file's own checksum will not do: saving tuned weights gives a new one."""
    digest, structure = hashlib.sha256(), Structure(tree)
    for path, leaf in sorted(zip(structure.paths, structure.leaves, strict=True)):
        digest.update(ascii((path, leaf.dtype.name, leaf.shape)).encode())
        digest.update(leaf.ravel().view(np.uint8).data)
    return {_CHECKSUM_KEY: digest.hexdigest()[:16]}


def _is_own_weights(path: Path) -> bool:
    try:
        tree, metadata = load_tree(path)
    except LoadError:
        return False
    return metadata == _metadata(tree)
