"""What `config.json` says of a Llama, Mistral or Qwen2 model."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.published import CONFIG, Config

# Each matrix of a layer: its name in `model.kina`, and its module in transformers.
MODULES = {name: f"self_attn.{name}_proj" for name in "qkvo"}
MODULES |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}
# These say how the model was trained or saved, and not what it computes.
_HARMLESS = """_attn_implementation_autoset _name_or_path attention_dropout bos_token_id dtype
    eos_token_id initializer_range is_llama_config pad_token_id pretraining_tp torch_dtype
    transformers.js_config transformers_version unsloth_fixed unsloth_version use_cache"""


@dataclass
class Architecture:
    vocab: int
    width: int
    layers: int
    groups: int  # the heads of the keys and the values
    context: int
    matrices: dict[str, tuple[int, int]]  # the outputs and inputs of each of `MODULES`
    biased: list[str]  # those of them that have a bias
    is_tied: bool
    frequencies: np.ndarray  # of the rotary positions: one for each pair in a head
    eps: float
    scale: float  # of the attention's scores
    window: int  # the positions that a query sees, or 0 for all that are before it

    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The tensors as transformers names them, within `model`."""
        layer: dict[str, tuple[int, ...] | None] = {"self_attn.rotary_emb.inv_freq": None}
        layer |= {f"{name}_layernorm.weight": (self.width,) for name in ("input", "post_attention")}
        layer |= {f"{MODULES[name]}.weight": shape for name, shape in self.matrices.items()}
        layer |= {f"{MODULES[name]}.bias": self.matrices[name][:1] for name in self.biased}
        table = (self.vocab, self.width)
        shapes = {"embed_tokens.weight": table, "lm_head.weight": table, "norm.weight": table[1:]}
        return shapes | {f"layers.{n}.{k}": v for n in range(self.layers) for k, v in layer.items()}


def read(folder: Path) -> Architecture:
    config = Config.load(folder / CONFIG)
    family = config.choice("model_type", *_FAMILIES)
    config.choice("architectures", [f"{_FAMILIES[family]}ForCausalLM"])
    config.choice("hidden_act", "silu", "swish")
    config.choice("partial_rotary_factor", 1)
    for name in "rope_interleaved", "use_mrope":
        config.choice(name, False)
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    heads, layers = config.size("num_attention_heads"), config.size("num_hidden_layers")
    groups, head = (
        config.size("num_key_value_heads", heads),
        config.size("head_dim", width // heads),
    )
    if heads % groups:
        raise config.refusal("num_key_value_heads", "that does not divide num_attention_heads")
    if head % 2:
        raise config.refusal("head_dim", f"rotary positions need an even size, and not {head}")
    matrices = {"q": (heads * head, width), "o": (width, heads * head), "down": (width, hidden)}
    matrices |= dict.fromkeys("kv", (groups * head, width))
    matrices |= dict.fromkeys(["gate", "up"], (hidden, width))
    biased = [*"qkv"] if family == "qwen2" else []
    if config.choice("attention_bias", False, *[True] * (family == "llama")):
        biased += "qkvo"
    if config.choice("mlp_bias", False, *[True] * (family == "llama")):
        biased += ["gate", "up", "down"]
    frequencies, sharpness, context = _rotary(config, head)
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        layers=layers,
        groups=groups,
        context=context,
        matrices=matrices,
        biased=biased,
        is_tied=config.get("tie_word_embeddings", bool, False),
        frequencies=frequencies.astype(np.float32),
        eps=config.number("rms_norm_eps", 1e-6),
        scale=sharpness / math.sqrt(head),
        window=_window(config, family, layers),
    )
    config.refuse_unread(_HARMLESS)
    return architecture


def _window(config: Config, family: str, layers: int) -> int:
    if family == "llama":
        return 0
    # Null turns the window off, and no setting at all means the usual one.
    window = (
        0 if config.values.get("sliding_window", 1) is None else config.size("sliding_window", 4096)
    )
    if family == "mistral":
        return window
    window *= config.get("use_sliding_window", bool, False)
    first = config.get("max_window_layers", int, 28) if window else layers
    usual = ["full_attention" if n < first else "sliding_attention" for n in range(layers)]
    kinds = config.get("layer_types", list, usual)
    if kinds not in (["full_attention"] * layers, ["sliding_attention"] * layers):
        name = "layer_types" if config.values.get("layer_types") else "max_window_layers"
        raise config.refusal(name, "a window in only some of the layers is not supported")
    config.get("max_window_layers", int)
    return window if kinds[0] == "sliding_attention" else 0


def _rotary(config: Config, head: int) -> tuple[np.ndarray, float, int]:
    """The frequencies, a factor for the scores, and the positions that the model has."""
    # transformers 5 renamed the setting.
    name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = Config(f"{name} of {config.where}", config.get(name, dict, {}))
    base = rope.number("rope_theta", config.number("rope_theta", 10000))
    rope.values.setdefault("rope_type", rope.get("type", str))
    rope.choice("partial_rotary_factor", 1)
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
        if rope.get("truncate", bool, True):
            first, last = math.floor(first), math.ceil(last)
        slowed = np.interp(pairs, [max(first, 0), min(last, head - 1)], [0, 1])
        sharpness = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1))) ** 2
        context = max(context, int(original * factor))
    rope.refuse_unread()
    return frequencies * (1 - slowed + slowed / factor), sharpness, context
