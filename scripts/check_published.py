"""Compares the Llama and ResNet examples with the transformers and PEFT libraries.

Needs torch, transformers and peft, and Kina's extras `llama` and `vision`.
"""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import numpy as np
import peft
import torch
import transformers
from PIL import Image

import kina
from common import command
from common.text import Text
from llama import adapters, architecture, conversations, finetune, model
from llama.flags import DEFAULT_MODEL, open_model
from vision import resnet

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
GREEDY_TOKENS, LORA_STEPS, LORA_RATE = 32, 10, 5e-4
PARAGRAPH = (
    "A lighthouse is a tower that shows a light to ships at night. For most of history, the light "
    "was a fire, and someone had to climb the stairs every few hours to feed it. Keepers lived at "
    "the foot of the tower with their families, often on a rock or a small island, and a boat "
    "brought them food and oil when the weather allowed. In the nineteenth century, engineers "
    "learned to surround the flame with rings of glass, which gathered its light into a narrow "
    "beam that could be seen from twenty miles away. Each lighthouse flashed in its own pattern, "
    "so that a sailor who counted the seconds between the flashes could find it on the chart, and "
    "know which part of the coast lay ahead. Today most ships find their position from satellites, "
    "and nearly all of the towers are automatic. Many of them are still lit, however, because a "
    "light needs no equipment on board, and it keeps working when the instruments fail."
)
_TINY = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = [
    ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 10, "head_dim": 16, "num_key_value_heads": 1}),
    ("qwen2", {"rope_parameters": _SCALED | {"rope_type": "yarn"}, "tie_word_embeddings": True}),
]


def report(subject: str, got: object, want: object, limit: float) -> bool:
    difference = np.abs(np.subtract(got, want)).max()
    print(f"{subject}: largest difference {difference:.2e}, limit {limit:.0e}", flush=True)
    return bool(difference <= limit)


def load_peer(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    ).eval()


@torch.no_grad()
def logits_of(peer: torch.nn.Module, tokens: list[int]) -> np.ndarray:
    return peer(torch.tensor([tokens])).logits[0].numpy()


def decoder_of(loaded: model.Model) -> model.Decoder:
    return model.Decoder(loaded, 512, model.Sampler(temperature=0))


def each_logits(decoder: model.Decoder, tokens: list[int], first: int = 1) -> np.ndarray:
    """The first tokens are read at once, and then each of the others through the cache."""
    return np.array([decoder.read(tokens[:n]).copy() for n in range(first, len(tokens) + 1)])


def check_chat(source: str) -> bool:
    folder, sizes, template = open_model(source)
    peer, decoder = load_peer(folder), decoder_of(model.load(folder, sizes, 32))
    tokens = template.raw(PARAGRAPH)[:128]
    got, want = each_logits(decoder, tokens, 100), logits_of(peer, tokens)[99:]
    passed = report("F32 logits", got, want, 1e-3)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    want = peer.generate(**asked, do_sample=False, max_new_tokens=GREEDY_TOKENS)[0].tolist()
    prompt = template.asking(QUESTION)
    reply = list(islice(decoder.generate(prompt), GREEDY_TOKENS))
    is_same, text = prompt + reply == want, "".join(template.pieces.stream(reply))
    print(f"{GREEDY_TOKENS} greedy tokens {'are the same' if is_same else 'differ'}: {text!r}")
    return passed and is_same


