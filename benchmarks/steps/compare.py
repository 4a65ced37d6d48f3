"""Time whole steps in Kina beside PyTorch, torch.compile and JAX.

Each engine runs alone in a process of its own, in turn, and keeps its best round. `first` is the
time to set up, compile and take one step, with Kina's cache empty. The figure after three steps has
to agree between engines, or the run fails.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
import peers_at_best  # noqa: F401

# isort: split
import numpy as np
from workloads import NAMES, SIZES

SECONDS = 2


def measure(engine, name):
    module = importlib.import_module("on_torch" if engine == "inductor" else f"on_{engine}")
    if engine == "inductor":
        module.prepare = module.torch.compile
    start = time.perf_counter()
    if name in SIZES:
        step = (module.decode if name == "decode" else module.gpt)(SIZES[name])
    else:
        step = getattr(module, name)()
    step()
    first = time.perf_counter() - start
    step()
    figure = float(np.asarray(step()).sum())
    times, until = [], time.perf_counter() + SECONDS
    while len(times) < 3 or time.perf_counter() < until:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"step": statistics.median(times), "first": first, "peak": peak, "figure": figure}


def run_alone(engine, name):
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, __file__, name, "--worker", engine],
            env={**os.environ, "KINA_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, engines, rounds):
    runs = {engine: [] for engine in engines}
    for engine in engines * rounds:
        runs[engine].append(run_alone(engine, name))
    best = {engine: min(results, key=lambda r: r["step"]) for engine, results in runs.items()}
    for engine, r in best.items():
        print(
            f"{name:7}{engine:9}{r['step'] * 1e3:11.4f} ms/step  first {r['first']:5.1f} s  "
            f"peak {r['peak']:5.0f} MB  figure {r['figure']:.5f}"
        )
    figures = [r["figure"] for r in best.values()]
    if not np.allclose(figures, figures[0], rtol=1e-3):
        sys.exit(f"{name}: the engines disagree")
    if "kina" in best and len(best) > 1:
        peer = min(set(best) - {"kina"}, key=lambda engine: best[engine]["step"])
        ratio = best[peer]["step"] / best["kina"]["step"]
        print(f"{name}: kina is {ratio:.2f}x as fast as the fastest peer ({peer})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--engines", default="kina,torch,inductor,jax")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if args.worker:
        print(json.dumps(measure(args.worker, args.names[0])))
        return
    for name in args.names:
        compare(name, args.engines.split(","), args.rounds)


if __name__ == "__main__":
    main()
