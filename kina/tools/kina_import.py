"""`kina-import`: a saved `torch.export` program as Kina source and weights."""

import argparse
import logging
import zipfile
from pathlib import Path
from typing import Any

from kina.errors import KinaError, LoadError
from kina.model_files import EXPORTED_PROGRAM, kind_of
from kina.tools.command import run_command

_HOW_TO_SAVE = "write it with `torch.export.save(torch.export.export(model, inputs), path)`"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="kina-import",
        description="Writes a PyTorch model as model.kina and weights.safetensors.",
        epilog="A .pt2 file can run code as it loads, so import only files that you trust.",
    )
    parser.add_argument("program", type=Path, help="a .pt2 file, from torch.export.save")
    parser.add_argument("-o", dest="folder", type=Path, required=True, help="the folder to write")
    arguments = parser.parse_args()
    return run_command(parser.prog, lambda: _import(arguments.program, arguments.folder))


def _import(path: Path, folder: Path) -> None:
    if (kind := kind_of(path)) and kind is not EXPORTED_PROGRAM:
        raise LoadError(f"{path} is {kind.description}: {kind.for_a_program}")
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise LoadError(f"{path} is damaged, or is not an exported program: {_HOW_TO_SAVE}")
    try:
        from kina.torch import convert
    except ModuleNotFoundError as error:
        raise KinaError(str(error)) from None
    convert(_load(path), folder)


def _load(path: Path) -> Any:
    from kina.torch.modules import torch

    # PyTorch logs a traceback with the cause, and then raises an error that lacks it.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logging.getLogger("torch.export").addFilter(keep_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = str([*causes, error][0]).strip().partition("\n")[0]
        advice = f"{_HOW_TO_SAVE}, from a model that takes and gives tensors, tuples and dicts"
        raise LoadError(f"PyTorch cannot load {path} ({cause}): {advice}") from None
