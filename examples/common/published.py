"""Models as the transformers library saves them, from a folder or from the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

import kina
from common.arrays import leaves
from common.command import Refusal, optional, refusing

CONFIG = "config.json"
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
# What `torch.compile` and `DistributedDataParallel` put before each name in a state dict.
_WRAPPERS = ["_orig_mod", "module"]
_PROVENANCE = "_attn_implementation_autoset _name_or_path dtype torch_dtype transformers_version"
_EXTRAS = "gpt2,llama,vision"

Shapes = dict[str, tuple[int, ...] | None]
Convert = Callable[[np.ndarray], Any]


def transformers() -> ModuleType:
    return optional("transformers", _EXTRAS)


def fetch(source: str, files: Sequence[str], check: Callable[[Path], object]) -> Path:
    """The folder of a model. From the hub it gets the config, the weights and `files`.

    `check` is given the folder once it has the config, so that it can refuse gigabytes of a model
    of another kind.
    """
    path = Path(source)
    if path.is_dir():
        return path
    if path.exists():
        raise Refusal(f"{source} is a file: name the folder that has {CONFIG} and the weights")
    # A slip in the name of a local folder is not sent to the hub.
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
    if not is_hub_name or ("/" in source and path.parent.is_dir()):
        raise Refusal(f"there is no folder {source}")
    hub = optional("huggingface_hub", _EXTRAS)
    with refusing(f"{source} is not a folder, and the hub did not give it"):
        check(Path(hub.hf_hub_download(source, CONFIG)).parent)
        patterns = [CONFIG, *_WEIGHTS, *files]
        return Path(hub.snapshot_download(source, allow_patterns=patterns))


class Config:
    """A JSON file of settings, which remembers those that were read."""

    def __init__(self, where: object, values: Mapping[str, Any]) -> None:
        self.where, self.values, self._read = where, dict(values), set[str]()

    @classmethod
    def load(cls, path: Path, required: bool = True) -> Self:
        data = path.read_bytes() if required or path.exists() else b"{}"
        with refusing(f"{path} is not valid JSON, or not an object"):
            return cls(path, {**json.loads(data)})

    @classmethod
    def of_model(cls, folder: Path, *families: str) -> Self:
        """`config.json` as transformers reads it: with its types checked, and its defaults."""
        config, read = cls.load(folder / CONFIG), transformers().AutoConfig.for_model
        saved = config.values | {"model_type": config.choice("model_type", *families)}
        with refusing(f"transformers cannot read {config.where}"):
            config.values |= read(**saved).to_dict()
        config._read |= (config.values.keys() - saved.keys()) | set(_PROVENANCE.split())
        return config

    def get(self, name: str, default: Any = None) -> Any:
        """A setting that is absent or null has its default."""
        self._read.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def number(self, name: str, usual: Any = None, low: float = 1e-30, high: float = 1e30) -> float:
        if type(value := self.get(name, usual)) not in (int, float) or not low <= value <= high:
            raise self.refusal(name, f"it must be a number from {low:g} to {high:g}")
        return float(value)

    def size(self, name: str, usual: int | None = None) -> int:
        if type(value := self.get(name, usual)) is not int or value < 1:
            raise self.refusal(name, "it must be a whole number above 0")
        return value

    def choice(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise self.refusal(name, f"only {' or '.join(map(repr, allowed))} is supported")
        return value

    def require(self, **values: Any) -> None:
        for name, value in values.items():
            self.choice(name, value)

    def refusal(self, name: str, reason: str) -> Refusal:
        return Refusal(f"{self.where} has {name} = {self.values.get(name)!r}, but {reason}")

    def refuse_unread(self, harmless: str = "") -> None:
        """Refuses a setting that nothing has asked for, but for the patterns in `harmless`."""
        for name in sorted(self.values.keys() - self._read):
            is_harmless = any(fnmatch(name, pattern) for pattern in harmless.split())
            if not is_harmless and self.values[name] not in (None, []):
                raise self.refusal(name, "that is not supported; remove it to do without")


def load_weights(
    folder: Path, shapes: Shapes, body: str, tied: Sequence[str], convert: Convert | None = None
) -> dict[str, Any]:
    """`kina.load_weights` for a model that has exactly the tensors in `shapes`.

    A shape of None marks a tensor that may be there and is not needed. `body` names the module that
    holds all but the head. Names are given without it, here and in the result, since a model that
    was saved with no head lacks it. Of the `tied` modules a file may have just one. The result has
    the first, and the second only if it differs: transformers then uses it, despite the config.
    """
    outer = [*_WRAPPERS, body]
    missing = {name for name, shape in shapes.items() if shape is not None}

    def checked(saved_name: str, tensor: np.ndarray) -> Any:
        name = ".".join(dropwhile(outer.__contains__, saved_name.split(".")))
        if name not in shapes:
            raise Refusal(f"{folder} has the tensor {name}, which its {CONFIG} has no place for")
        if (shape := shapes[name]) is None:
            return None
        if tensor.shape != shape:
            raise Refusal(
                f"{CONFIG} needs {name} of shape {list(shape)}, "
                f"but {folder} has the shape {list(tensor.shape)}"
            )
        if tensor.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise Refusal(f"{folder} has {name} as {tensor.dtype.name}, which is not supported")
        missing.discard(name)
        return convert(tensor) if convert else tensor.astype(np.float32, copy=False)

    tree = kina.load_weights(folder, convert=checked)
    while inner := next((name for name in outer if name in tree), None):
        tree |= tree.pop(inner)
    if found := [tree.pop(name) for name in tied if name in tree]:
        missing -= {f"{name}.weight" for name in tied}
        is_same = all(map(np.array_equal, leaves(found[0]), leaves(found[-1])))
        tree |= zip(tied, found[:1] if is_same else found, strict=False)
    if missing:
        raise Refusal(f"{CONFIG} needs {min(missing)}, but {folder} has none")
    return tree
