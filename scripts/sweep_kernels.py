"""Compares random products, convolutions or attentions with NumPy, in the checked build."""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from backend import random_attentions, random_contractions, random_layers

# Each takes a seed, a count and a processor, and gives the failures of one build.
_KINDS = {
    "products": partial(random_contractions.failures, random_contractions.product),
    "convolutions": partial(random_contractions.failures, random_contractions.convolution),
    "layers": partial(random_contractions.failures, random_layers.layers),
    "gradients": partial(random_contractions.failures, random_layers.gradients),
    "attentions": random_attentions.failures,
}
_CASES_IN_A_BUILD = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=_KINDS)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=100, help="that of the first build")
    parser.add_argument("--cpu", default="native", help="as for kinac; this machine must run it")
    options = parser.parse_args()
    os.environ["KINA_CHECKED"] = "1"
    failures, start = 0, time.monotonic()
    for seed, done in enumerate(range(0, options.count, _CASES_IN_A_BUILD), options.seed):
        count = min(_CASES_IN_A_BUILD, options.count - done)
        for failure in _KINDS[options.kind](seed, count, options.cpu):
            print(failure, end="\n\n", flush=True)
            failures += 1
    seconds = time.monotonic() - start
    print(f"{failures} of {options.count} {options.kind} failed, in {seconds:.0f} seconds")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
