"""Runs this folder's cases on a real GPU, and then times two models beside PyTorch.

`build` runs the tests on the stand-in, and keeps their libraries, calls and results in a folder.
`run` makes the same calls through NVIDIA's driver. It needs only NumPy and PyTorch, and skips BF16
unless ml_dtypes is there. The calls are pickles, so run only a folder that you built.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT), str(ROOT / "tests")]  # so that nothing need be installed

import kina  # noqa: E402
from gpu import recording  # noqa: E402

CASES = ("kernels", "tiles", "attention", "op_table", "programs", "transformations")


def python(*arguments, **options):
    if status := subprocess.run([sys.executable, *arguments], cwd=ROOT, **options).returncode:
        sys.exit(status)


def build(folder, gpu_arch):
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty")
    folder.mkdir(parents=True, exist_ok=True)
    tests = [Path(__file__).resolve().with_name(f"test_{name}.py") for name in CASES]
    settings = {recording.FOLDER_VARIABLE: str(folder), recording.ARCHITECTURE_VARIABLE: gpu_arch}
    python("-m", "pytest", "-q", *tests, env=os.environ | settings)
    cpu = f"--cpu={recording.PORTABLE_CPU}"
    source = (ROOT / "examples/sgd_step.kina").read_text()
    (folder / "sgd.kina").write_text(source.replace("@host", "@device"))
    python("-m", "kina.tools.kinac", folder / "sgd.kina", cpu, "-o", folder / "sgd.so")
    python("benchmarks/gpu.py", "build", folder, cpu, f"--gpu-arch={gpu_arch}")


def share_with_pytorch(folder):
    """The arguments are still being written, on a stream that the default one does not wait for."""
    import torch

    step, w = kina.load(folder / "sgd.so").step, torch.randn(4, 8, device="cuda")
    g, lr = torch.zeros_like(w), torch.full((1, 1), 0.1, device="cuda")
    slow = torch.zeros(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        g += (slow @ slow)[:4, :8] + 3
        result = step(w, g, lr)
        shared = torch.from_dlpack(result)
        assert torch.equal(shared, w - lr * g), "a call did not wait for PyTorch's stream"
        shared.fill_(7)
    torch.cuda.synchronize()
    assert (kina.to_host(result) == 7).all(), "PyTorch got a copy"


def run(folder):
    kina.DeviceArray(kina.TensorType("F32", ()))  # with no GPU, say so once
    agreed, skipped, failures = recording.replay(folder)
    print(
        *failures,
        f"{agreed} calls agree, {len(failures)} differ, {skipped} skipped",
        sep="\n",
        flush=True,
    )
    if failures or not agreed:
        sys.exit(1)
    share_with_pytorch(folder)
    print("PyTorch shares tensors both ways", flush=True)
    python("benchmarks/gpu.py", "run", folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--gpu-arch", default="sm_80", help="of the tile kernels; name the GPU's own"
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    try:
        build(folder, args.gpu_arch) if args.action == "build" else run(folder)
    except kina.KinaError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
