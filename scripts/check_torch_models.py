"""Converts models of transformers, and compares them with PyTorch.

    python scripts/check_torch_models.py [NAME...] [--dynamic]
    python scripts/check_torch_models.py --published [NAME...]

The first takes tiny models with random weights, and compares their results and the gradients of
all their parameters. The second downloads published ones, and also times converting and building.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers

import kina
import kina.torch
from kina.runtime.trees import Structure
from kina.torch.weights import Tree

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"intermediate_size": 48, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
IMAGE = TEXT | {"image_size": 32, "patch_size": 8}
PAIR = {"d_model": 32, "vocab_size": 99, "use_cache": False, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
STAGES = {"depths": [2, 1], "hidden_sizes": [8, 16]}
GRADIENT = """import "model.kina" as model in
let both = fn(weights, inputs, seed) {{
  let f = fn(parameters) {{ model.forward({{..weights, parameters}}, {}) }} in
  handle f(weights.parameters) with reverseMode(seed)
}} in"""


def text(rows=2, length=9, words=99):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, words, (rows, length)), "attention_mask": mask}


def pixels(size=32, rows=2):
    return {"pixel_values": torch.randn(rows, 3, size, size)}


def speech(frames=20, bins=8):
    return {
        "input_features": torch.randn(1, bins, frames),
        "decoder_input_ids": text(1)["input_ids"],
    }


TINY = {
    "albert": (TEXT | {"embedding_size": 16}, text),
    "roberta": (TEXT, text),
    "distilbert": (TEXT | {"hidden_dim": 48}, text),
    "mpnet": (TEXT, text),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
    "modernbert": (TEXT | {"local_attention": 4}, text),
    "mistral": (DECODER | {"sliding_window": 4}, text),
    "gemma2": (DECODER, text),
    "phi": (DECODER, text),
    "gpt_neox": (TEXT | {"use_cache": False}, text),
    "gptj": (TEXT | {"rotary_dim": 4, "use_cache": False}, text),
    "opt": (TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "use_cache": False}, text),
    "bloom": (TEXT | {"use_cache": False}, text),
    "bart": (PAIR, lambda: text() | {"decoder_input_ids": text()["input_ids"]}),
    "whisper": (PAIR | {"num_mel_bins": 8, "max_source_positions": 10}, speech),
    "dinov2": (IMAGE, lambda: pixels(48)),
    "clip_vision_model": (IMAGE, pixels),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        pixels,
    ),
    "convnext": (STAGES | {"num_stages": 2}, pixels),
    "regnet": (STAGES | {"embedding_size": 8, "groups_width": 4}, pixels),
    "mobilenet_v1": ({"depth_multiplier": 0.125}, pixels),
    "poolformer": (STAGES | {"num_encoder_blocks": 2}, pixels),
    "segformer": (STAGES | {"num_encoder_blocks": 2, "sr_ratios": [2, 1]}, pixels),
}
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": lambda: text(2, 32, 30000),
    "openai/whisper-tiny": lambda: speech(3000, 80),
    "google/vit-base-patch16-224": lambda: pixels(224, 1),
    "microsoft/resnet-50": lambda: pixels(224, 1),
}


class First(torch.nn.Module):
    """The first result of a model, which takes its inputs by position."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def error_of(got, want):
    """As a part of the largest element."""
    got, want = (np.concatenate([x.ravel() for x in Structure(t).leaves]) for t in (got, want))
    return np.abs(got - want).max() / np.abs(want).max()


def check_tiny(kind, folder, dynamic):
    settings, make_inputs = TINY[kind]
    given = make_inputs()
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    model, inputs = First(model, list(given)).eval(), tuple(given.values())
    for parameter in model.requires_grad_().parameters():  # so that no bias is 0, and no gain is 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    axes = dict.fromkeys([0, 1] if "input_ids" in given else [0], torch.export.Dim.AUTO)
    shapes = ((axes,) * len(inputs),) if dynamic else None
    kina.torch.convert(torch.export.export(model, inputs, dynamic_shapes=shapes), folder)
    weights = kina.load_tree(folder / "weights.safetensors")[0]
    if dynamic:
        inputs = tuple((text(3, 7) if make_inputs is text else make_inputs()).values())
        got = kina.compile(folder / "model.kina").forward(weights, *inputs)
        error = error_of(got, model(*inputs).detach().numpy())
        return f"result {error:.1e}", error < 1e-4
    (y := model(*inputs)).backward(seed := torch.randn_like(y))
    gradients = {n: 0 * p if p.grad is None else p.grad for n, p in model.named_parameters()}
    source = folder / "gradient.kina"
    source.write_text(GRADIENT.format(", ".join(f"inputs.{name}" for name in given)))
    got = kina.jit(source).both(weights, given, seed)
    errors = error_of(got[0], y.detach().numpy()), error_of(got[1], Tree("", gradients).values())
    return "result {:.1e}, gradient {:.1e}".format(*errors), errors[0] < 1e-4 and errors[1] < 1e-3


def check_published(name, folder):
    given, model = PUBLISHED[name](), transformers.AutoModel.from_pretrained(name)
    model.config.use_cache = False
    model, inputs = First(model, list(given)).eval(), tuple(given.values())
    exported, start = torch.export.export(model, inputs), (time.perf_counter(), sum(os.times()[:4]))
    kina.torch.convert(exported, folder)
    forward = kina.compile(folder / "model.kina").forward
    seconds = time.perf_counter() - start[0], sum(os.times()[:4]) - start[1]
    got = forward(kina.load_tree(folder / "weights.safetensors")[0], *inputs)
    with torch.no_grad():
        error = error_of(got, model(*inputs).numpy())
    return "result {:.1e}, {:.1f} s, {:.1f} s of CPU".format(error, *seconds), error < 1e-4


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--dynamic", action="store_true", help="with run-time sizes, results only")
    parser.add_argument("--keep", type=Path, help="a folder for the converted models")
    arguments, failures = parser.parse_args(), 0
    for name in arguments.names or (PUBLISHED if arguments.published else TINY):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as temporary:
            folder = (arguments.keep or Path(temporary)) / name
            try:
                if arguments.published:
                    report, passed = check_published(name, folder)
                else:
                    report, passed = check_tiny(name, folder, arguments.dynamic)
            except Exception:
                report, passed = traceback.format_exc(limit=-2)[-1500:], False
            if passed:
                report += f", {(folder / 'model.kina').read_text().count(chr(10))} lines"
        print(f"{'ok' if passed else 'FAILED':7}{name}: {report}", flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
