"""What `config.json` says of a Llama, Mistral or Qwen2 model."""

import math
from pathlib import Path

import numpy as np

from common.published import Config, Shapes

# Each matrix of a layer: its name in `model.kina`, and its module in transformers.
_ATTENTION = {name: f"self_attn.{name}_proj" for name in "qkvo"}
MODULES = _ATTENTION | {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}
# These say how the model was trained or saved, or transformers gives them other names.
_HARMLESS = """*_token_id attention_dropout initializer_range is_llama_config max_window_layers
    pretraining_tp rope_scaling rope_theta transformers.js_* unsloth_* use_cache use_sliding_*"""


class Architecture:
    def __init__(self, folder: Path) -> None:
        config = Config.of_model(folder, *_FAMILIES)
        family = config.get("model_type")
        config.choice("architectures", [f"{_FAMILIES[family]}ForCausalLM"])
        config.choice("hidden_act", "silu", "swish")
        config.require(partial_rotary_factor=1, rope_interleaved=False, use_mrope=False)
        self.vocab, self.layers = config.size("vocab_size"), config.size("num_hidden_layers")
        width, hidden = config.size("hidden_size"), config.size("intermediate_size")
        heads, self.groups = config.size("num_attention_heads"), config.size("num_key_value_heads")
        if heads % self.groups:
            raise config.refusal("num_key_value_heads", "that does not divide num_attention_heads")
        if (head := config.size("head_dim", width // heads)) % 2:
            raise config.refusal("head_dim", f"rotary positions need an even size, and not {head}")
        # The outputs and inputs of each of `MODULES`.
        self.matrices = {"q": (heads * head, width), "o": (width, heads * head)}
        self.matrices |= dict.fromkeys("kv", (self.groups * head, width))
        self.matrices |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        self._biased = [*"qkv"] if family == "qwen2" else []
        for name, names in ("attention_bias", [*"qkvo"]), ("mlp_bias", ["gate", "up", "down"]):
            self._biased += names * config.choice(name, False, *[True] * (family == "llama"))
        self.is_tied, self.eps = config.get("tie_word_embeddings"), config.number("rms_norm_eps")
        self.frequencies, sharpness, self.context = _rotary(config, head)
        self.scale = sharpness / math.sqrt(head)  # of the attention's scores
        kinds = set(config.get("layer_types")) if family == "qwen2" else {"sliding_attention"}
        if len(kinds) > 1:
            raise config.refusal("max_window_layers", "a window must be in all layers or in none")
        # The positions that a query sees, or 0 for all that are before it.
        slides = family != "llama" and config.get("sliding_window") and "sliding_attention" in kinds
        self.window = config.size("sliding_window") if slides else 0
        config.refuse_unread(_HARMLESS)

    def shapes(self) -> Shapes:
        """The tensors as transformers names them, within `model`."""
        row = self.matrices["q"][1:]
        layer: Shapes = {f"{name}_layernorm.weight": row for name in ("input", "post_attention")}
        layer |= {f"{MODULES[name]}.weight": shape for name, shape in self.matrices.items()}
        layer |= {f"{MODULES[name]}.bias": self.matrices[name][:1] for name in self._biased}
        layer["self_attn.rotary_emb.inv_freq"] = None
        shapes = {f"layers.{n}.{k}": v for n in range(self.layers) for k, v in layer.items()}
        table = (self.vocab, *row)
        return shapes | {"embed_tokens.weight": table, "lm_head.weight": table, "norm.weight": row}


def _rotary(config: Config, head: int) -> tuple[np.ndarray, float, int]:
    """The frequencies, a factor for the scores, and the positions that the model has."""
    rope = Config(f"the rotary scaling of {config.where}", config.get("rope_parameters"))
    rope.require(partial_rotary_factor=1)
    base = rope.number("rope_theta")
    # "dynamic" changes nothing until a text is past the context.
    kind = rope.choice("rope_type", "default", "dynamic", "linear", "llama3", "yarn")
    factor = 1 if kind == "default" else rope.number("factor")
    context, pairs = config.size("max_position_embeddings"), np.arange(head // 2)
    frequencies, sharpness = base ** (-2 * pairs / head), 1.0
    slowed = float(kind == "linear")  # how far each frequency goes to `1 / factor` of itself
    if kind == "llama3":
        turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
        ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        slowed = np.interp(turns, ends, [1, 0])
    elif kind == "yarn":
        original = rope.size("original_max_position_embeddings", context)
        turns = np.array([rope.number("beta_fast", 32), rope.number("beta_slow", 1)])
        first, last = head / 2 * np.log(original / (2 * math.pi * turns)) / math.log(base)
        if rope.choice("truncate", True, False):
            first, last = math.floor(first), math.ceil(last)
        slowed = np.interp(pairs, [max(first, 0), min(last, head - 1)], [0, 1])
        sharpness = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1))) ** 2
        context = max(context, int(original * factor))
    rope.refuse_unread("type")
    return (frequencies * (1 - slowed + slowed / factor)).astype(np.float32), sharpness, context
