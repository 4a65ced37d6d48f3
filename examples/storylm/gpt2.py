"""Published GPT-2 weights, in the layout of `model.kina`."""

from pathlib import Path
from typing import Any

import numpy as np

from common import published
from common.command import Refusal
from common.tokens import Pieces
from storylm.model import Model

_SIZES = {
    "vocab": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "heads": "n_head",
    "layers": "n_layer",
}
# What `model.kina` computes. Any other value would load, and give wrong text.
_FIXED = {
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
# The inputs and outputs of each linear layer, in widths.
_LINEARS = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
_HEAD = "lm_head.weight"


def load(source: str) -> Model:
    folder = published.fetch(source, ["tokenizer.json"], _read_config, "gpt2")
    sizes, is_tied = _read_config(folder)
    tokenizer = Pieces.of_model(folder, sizes["vocab"], "gpt2")
    # A file holds the whole model or only its body, and may leave out one of two tied tensors.
    tree = published.load_weights(
        folder,
        _shapes(sizes) | {_HEAD: (sizes["vocab"], sizes["width"])},
        lambda _, tensor: tensor.astype(np.float32, copy=False),
        optional=["wte.weight", _HEAD] if is_tied else [],
        body="transformer",
    )
    tables = [tree[name]["weight"] for name in ("wte", "lm_head") if name in tree]
    if not tables:
        raise Refusal(f"{published.CONFIG} needs wte.weight, but {folder} has none")
    # As in transformers, a head that differs is used, whatever the config says.
    if is_tied and np.array_equal(tables[0], tables[-1]):
        return Model(sizes, _params(tree, tables[0]), tokenizer)
    return Model(sizes | {"tables": 2}, _params(tree, np.concatenate(tables)), tokenizer)


def _read_config(folder: Path) -> tuple[dict[str, int], bool]:
    config = published.Config.load(folder / published.CONFIG)
    for name, allowed in _FIXED.items():
        config.choice(name, *allowed)
    sizes = {ours: config.size(theirs) for ours, theirs in _SIZES.items()}
    if sizes["width"] % sizes["heads"]:
        raise config.refusal("n_head", "that does not divide its n_embd")
    return sizes, config.get("tie_word_embeddings", bool, True)


def _shapes(sizes: dict[str, int]) -> dict[str, tuple[int, ...] | None]:
    width = sizes["width"]
    shapes = {"wte.weight": (sizes["vocab"], width), "wpe.weight": (sizes["context"], width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    block = {"attn.bias": None, "attn.masked_bias": None}  # the causal mask, in older files
    block |= {f"ln_{n}.{part}": (width,) for n in (1, 2) for part in ("weight", "bias")}
    for name, (i, o) in _LINEARS.items():
        block |= {f"{name}.weight": (i * width, o * width), f"{name}.bias": (o * width,)}
    return shapes | {f"h.{n}.{name}": block[name] for n in range(sizes["layers"]) for name in block}


def _params(tree: dict[str, Any], tokens: np.ndarray) -> dict[str, Any]:
    def norm(layer: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"gain": layer["weight"], "bias": layer["bias"]}

    def linear(layer: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"w": layer["weight"], "b": layer["bias"]}

    h = tree["h"]
    return {
        "tokens": tokens,
        "positions": tree["wpe"]["weight"],
        "blocks": {
            "norm1": norm(h["ln_1"]),
            "qkv": linear(h["attn"]["c_attn"]),
            "out": linear(h["attn"]["c_proj"]),
            "norm2": norm(h["ln_2"]),
            "up": linear(h["mlp"]["c_fc"]),
            "down": linear(h["mlp"]["c_proj"]),
        },
        "norm": norm(tree["ln_f"]),
    }
