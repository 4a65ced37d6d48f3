"""StoryLM on a tiny GPT-2, in each way that its weights are commonly saved."""

import json
import math

import numpy as np
import pytest
from kit import same
from safetensors.numpy import save_file
from sampling import long_case
from story_kit import SIZES, forward, log_softmax, saved, train_main
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

from storylm import checkpoint, sample

CONTEXT, WIDTH, VOCAB = SIZES["context"], SIZES["width"], SIZES["vocab"]


@pytest.fixture
def published(tmp_path):
    """A random model as the transformers library saves one, and its weights."""
    shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    linears = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name in "ln_f", "h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2":
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    for layer in 0, 1:
        for name, (i, o) in linears.items():
            shapes[f"h.{layer}.{name}.weight"] = (i * WIDTH, o * WIDTH)
            shapes[f"h.{layer}.{name}.bias"] = (o * WIDTH,)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file({f"transformer.{k}": w for k, w in weights.items()}, tmp_path / "model.safetensors")
    config = {
        "vocab_size": VOCAB,
        "n_positions": CONTEXT,
        "n_embd": WIDTH,
        "n_head": 2,
        "n_layer": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = ByteLevelBPETokenizer({piece: i for i, piece in enumerate(pieces)}, [])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path, weights


def gpt2_in_numpy(weights, tokens):
    def norm(x, name):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    n = len(tokens)
    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][:n]
    for h in "h.0", "h.1":
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = qkv.reshape(n, 3, 2, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(n), q @ k.mT / math.sqrt(q.shape[-1]), -np.inf)
        mixed = (np.exp(log_softmax(scores)) @ v).transpose(1, 0, 2).reshape(n, -1)
        x = x + linear(mixed, f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        gelu = u / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3)))
        x = x + linear(gelu, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ weights.get("lm_head.weight", weights["wte.weight"]).T


def test_published_weights_give_gpt2s_logits(published):
    folder, weights = published
    model = checkpoint.open_model(str(folder))
    tokens = model.tokenizer.encode("a 猫 is")
    np.testing.assert_allclose(forward(model, tokens), gpt2_in_numpy(weights, tokens), atol=1e-4)
    assert [*model.tokenizer.stream(tokens.tolist())] == ["a", " ", "", "", "猫", " ", "i", "s", ""]


def test_a_stream_ends_with_what_it_held_back(published):
    tokenizer = checkpoint.open_model(str(published[0])).tokenizer
    assert "".join(tokenizer.stream(tokenizer.encode("a 猫")[:-1].tolist())) == "a \ufffd"


def prefixed(prefix, weights):
    return {prefix + name: w for name, w in weights.items()}


def with_head(weights):
    return prefixed("transformer.", weights) | {"lm_head.weight": weights["wte.weight"]}


@pytest.mark.parametrize(
    "layout",
    [
        dict,
        with_head,
        lambda w: {name: x for name, x in with_head(w).items() if "wte" not in name},
        lambda w: prefixed("_orig_mod.", with_head(w)),
        lambda w: prefixed("module._orig_mod.", with_head(w)),
        lambda w: w | {f"h.{n}.attn.bias": np.tri(CONTEXT, dtype=bool) for n in (0, 1)},
    ],
)
@pytest.mark.parametrize("shards", [1, 3])
def test_every_layout_gives_the_same_model(published, layout, shards):
    folder, weights = published
    want = checkpoint.open_model(str(folder))
    (folder / "model.safetensors").unlink()
    tensors = layout(weights)
    files = [f"model-{n}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    got = checkpoint.open_model(str(folder))
    assert got.sizes == want.sizes
    same(got.params, want.params)


def test_a_head_that_differs_from_the_embeddings_is_used(published):
    folder, weights = published
    weights["lm_head.weight"] = weights["wte.weight"][::-1].copy()
    save_file(weights, folder / "model.safetensors")
    model = checkpoint.open_model(str(folder))
    tokens = model.tokenizer.encode("a 猫 is")
    np.testing.assert_allclose(forward(model, tokens), gpt2_in_numpy(weights, tokens), atol=1e-4)


@long_case
def test_a_fine_tuned_run_stands_alone(published, text, call):
    folder, weights = published
    flags = ["--text", text, "--batch=4", "--steps=300", "--warmup=5", "--rate=0.02"]
    status, output, _ = call(train_main, "--from", folder, "--out", folder / "run", *flags)
    assert status == 0 and float(output.split()[-1]) < 1
    # Training started from the published weights.
    tuned = saved(folder / "run")["params"]["positions"]
    assert np.corrcoef(tuned.ravel(), weights["wpe.weight"].ravel())[0, 1] > 0.3
    (folder / "tokenizer.json").unlink()
    _, output, _ = call(sample.main, "--from", folder / "run", "--prompt=is op", "--argmax")
    assert output.startswith("is open.\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation_function": "relu"}, "activation_function = 'relu'"),
        ({"n_layer": 1}, "has the tensor h.1."),
        ({"n_layer": 3}, "needs h.2."),
        ({"n_positions": 9}, "wpe.weight of shape [9, 16]"),
        ({"tie_word_embeddings": False}, "needs lm_head.weight"),
        ({"n_head": None}, "n_head"),
        ({"vocab_size": 100}, "257 tokens"),
    ],
)
def test_another_architecture_is_refused(published, call, change, message):
    path = published[0] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, _, errors = call(sample.main, "--from", published[0])
    assert status == 1 and message in errors
