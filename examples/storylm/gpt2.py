"""Published GPT-2 weights, in the layout of `model.kina`."""

from pathlib import Path
from typing import Any

import numpy as np

from common import published, tokens
from storylm.model import Model

_SIZES = {
    "vocab": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "heads": "n_head",
    "layers": "n_layer",
}
# The inputs and outputs of each linear layer, in widths.
_LINEARS = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}


def load(source: str) -> Model:
    folder = published.fetch(source, tokens.FILES, _read_config)
    sizes, tied = _read_config(folder)
    tokenizer = tokens.Pieces(tokens.load(source, folder, sizes["vocab"]).backend_tokenizer)
    tree = published.load_weights(folder, _shapes(sizes), "transformer", tied)
    if "lm_head" in tree:
        sizes["tables"] = 2
        tree["wte"]["weight"] = np.concatenate([tree["wte"]["weight"], tree["lm_head"]["weight"]])
    return Model(sizes, _params(tree), tokenizer)


def _read_config(folder: Path) -> tuple[dict[str, int], list[str]]:
    config = published.Config.of_model(folder, "gpt2")
    config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require(layer_norm_epsilon=1e-5, scale_attn_weights=True)
    config.require(scale_attn_by_inverse_layer_idx=False)
    sizes = {ours: config.size(theirs) for ours, theirs in _SIZES.items()}
    if sizes["width"] % sizes["heads"]:
        raise config.refusal("n_head", "that does not divide its n_embd")
    return sizes, ["wte", "lm_head"] * config.get("tie_word_embeddings")


def _shapes(sizes: dict[str, int]) -> published.Shapes:
    width = sizes["width"]
    block: published.Shapes = {"attn.bias": None, "attn.masked_bias": None}  # in older files
    block |= {f"ln_{n}.{part}": (width,) for n in (1, 2) for part in ("weight", "bias")}
    for name, (i, o) in _LINEARS.items():
        block |= {f"{name}.weight": (i * width, o * width), f"{name}.bias": (o * width,)}
    shapes = {f"h.{n}.{name}": block[name] for n in range(sizes["layers"]) for name in block}
    shapes |= {f"{name}.weight": (sizes["vocab"], width) for name in ("wte", "lm_head")}
    shapes["wpe.weight"] = (sizes["context"], width)
    return shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}


def _params(tree: dict[str, Any]) -> dict[str, Any]:
    def norm(layer: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"gain": layer["weight"], "bias": layer["bias"]}

    h, attn, mlp = tree["h"], tree["h"]["attn"], tree["h"]["mlp"]
    dense = {"qkv": attn["c_attn"], "out": attn["c_proj"], "up": mlp["c_fc"], "down": mlp["c_proj"]}
    blocks = {name: {"w": layer["weight"], "b": layer["bias"]} for name, layer in dense.items()}
    blocks |= {"norm1": norm(h["ln_1"]), "norm2": norm(h["ln_2"])}
    tables = {"tokens": tree["wte"]["weight"], "positions": tree["wpe"]["weight"]}
    return tables | {"blocks": blocks, "norm": norm(tree["ln_f"])}