def round_as_q4_0(w: torch.Tensor) -> torch.Tensor:
    """llama.cpp's Q4_0: in each 32 weights, the one of largest size becomes -8 steps of an F16."""
    blocks = w.reshape(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    levels = (blocks * torch.where(step == 0, 0, 1 / step) + 8.5).floor().clamp(0, 15) - 8
    return (levels * step.half().float()).reshape(w.shape)


def check_bits(source: str) -> bool:
    folder, sizes, template = open_model(source)
    peer, tokens, passed = load_peer(folder), template.raw(PARAGRAPH), True

    def loss(logits: np.ndarray) -> float:
        return float(torch.nn.functional.cross_entropy(*map(torch.tensor, (logits, tokens[1:]))))

    exact = loss(logits_of(peer, tokens[:-1]))
    for w in peer.parameters():
        w.data = round_as_q4_0(w.data) if w.ndim == 2 else w.data
    rounded = loss(logits_of(peer, tokens[:-1]))
    for bits, name, want in (16, "F32", exact), (8, "F32", exact), (4, "Q4_0", rounded):
        got = loss(each_logits(decoder_of(model.load(folder, sizes, bits)), tokens[:-1]))
        excess = got / want - 1
        print(f"loss at {bits} bits: {got:.4f}, and {want:.4f} in {name}: {excess:+.2%}, limit 1%")
        passed &= (excess if bits == 4 else abs(excess)) <= 0.01
    return passed


def check_lora(source: str) -> bool:
    folder, sizes, template = open_model(source)
    asking = [{"role": "user", "content": "Tell me about lighthouses."}]
    replies = ({"role": "assistant", "content": sentence} for sentence in PARAGRAPH.split(". "))
    data = Text("\n".join(json.dumps([*asking, reply]) for reply in replies))
    batches = finetune.batches(conversations.read(data, template, 512), 2, seed=0)
    adapter = adapters.new(sizes, list(architecture.MODULES), rank=8, alpha=16, seed=0)
    with tempfile.TemporaryDirectory() as name:
        adapters.save(Path(name), adapter, source)
        peer = peft.PeftModel.from_pretrained(load_peer(folder), name, is_trainable=True)
    trainer = finetune.Trainer(model.load(folder, sizes, 16, "f32"), adapter)
    trained = [w for w in peer.parameters() if w.requires_grad]
    optimiser, got, want = torch.optim.AdamW(trained, LORA_RATE, weight_decay=0), [], []
    for batch in islice(batches, LORA_STEPS):
        got.append(trainer.step(batch, LORA_RATE))
        optimiser.zero_grad()
        logits = torch.cat([peer(torch.tensor(e.ids[None]).long()).logits[0] for e in batch])
        targets = torch.tensor(np.concatenate([e.targets for e in batch])).long()
        loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        want.append(loss.item())
        print(f"step {len(got)}: Kina {got[-1]:.6f}, PEFT {want[-1]:.6f}", flush=True)

    loaded, prompt = model.load(folder, sizes, 32), template.asking(asking)
    with tempfile.TemporaryDirectory() as name:
        peer.save_pretrained(name)
        adapters.load(Path(name), sizes).attach(loaded.weights["layers"])
    logits = decoder_of(loaded).read(prompt), logits_of(peer, prompt)[-1]
    return report("LoRA losses", got, want, 1e-3) & report("logits with PEFT's file", *logits, 1e-3)


def check_families(_: str) -> bool:
    """Tiny random models, since the published ones with these settings are large."""
    tokens, passed = list(range(99)), True
    torch.manual_seed(0)
    for family, settings in FAMILIES:
        sizes = _TINY | settings | {"max_position_embeddings": 128}
        config = transformers.AutoConfig.for_model(family, **sizes)
        peer = transformers.AutoModelForCausalLM.from_config(config).eval()
        for w in peer.parameters():
            w.data += 0.2 * torch.randn_like(w) * (w.ndim == 1)
        with tempfile.TemporaryDirectory() as name:
            peer.save_pretrained(name, max_shard_size="30KB")
            loaded = model.load(Path(name), architecture.Architecture(Path(name)), 32)
        got, want = decoder_of(loaded).read(tokens), logits_of(peer, tokens)[-1]
        passed &= report(f"logits of a tiny {family}", got, want, 1e-3)
    return passed


@torch.no_grad()
def check_resnet(_: str) -> bool:
    loaded = resnet.load(resnet.DEFAULT_MODEL)
    peer = transformers.ResNetForImageClassification.from_pretrained(
        resnet.DEFAULT_MODEL, use_kernels=False
    ).eval()
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(resnet.DEFAULT_MODEL)
    blotches = np.random.default_rng(0).integers(0, 256, (12, 17, 3), np.uint8)
    image = Image.fromarray(blotches).resize((501, 375))
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        image.save(file.name)
        pixels = loaded.pixels(resnet.open_image(Path(file.name)))
    got = kina.jit(resnet.SOURCE).logits(loaded.weights, pixels[None])
    want = peer(**processor(image, return_tensors="pt")).logits.numpy()
    return report("ResNet-50's logits", got, want, 1e-3)


CHECKS = {
    "chat": check_chat,
    "bits": check_bits,
    "lora": check_lora,
    "families": check_families,
    "resnet": check_resnet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS, help="default: all")
    parser.add_argument("--from", dest="source", default=DEFAULT_MODEL, help="the Llama to check")
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if failed := [name for name in flags.only if not CHECKS[name](flags.source)]:
        raise command.Refusal(f"Kina and its peers differ in {', '.join(failed)}")


if __name__ == "__main__":
    sys.exit(command.run(main))
