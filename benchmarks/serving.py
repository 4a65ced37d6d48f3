"""Times published architectures, brought in from PyTorch, beside the engines that they ship on.

    pip install '.[torch,gpt2]' onnxscript onnxruntime && pip install --no-deps openvino
    python benchmarks/serving.py [NAME...]

The weights are random and in F32. The engines take turns on all cores, their results must agree,
and each keeps its best round.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import peers_at_best  # noqa: F401

# isort: split
import numpy as np
import onnxruntime
import openvino
import torch
import transformers
from torch.export import Dim

import kina
import kina.torch

MINILM = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}
WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}
RESNET_18 = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}


class Model(torch.nn.Module):
    """An architecture of transformers, or a part of one, that gives only its first result."""

    def __init__(self, kind, part="", **sizes):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **sizes)
        self.part = transformers.AutoModel.from_config(config).get_submodule(part)

    def forward(self, *inputs):
        return self.part(*inputs)[0]


class Job(NamedTuple):
    model: Model
    calls: list[tuple[torch.Tensor, ...]]
    trains: bool = False


def sentences(rows, length):
    used = torch.randint(length // 2 + 1, length + 1, (rows, 1))
    return torch.randint(1000, 30000, (rows, length)), (torch.arange(length) < used).long()


def requests():
    lengths = np.random.default_rng(0).lognormal(3.3, 0.9, 40).clip(3, 512).astype(int).tolist()
    return list(map(sentences, [3, 1, 1, 2, 1, 1, 9, 1] * 5, lengths))


def images(count=1, size=224):
    return [(torch.randn(count, 3, size, size),)]


JOBS = {
    "sentences": lambda: Job(Model("bert", **MINILM), requests()),
    "minilm": lambda: Job(Model("bert", **MINILM), [sentences(1, 128)]),
    "vit": lambda: Job(Model("vit"), images()),
    "whisper": lambda: Job(
        Model("whisper", "encoder", **WHISPER_TINY), [(torch.randn(1, 80, 3000),)]
    ),
    "resnet50": lambda: Job(Model("resnet"), images()),
    "mobilenet": lambda: Job(Model("mobilenet_v2"), images()),
    "train_minilm": lambda: Job(Model("bert", **MINILM), [sentences(8, 128)], trains=True),
    "train_resnet18": lambda: Job(Model("resnet", **RESNET_18), images(8, 128), trains=True),
}


def calibrate(job):
    """Dropout is off, and batch norms have the input's statistics, so values keep their scale."""
    norms = [each for each in job.model.eval().modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        job.model(*job.calls[0])
    for norm in norms:
        norm.train(job.trains)


def serving_engines(job, folder):
    model, (first, *others), path = job.model, job.calls, str(folder / "model.onnx")
    sizes = {0: Dim("rows", max=64), 1: Dim("length", max=512)}
    dynamic = ((sizes,) * len(first),) if others else None
    exported = torch.export.export(model, first, dynamic_shapes=dynamic)
    kina.torch.convert(exported, folder)
    weights, _ = kina.load_tree(folder / "weights.safetensors")

    torch.onnx.export(exported, f=path, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return {
        "Kina": kina.jit(folder / "model.kina").forward.bind(weights),
        "ONNX Runtime": lambda *x: session.run(None, dict(zip(names, x, strict=True)))[0],
        "OpenVINO": lambda *x: compiled(x)[0],
        "PyTorch": torch.no_grad()(lambda *x: model(*map(torch.from_numpy, x)).numpy()),
    }


def training_engines(model):
    def stepping(module):
        def step(*inputs):
            model.zero_grad()
            result = module(*map(torch.from_numpy, inputs))
            result.backward(torch.arange(result.numel()).sin().view_as(result))
            return np.array([p.grad.norm() for p in model.parameters() if p.grad is not None])

        return step

    torch.compiler.reset()
    return {
        "Kina": stepping(torch.compile(model, backend="kina")),
        "PyTorch": stepping(model),
        "torch.compile": stepping(torch.compile(model)),
    }


def median_seconds(run, calls):
    time.sleep(0.3)  # The other engine's threads stop spinning.
    times = []
    while len(times) < 3 or sum(times) < 1:
        started = time.perf_counter()
        for inputs in calls:
            run(*inputs)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def best_seconds(job, folder, rounds):
    calibrate(job)
    engines = training_engines(job.model) if job.trains else serving_engines(job, folder)
    calls = [[x.numpy() for x in inputs] for inputs in job.calls]
    for inputs in calls:
        want = engines["PyTorch"](*inputs)
        for name, run in engines.items():
            if not np.linalg.norm(run(*inputs) - want) < 2e-3 * np.linalg.norm(want):
                raise SystemExit(f"{name} disagrees with PyTorch")
    times = [[median_seconds(run, calls) for run in engines.values()] for _ in range(rounds)]
    return dict(zip(engines, np.min(times, axis=0), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=JOBS, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(JOBS):
        parser.error(f"no job is named {', '.join(sorted(unknown))}")
    for name in flags.names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            best = best_seconds(JOBS[name](), Path(folder), flags.rounds)
        cells = ", ".join(f"{engine} {1000 * seconds:.3g} ms" for engine, seconds in best.items())
        ours = best.pop("Kina")
        print(f"{name}: {cells}; ratio {min(best.values()) / ours:.2f}", flush=True)


if __name__ == "__main__":
    main()
