"""Times a LoRA step beside PEFT, and ResNet-50 beside PyTorch, on the published weights.

Needs torch, transformers and peft, and Kina's extras `llama` and `vision`. Each engine is given its
best round, and the ratio is to the fastest way of running the peer.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import peers_at_best  # noqa: F401

# isort: split
import numpy as np
import peft
import torch
import transformers

import kina
from llama import adapters, finetune, model
from llama.architecture import MODULES
from llama.conversations import Example
from llama.flags import DEFAULT_MODEL, open_model
from vision import resnet

Engines = dict[str, Callable[[], object]]
RANK, RATE = 8, 1e-4


def lora(flags: argparse.Namespace) -> Engines:
    folder, sizes, _ = open_model(DEFAULT_MODEL)
    tokens = np.random.default_rng(0).integers(0, sizes.vocab, flags.tokens + 1, np.int32)
    example, rows = Example(tokens[:-1], tokens[1:]), torch.tensor(tokens).long()
    adapter = adapters.new(sizes, list(MODULES), RANK, 2 * RANK, seed=0)
    trainer = finetune.Trainer(model.load(folder, sizes, flags.bits), adapter)
    if flags.report:
        sys.exit(print(trainer.library.add_gradient.report(*trainer.arguments(example, 1))))

    def with_peft(dtype: torch.dtype) -> Callable[[], float]:
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_kernels=False
        )
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        peer = peft.get_peft_model(base, config)
        trained = [w for w in peer.parameters() if w.requires_grad]
        optimiser = torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)

        def step() -> float:
            logits = peer(rows[None, :-1], use_cache=False).logits[0].float()
            loss = torch.nn.functional.cross_entropy(logits, rows[1:])
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.step()
            return loss.item()

        return step

    peers = {"PEFT in F32": with_peft(torch.float32), "PEFT in BF16": with_peft(torch.bfloat16)}
    return {"Kina": lambda: trainer.step([example], RATE)} | peers


def resnet50(flags: argparse.Namespace) -> Engines:
    weights, logits = resnet.load(resnet.DEFAULT_MODEL).weights, kina.jit(resnet.SOURCE).logits
    pixels = np.random.default_rng(0).standard_normal((flags.batch, 224, 224, 3), np.float32)
    if flags.report:
        sys.exit(print(logits.report(weights, pixels)))

    def with_torch(layout: torch.memory_format) -> Callable[[], object]:
        peer = transformers.ResNetForImageClassification.from_pretrained(
            resnet.DEFAULT_MODEL, use_kernels=False
        )
        peer = peer.eval().to(memory_format=layout)
        images = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        return torch.inference_mode()(lambda: peer(images).logits)

    bound = logits.bind(weights)
    return {
        "Kina": lambda: bound(pixels),
        "PyTorch": with_torch(torch.contiguous_format),
        "PyTorch with channels last": with_torch(torch.channels_last),
    }


def best_seconds(run: Callable[[], object]) -> float:
    """The fastest of the calls that start within half a second."""
    time.sleep(0.1)  # The other engine's threads stop spinning.
    times = []
    while sum(times) < 0.5:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    workloads = {"lora": lora, "resnet": resnet50}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--tokens", type=int, default=512, help="of a LoRA step")
    parser.add_argument("--bits", type=int, default=16, help="of the Llama's weights")
    parser.add_argument("--batch", type=int, default=1, help="of ResNet-50")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--report", action="store_true", help="only print Kina's plan")
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    engines = workloads[flags.workload](flags)
    rounds = [{name: best_seconds(engines[name]) for name in engines} for _ in range(flags.rounds)]
    best = {name: min(times[name] for times in rounds) for name in engines}
    for name, seconds in best.items():
        print(f"{name}: {1000 * seconds:,.1f} ms")
    ours = best.pop("Kina")
    print(f"ratio {min(best.values()) / ours:.2f}")


if __name__ == "__main__":
    main()
