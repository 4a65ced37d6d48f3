"""Runs this folder's cases on a real GPU, and times two models beside PyTorch.

`build` runs the tests on the stand-in, keeps their libraries, calls and results in a folder, and
packs it. `run` makes the same calls through NVIDIA's driver. It needs only NumPy and PyTorch, and
skips BF16 unless ml_dtypes is there. The calls are pickles, so run only a folder that you built.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
if __name__ == "__main__":
    sys.path[:1] = [str(ROOT), str(ROOT / "tests")]  # so that nothing need be installed

import kina  # noqa: E402
from gpu import settings  # noqa: E402
from gpu.replay import replay  # noqa: E402

FIRST_CASES = ("tiles", "attention", "indices", "arrays", "programs", "kernels")
"""Tensor cores, TMA, barriers and whole programs, which are the likeliest to differ on a GPU."""
LAST_CASES = ("transformations", "random_programs", "op_table")
SECONDS_FOR_A_LIBRARY = 120


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, **options)


def files_of_cases():
    return [ROOT / f"tests/gpu/test_{name}.py" for name in (*FIRST_CASES, *LAST_CASES)]


def build(folder, gpu_arch):
    from sampling import EVERYTHING_VARIABLE  # It imports pytest, which `run` does without.

    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty")
    folder.mkdir(parents=True, exist_ok=True)
    start, cpu = time.monotonic(), f"--cpu={settings.PORTABLE_CPU}"
    variables = {
        settings.RECORDING_VARIABLE: str(folder),
        settings.ARCHITECTURE_VARIABLE: gpu_arch,
        EVERYTHING_VARIABLE: "1",
    }
    source = (ROOT / "examples/sgd_step.kina").read_text()
    (folder / "sgd.kina").write_text(source.replace("@host", "@device"))
    python("-m", "kina.tools.kinac", folder / "sgd.kina", cpu, "-o", folder / "sgd.so", check=True)
    python("benchmarks/gpu.py", "build", folder, cpu, f"--gpu-arch={gpu_arch}", check=True)
    python("-m", "pytest", "-q", *files_of_cases(), env=os.environ | variables, check=True)
    packed = Path(shutil.make_archive(folder, "xztar", folder.parent, folder.name))
    print(f"{packed}: {packed.stat().st_size / 1e6:.1f} MB, in {time.monotonic() - start:.0f} s")


def _with_a_deadline(work, *arguments):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, SECONDS_FOR_A_LIBRARY)
    return work(*arguments)


def apart(work, *arguments):
    """In a process of its own, since a kernel's fault ruins the context, and a kernel may hang."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_with_a_deadline, work, *arguments).result()


def check_apart(path, check=replay):
    try:
        return apart(check, path)
    except BrokenProcessPool:
        print(f"DIFFERS: {path.name}: it crashed or hung")
    except Exception as error:
        print(f"DIFFERS: {path.name}: {type(error).__name__}: {error}")
    return Counter(differ=1)


def share_with_pytorch(library):
    """The arguments are still being written, on a stream that the default one does not wait for."""
    import torch

    step, w = kina.load(library).step, torch.randn(4, 8, device="cuda")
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
    return Counter(agree=1)


def _checks(folder, with_pytorch):
    """Makes each in turn, the most telling first, and gives its name and its counts."""

    def libraries(cases):
        for path in sorted(path for name in cases for path in folder.glob(f"[0-9]*-{name}.so")):
            yield path.name, check_apart(path)

    yield from libraries(FIRST_CASES)
    if with_pytorch:
        yield "sharing with PyTorch", check_apart(folder / "sgd.so", share_with_pytorch)
        has_failed = python("benchmarks/gpu.py", "run", folder).returncode
        yield "the timed models", Counter(differ=1) if has_failed else Counter(agree=1)
    yield from libraries(LAST_CASES)


def _summary(counts):
    return f"{counts['agree']} agree, {counts['differ']} differ, {counts['skipped']} skipped"


def run(folder, with_pytorch=True):
    if not apart(kina.gpu_count):
        sys.exit("this needs an NVIDIA GPU and its driver")
    total, start = Counter(), time.monotonic()
    for name, counts in _checks(folder, with_pytorch):
        total += counts
        elapsed = f"{time.monotonic() - start:4.0f} s"
        print(f"{elapsed}  {name}: {_summary(counts)}; so far {total['differ']} differ", flush=True)
    print(f"In all, {_summary(total)}")
    return int(bool(total["differ"] or not total["agree"]))


def run_on_the_stand_in(folder):
    from gpu.driver import stand_in

    os.environ[settings.RECORDING_VARIABLE] = str(folder)  # where it finds the SIMT kernels
    stand_in()
    return run(folder, with_pytorch=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--gpu-arch", default="sm_80", help="of the tile kernels to build; name the GPU's own"
    )
    parser.add_argument("--stand-in", action="store_true", help="rehearse a run, with no GPU")
    args = parser.parse_args()
    folder = args.folder.resolve()
    if args.action == "run":
        return run_on_the_stand_in(folder) if args.stand_in else run(folder)
    try:
        return build(folder, args.gpu_arch)
    except subprocess.CalledProcessError as error:
        return error.returncode


if __name__ == "__main__":
    sys.exit(main())
