"""LoRA adapters, and their files in the format of the PEFT library."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import kina
from common.command import Refusal, optional
from common.published import Config
from kina.files import write_all_atomically
from llama.architecture import MODULES, Architecture

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(
    r"base_model\.model\.model\.layers\.(\d+)\.(\w+\.(\w+)_proj)\.lora_([AB])\.weight"
)
# The tensors show which matrices have adapters, and the rest matter only in training.
_HARMLESS = """auto_mapping base_model_name_or_path ensure_weight_tying exclude_modules
    inference_mode layers_pattern layers_to_transform lora_dropout megatron_core peft_version
    qalora_group_size revision target_modules task_type"""


@dataclass
class Adapters:
    """Matrix `w` of layer `n` acts as `w + alpha / rank * b[n] @ a[n]`."""

    tree: dict[str, dict[str, np.ndarray]]  # `a` and `b`, or nothing, for each of `MODULES`
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, layers: dict[str, dict[str, np.ndarray]]) -> None:
        """The weights are left as they are, since 4 or 8 bits could not hold the sum."""
        for name, pair in self.tree.items():
            if pair:
                layers[name] |= {"a": pair["a"], "b": pair["b"] * np.float32(self.scale)}


def new(a: Architecture, targets: Sequence[str], rank: int, alpha: float, seed: int) -> Adapters:
    """They start as PEFT's do: `b` is zero, so the model is unchanged."""
    generator, tree = np.random.default_rng(seed), {name: {} for name in MODULES}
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
    config.choice("peft_type", "LORA")
    config.choice("bias", "none")
    # The other ways to start change the base weights too.
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    rank, alpha = config.size("r"), config.number("lora_alpha")
    if config.get("use_rslora", bool):
        alpha *= math.sqrt(rank)
    # PEFT writes every variant of LoRA that it has, with an empty value for those that are off.
    config.values = {name: value for name, value in config.values.items() if value}
    config.refuse_unread(_HARMLESS)

    path, tree = folder / WEIGHTS, {name: {} for name in MODULES}
    tensors = kina.load_tree(path)[0]
    for key, tensor in tensors.items():
        found = _TENSOR.fullmatch(key)
        if not found or MODULES.get(found[3]) != found[2] or int(found[1]) >= a.layers:
            raise Refusal(f"{path} has the tensor {key}, which this model has no place for")
        layer, _, name, side = found.groups()
        if (
            other := key.replace(f"lora_{side}", "lora_B" if side == "A" else "lora_A")
        ) not in tensors:
            raise Refusal(f"{path} lacks {other}")
        tree[name] = tree[name] or _zeros(a, name, rank)
        row = tree[name][side.lower()][int(layer)]
        if tensor.shape != row.shape:
            raise Refusal(
                f"{path} has {key} of shape {list(tensor.shape)}, "
                f"but this model and a rank of {rank} need {list(row.shape)}"
            )
        row[...] = tensor
    if not tensors:
        raise Refusal(f"{path} has no tensors")
    return Adapters(tree, rank, alpha)


def save(folder: Path, adapters: Adapters, base: str) -> None:
    tensors = {
        f"base_model.model.model.layers.{n}.{MODULES[name]}.lora_{side.upper()}.weight": row
        for name, pair in kina.to_host(adapters.tree).items()
        for side, stack in pair.items()
        for n, row in enumerate(stack)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": [f"{name}_proj" for name, pair in adapters.tree.items() if pair],
    }
    weights = optional("safetensors.numpy", "llama").save(tensors, {"format": "pt"})
    text = json.dumps(config, indent=2) + "\n"
    write_all_atomically({folder / CONFIG: text.encode(), folder / WEIGHTS: weights})
