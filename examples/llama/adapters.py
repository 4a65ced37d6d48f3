"""LoRA adapters, and their files in the format of the PEFT library."""

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import kina
from common import tokens
from common.command import Refusal
from common.published import Config
from llama.architecture import MODULES, Architecture

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# The tensors show which matrices have adapters, and the rest matter only in training.
_HARMLESS = """*_modules auto_mapping base_model_name_or_path ensure_weight_tying inference_mode
    layers_* lora_dropout megatron_core peft_version qalora_group_size revision task_type"""

Tree = dict[str, dict[str, np.ndarray]]


@dataclass
class Adapters:
    """Matrix `w` of layer `n` acts as `w + alpha / rank * b[n] @ a[n]`."""

    tree: Tree  # `a` and `b`, or nothing, for each of `MODULES`
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, layers: Tree) -> None:
        """The weights are left as they are, since 4 or 8 bits could not hold the sum."""
        for name, pair in self.tree.items():
            if pair:
                layers[name] |= {"a": pair["a"], "b": pair["b"] * np.float32(self.scale)}


def new(a: Architecture, targets: Sequence[str], rank: int, alpha: float, seed: int) -> Adapters:
    """They start as PEFT's do: `b` is zero, so the model is unchanged."""
    generator, tree = np.random.default_rng(seed), Tree({name: {} for name in MODULES})
    for name in filter(targets.__contains__, MODULES):
        pair = tree[name] = _zeros(a, name, rank)
        pair["a"][...] = generator.uniform(-1, 1, pair["a"].shape) / math.sqrt(a.matrices[name][1])
    return Adapters(tree, rank, alpha)


def _zeros(a: Architecture, name: str, rank: int) -> dict[str, np.ndarray]:
    outputs, inputs = a.matrices[name]
    shapes = {"a": (rank, inputs), "b": (outputs, rank)}
    return {side: np.zeros((a.layers, *shape), np.float32) for side, shape in shapes.items()}


def load(folder: Path, a: Architecture) -> Adapters:
    config = Config.load(folder / CONFIG)
    config.require(peft_type="LORA", bias="none")
    # The other ways to start change the base weights too.
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    rank, alpha = config.size("r"), config.number("lora_alpha")
    if config.choice("use_rslora", False, True):
        alpha *= math.sqrt(rank)
    # PEFT writes every variant of LoRA that it has, with an empty value for those that are off.
    config.values = {name: value for name, value in config.values.items() if value}
    config.refuse_unread(_HARMLESS)

    tensors, tree = kina.load_tree(path := folder / WEIGHTS)[0], Tree()
    for name, module in MODULES.items():
        tree[name] = _zeros(a, name, rank) if any(module in key for key in tensors) else {}
    rows = _by_peft_name(tree)
    for key, tensor in tensors.items():
        if (row := rows.get(key)) is None:
            raise Refusal(f"{path} has the tensor {key}, which this model has no place for")
        for other in {key.replace("_A.", "_B."), key.replace("_B.", "_A.")} - tensors.keys():
            raise Refusal(f"{path} lacks {other}")
        if tensor.shape != row.shape:
            raise Refusal(
                f"{path} has {key} of shape {list(tensor.shape)}, "
                f"but this model and a rank of {rank} need {list(row.shape)}"
            )
        row[...] = tensor
    if not tensors:
        raise Refusal(f"{path} has no tensors")
    return Adapters(tree, rank, alpha)


def _by_peft_name(tree: Tree) -> dict[str, np.ndarray]:
    return {
        f"base_model.model.model.layers.{n}.{MODULES[name]}.lora_{side.upper()}.weight": row
        for name, pair in tree.items()
        for side, stack in pair.items()
        for n, row in enumerate(stack)
    }


def save(folder: Path, adapters: Adapters, base: str, origin: Path | None = None) -> None:
    """`origin` is the adapter that training started from, whose tokenizer goes along."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": [f"{name}_proj" for name, pair in adapters.tree.items() if pair],
    }
    if not (folder / WEIGHTS).exists():  # Only the weights change from one save to the next.
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        for name, path in (tokens.files_in(origin) if origin else {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    kina.save_tree(folder / WEIGHTS, _by_peft_name(kina.to_host(adapters.tree)), {"format": "pt"})
