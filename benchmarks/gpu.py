"""Time the `nano` and `gpt2` training steps on a GPU, beside eager PyTorch.

`build` needs the compiler and no GPU. `run` needs a GPU, NumPy and PyTorch, and no compiler. Both
engines multiply in BF16, with F32 weights and loss, and then all in F32, with no TF32. Each step is
waited for. The losses after three steps have to agree, or the run fails.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks/steps")]  # so that nothing need be installed

import workloads as W  # noqa: E402

import kina  # noqa: E402

NAMES = ("nano", "gpt2")
TOLERANCES = {16: 1e-2, 32: 1e-3}
"""Of the loss, by the bits of the products."""
RUNS = [(name, bits) for bits in TOLERANCES for name in NAMES]
SECONDS = 3


def build(folder, target):
    folder.mkdir(parents=True, exist_ok=True)
    for name, bits in RUNS:
        defines = [f"-D{key}={value}" for key, value in dict(W.SIZES[name], bits=bits).items()]
        options = ["--placement=device", "--export=train_step", *target]
        source, library = ROOT / "benchmarks/steps/gpt.kina", folder / f"{name}{bits}.so"
        kinac = [sys.executable, "-m", "kina.tools.kinac"]
        subprocess.run([*kinac, source, *defines, *options, "-o", library], check=True)


def on_kina(library, size):
    train, (p, tokens, targets) = kina.load(library).train_step, W.gpt(**size)
    zeros = W.tree_map(np.zeros_like, p)
    state = {"m": zeros, "v": zeros, "step": np.zeros((), np.int32)}
    arguments = kina.to_device((p, state, tokens, targets, np.float32(W.LR)))
    out = (*arguments[:2], kina.to_device(np.float32(0)))
    return lambda: float(kina.to_host(train(*arguments, out=out)[2]))


def on_pytorch(size, bits, device):
    import on_torch
    import torch

    on_torch.DEVICE = device
    on_torch.prepare = torch.autocast(device, torch.bfloat16, enabled=bits == 16)
    step = on_torch.gpt(size)
    return lambda: step().item()  # which waits for the optimizer too, as it is on the same stream


def measure(step):
    """The loss at the third step, and the median seconds of later ones."""
    loss = [step() for _ in range(3)][-1]
    times, until = [], time.perf_counter() + SECONDS
    while len(times) < 3 or time.perf_counter() < until:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return loss, statistics.median(times)


def compare(name, bits, library, size, device="cuda"):
    """Whether the engines agree."""
    ours, theirs = measure(on_kina(library, size)), measure(on_pytorch(size, bits, device))
    label = f"{name} in {bits} bits"
    for engine, (loss, seconds) in ("kina", ours), ("torch", theirs):
        print(f"{label:18}{engine:9}{seconds * 1e3:11.4f} ms/step  loss {loss:.5f}")
    agree = np.isclose(ours[0], theirs[0], rtol=TOLERANCES[bits])
    verdict = f"kina is {theirs[1] / ours[1]:.2f}x as fast as eager PyTorch"
    print(f"{label}: {verdict if agree else 'the engines disagree'}", flush=True)
    return agree


def run(folder):
    import torch

    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and a PyTorch that is built for CUDA")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    agreed = [
        compare(name, bits, folder / f"{name}{bits}.so", W.SIZES[name]) for name, bits in RUNS
    ]
    sys.exit(not all(agreed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path, help="of the libraries")
    parser.add_argument("--gpu-arch", default="sm_80")
    parser.add_argument("--cpu", default="native")
    args = parser.parse_args()
    target = [f"--gpu-arch={args.gpu_arch}", f"--cpu={args.cpu}"]
    try:
        build(args.folder, target) if args.action == "build" else run(args.folder)
    except kina.KinaError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
