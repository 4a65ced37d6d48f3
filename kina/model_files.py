"""Other tools' files, which people bring to the wrong door: what each is, and what to do."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CONVERT_A_MODULE = "kina.torch.convert(torch.export.export(model, inputs), folder)"

_FROM_PYTORCH = f"`{CONVERT_A_MODULE}` writes it as Kina source and weights"


class Kind(NamedTuple):
    description: str
    for_a_program: str
    """What to do, for someone who wanted to build it."""
    for_weights: str


SAFETENSORS = Kind(
    "a safetensors file, which has weights and no program",
    f"pass it beside a source, as `--like PARAMETER=FILE`; for a PyTorch model, {_FROM_PYTORCH}",
    "read it with `kina.load_weights`",
)
EXPORTED_PROGRAM = Kind(
    "a program of `torch.export`",
    "`kina-import FILE -o FOLDER` writes it as Kina source and weights",
    "`kina-import FILE -o FOLDER` writes its weights as safetensors",
)
_CHECKPOINT = Kind(
    "a PyTorch checkpoint",
    f"load the model in PyTorch; then {_FROM_PYTORCH}",
    "write it as safetensors, with `safetensors.torch.save_file(torch.load(FILE), NEW_FILE)`",
)
_ONNX = Kind(
    "an ONNX model, which Kina does not read",
    f"start from the model in PyTorch: {_FROM_PYTORCH}",
    "use the safetensors file of the model that it was exported from",
)
_GGUF = Kind(
    "a GGUF file, which Kina does not read",
    f"load the original model in PyTorch; then {_FROM_PYTORCH}",
    "use the original model's safetensors file, and quantise it with `load_weights`' `convert`",
)
_PYTHON = Kind(
    "Python source",
    f"if it defines a PyTorch model, {_FROM_PYTORCH}",
    "name a .safetensors file",
)
_POINTER = Kind("a pointer of Git LFS, and not the file itself", *["run `git lfs pull`"] * 2)

_BY_SUFFIX = {
    ".safetensors": SAFETENSORS,
    ".pt2": EXPORTED_PROGRAM,
    **dict.fromkeys([".pt", ".pth", ".ckpt"], _CHECKPOINT),
    ".onnx": _ONNX,
    ".gguf": _GGUF,
    ".py": _PYTHON,
}
_BY_START = {
    b"GGUF\x02\0": _GGUF,
    b"GGUF\x03\0": _GGUF,
    b"\x80\x02\x8a\x0a": _CHECKPOINT,  # as PyTorch wrote them before it used ZIP
    b"version https://git-lfs": _POINTER,
}
_BY_MEMBER = {"/archive_format": EXPORTED_PROGRAM, "/data.pkl": _CHECKPOINT}


def kind_of(path: Path) -> Kind | None:
    """By its contents, or else by its suffix. None for any other file, or for no file at all."""
    with suppress(OSError, ValueError):
        if path.is_file():  # A pipe can be read only once.
            return _by_contents(path) or _BY_SUFFIX.get(path.suffix.lower())
    return None


def _by_contents(path: Path) -> Kind | None:
    with path.open("rb") as file:
        start = file.read(32)
    if start[4:9] == b"\0\0\0\0{":
        return SAFETENSORS
    if start.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as archive:
            for ending, kind in _BY_MEMBER.items():
                if any(name.endswith(ending) for name in archive.namelist()):
                    return kind
    return next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), None)
