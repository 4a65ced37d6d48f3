"""Tiny Llamas as transformers saves them, and their arithmetic in NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from story_kit import log_softmax
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

from llama import architecture

END = 256
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}
# All that differs from the above: biases, a head of its own, a window and scaled positions.
QWEN = LLAMA | {
    "model_type": "qwen2",
    "tie_word_embeddings": False,
    "head_dim": 8,
    "use_sliding_window": True,
    "sliding_window": 20,
    "max_window_layers": 0,
    "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100},
}


def publish(folder, config):
    """Writes a random model in two BF16 shards. Gives its weights in F64."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    rng, weights = np.random.default_rng(0), {}
    for name, shape in architecture.Architecture(folder).shapes().items():
        if shape and not (name == "lm_head.weight" and config["tie_word_embeddings"]):
            w = rng.normal("norm" in name, 0.15, shape).astype(ml_dtypes.bfloat16)
            weights[name if name == "lm_head.weight" else f"model.{name}"] = w
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = ByteLevelBPETokenizer({piece: n for n, piece in enumerate(alphabet)}, [])
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {name: w.astype(np.float64) for name, w in weights.items()}


def logits_in_numpy(config, weights, tokens):
    n, head = len(tokens), config.get("head_dim", 16)
    rope = config.get("rope_parameters", {"factor": 1, "rope_theta": 10000})
    angles = np.outer(range(n), rope["rope_theta"] ** (-np.arange(0, head, 2) / head))
    seen = np.tri(n) - np.tri(n, k=-config.get("sliding_window", n))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)

    def heads(x):
        x = x.reshape(n, -1, head).swapaxes(0, 1)
        return x.repeat(4 // len(x), 0)

    def turn(x):
        z = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * np.exp(1j * angles / rope["factor"])
        return np.concatenate([z.real, z.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in "model.layers.0", "model.layers.1":
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}.self_attn.{name}")) for name in "qkv")
        scores = np.where(seen, turn(q) @ turn(k).mT / np.sqrt(head), -np.inf)
        mixed = (np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(n, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate"), linear(h, f"{layer}.mlp.up")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
    table = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return norm(x, "model.norm") @ table.T


def greedy_in_numpy(config, weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_in_numpy(config, weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
