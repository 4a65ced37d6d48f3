"""Models as the transformers library saves them, from a folder or from the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, get_args

import numpy as np

import kina
from common.command import Refusal, optional

CONFIG = "config.json"
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
# What `torch.compile` and `DistributedDataParallel` put before each name in a state dict.
_WRAPPERS = ["_orig_mod", "module"]
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def fetch(source: str, files: Sequence[str], check: Callable[[Path], object], extra: str) -> Path:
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
    hub = optional("huggingface_hub", extra)

    class Bar(optional("huggingface_hub.utils", extra).tqdm):
        """Shows nothing when the files are on disk already."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

    try:
        check(Path(hub.hf_hub_download(source, CONFIG)).parent)
        patterns = [CONFIG, *_WEIGHTS, *files]
        return Path(hub.snapshot_download(source, allow_patterns=patterns, tqdm_class=Bar))
    except Refusal:
        raise
    except Exception as error:  # The hub's client and its HTTP library have no common base.
        reason = " ".join(str(error).split())
        raise Refusal(f"{source} is not a folder, and the hub did not give it: {reason}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8: {error}") from None


class Config:
    """A JSON file of settings, which remembers those that were read."""

    def __init__(self, where: object, values: Mapping[str, Any]) -> None:
        self.where, self.values, self._read = where, dict(values), set()

    @classmethod
    def load(cls, path: Path, required: bool = True) -> "Config":
        if not required and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise Refusal(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise Refusal(f"{path} is not a JSON object")
        return cls(path, values)

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """A setting that is absent or null has its default."""
        self._read.add(name)
        value = self.values.get(name)
        kinds = get_args(kind) or (kind,)
        if value is not None and kind is not object and type(value) not in kinds:
            raise self.refusal(name, f"it must be {' or '.join(map(_KINDS.get, kinds))}")
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, object, default)
        if type(value) is not int or value < 1:
            raise Refusal(f"{self.where} needs a positive whole number for {name}, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, object, default)
        if type(value) not in (int, float) or not 0 < value < np.inf:
            raise Refusal(f"{self.where} needs a positive number for {name}, not {value!r}")
        return float(value)

    def within(self, name: str, least: float, most: float, default: float) -> float:
        value = self.get(name, object, default)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self.refusal(name, f"it must be a number from {least:g} to {most:g}")
        return float(value)

    def choice(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        if (value := self.get(name, object, allowed[0])) not in allowed:
            raise self.refusal(name, f"only {' or '.join(map(repr, allowed))} is supported")
        return value

    def refusal(self, name: str, reason: str) -> Refusal:
        return Refusal(f"{self.where} has {name} = {self.values.get(name)!r}, but {reason}")

    def unread(self, harmless: str = "") -> list[str]:
        """The settings that nothing has asked for, but for the names in `harmless`."""
        known = self._read | set(harmless.split())
        return [name for name, v in self.values.items() if v is not None and name not in known]

    def refuse_unread(self, harmless: str = "") -> None:
        for name in self.unread(harmless):
            raise self.refusal(name, "that setting is unknown here; if it has no effect, remove it")


def load_weights(
    folder: Path,
    shapes: Mapping[str, tuple[int, ...] | None],
    convert: Callable[[str, np.ndarray], Any],
    body: str,
    optional: Sequence[str] = (),
) -> dict[str, Any]:
    """`kina.load_weights` for a model that has exactly the tensors in `shapes`.

    A shape of None marks a tensor that may be there and is not needed. Those in `optional` may be
    absent. `body` names the module that holds all but the head. Names are given without it, here
    and in the result, since a model that was saved with no head lacks it.
    """
    outer = [*_WRAPPERS, body]
    missing = {name for name, shape in shapes.items() if shape is not None} - set(optional)

    def checked(saved_name: str, tensor: np.ndarray) -> Any:
        name = ".".join(dropwhile(outer.__contains__, saved_name.split(".")))
        if name not in shapes:
            raise Refusal(f"{folder} has the tensor {name}, which its {CONFIG} has no place for")
        if shapes[name] is None:
            return None
        if tensor.shape != shapes[name]:
            raise Refusal(
                f"{CONFIG} needs {name} of shape {list(shapes[name])}, "
                f"but {folder} has the shape {list(tensor.shape)}"
            )
        if tensor.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise Refusal(f"{folder} has {name} as {tensor.dtype.name}, which is not supported")
        missing.discard(name)
        return convert(name, tensor)

    tree = kina.load_weights(folder, convert=checked)
    if missing:
        raise Refusal(f"{CONFIG} needs {min(missing)}, but {folder} has none")
    while inner := next((name for name in outer if name in tree), None):
        tree |= tree.pop(inner)
    return tree
