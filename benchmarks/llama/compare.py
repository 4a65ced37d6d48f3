"""Time Kina beside llama.cpp on a Llama of SmolLM2-135M's sizes, at equal bits for each weight.

`prompt` reads 128 tokens at once, `decode` makes 64 from an empty cache, and `deep` makes 64 after
1,900. `batch` makes 64 for each of eight conversations at once, which have from 0 to 224 so far. A
cache has room for 2,048, in a half type. The engines take turns, and each keeps its best round. The
weights are random, so this says nothing of values: those are for the tests.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
import peers_at_best  # noqa: F401

# isort: split
from workload import JOBS

WIDTHS = 32, 16, 8, 4
ENGINES = {"kina": "on_kina", "llama.cpp": "on_llama_cpp"}


def compare(bits, names, rounds, folder):
    engines = {name: importlib.import_module(ENGINES[name]).prepare(bits, folder) for name in names}
    results = [{name: run() for name, run in engines.items()} for _ in range(rounds)]
    for job in JOBS:
        best = {name: max(result[name][job] for result in results) for name in names}
        rates = "".join(f"{name:>12}{rate:6.0f} tokens/s" for name, rate in best.items())
        ratio = f"  ratio {best['kina'] / best['llama.cpp']:.2f}" if len(best) == 2 else ""
        print(f"{bits:2} bits {job:7}{rates}{ratio}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bits", nargs="*", type=int, default=WIDTHS, help=f"of {WIDTHS}")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    names = args.engines.split(",")
    if not set(args.bits) <= set(WIDTHS) or not set(names) <= set(ENGINES):
        parser.error(f"the widths are {WIDTHS}, and the engines are {' and '.join(ENGINES)}")
    with tempfile.TemporaryDirectory() as folder:
        for bits in args.bits:
            compare(bits, names, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
