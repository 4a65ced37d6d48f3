"""The one file that holds all that a run needs to go on."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import kina
from common import published
from common.command import Refusal, optional
from common.tokens import Characters, Pieces
from storylm import gpt2
from storylm.model import Model

FORMAT = 2
NAME = "checkpoint.safetensors"
_DRAFTS = ".checkpoint-drafts"


@dataclass
class Run:
    model: Model
    settings: dict[str, Any]  # the flags that decide the result, and a digest of the text
    state: dict[str, Any] | None = None  # the optimiser's, once there is a step
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # of each step


def save(folder: Path, run: Run) -> None:
    tree = kina.to_host({"params": run.model.params, "state": run.state, "losses": run.losses})
    metadata = {
        "storylm.format": str(FORMAT),
        "sizes": json.dumps(run.model.sizes),
        "settings": json.dumps(run.settings),
    }
    # What a kill leaves half written is then in one place, which the next save clears.
    drafts = folder / _DRAFTS
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir()
    kina.save_tree(drafts / NAME, tree, metadata | run.model.tokenizer.saved())
    (drafts / NAME).replace(folder / NAME)
    drafts.rmdir()


def load(path: Path) -> Run:
    tree, metadata = kina.load_tree(path)
    version = metadata.get("storylm.format")
    if version not in (None, "1", str(FORMAT)):
        raise Refusal(f"{path} is of format {version}, and this StoryLM reads up to {FORMAT}")
    try:
        if "tokenizer" in metadata:
            read = optional("tokenizers", "gpt2").Tokenizer.from_str
            tokenizer = Pieces(read(metadata["tokenizer"]))
        else:
            tokenizer = Characters([metadata["alphabet"]])
        model = Model(json.loads(metadata["sizes"]), tree["params"], tokenizer)
        settings = {"precision": "f32"} | json.loads(metadata["settings"])  # Format 1 has none.
        return Run(model, settings, tree["state"], tree["losses"])
    except (KeyError, TypeError, ValueError):
        raise Refusal(f"{path} is not a StoryLM checkpoint") from None


def open_model(source: str) -> Model:
    """From a run's folder or checkpoint, a folder of published weights, or a name on the hub."""
    path = Path(source)
    if path.is_file():
        return load(path).model
    if (path / NAME).exists():
        return load(path / NAME).model
    if path.is_dir() and not (path / published.CONFIG).exists():
        raise Refusal(f"{path} has neither a {NAME} nor the config.json of published weights")
    return gpt2.load(source)
