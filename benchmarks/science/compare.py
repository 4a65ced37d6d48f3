"""Time derivatives and linear algebra beside JAX, on one core and in F64.

It prints the best call's processor time, and fails if the results differ or Kina is below 0.9 of
JAX's speed.
"""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(KINA_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", JAX_PLATFORMS="cpu")

import peers_at_best  # noqa: F401

# isort: split
import jax
import numpy as np
from problems import PROBLEMS

import kina

HERE = Path(__file__).parent
LEAST_RATIO = 0.9


def best_milliseconds(*calls, seconds=0.8):
    """Of each. They take turns, so that a busy moment costs them alike."""
    best, deadline, rounds = [np.inf] * len(calls), time.process_time() + seconds, 0
    while rounds < 2 or time.process_time() < deadline:
        rounds += 1
        for number, call in enumerate(calls):
            for _ in range(3):
                start = time.process_time()
                call()
                best[number] = min(best[number], 1e3 * (time.process_time() - start))
    return best


def agree(got, wanted):
    pairs = zip(jax.tree.leaves(got), map(np.asarray, jax.tree.leaves(wanted)), strict=True)
    return all(np.abs(a - b).max() <= 1e-8 * np.abs(b).max() for a, b in pairs)


def measure(name):
    file, function, make = PROBLEMS[name]
    reference, arguments = make(np.random.default_rng(0))
    static = [n for n, each in enumerate(arguments) if isinstance(each, int | str)]
    placed = [each if n in static else jax.device_put(each) for n, each in enumerate(arguments)]
    by_kina = getattr(kina.jit(HERE / file), function)
    by_jax = jax.jit(reference, static_argnums=static)
    if not agree(by_kina(*arguments), by_jax(*placed)):
        print(f"| `{name}` | The results differ | | |")
        return False
    ours, theirs = best_milliseconds(
        lambda: by_kina(*arguments), lambda: jax.block_until_ready(by_jax(*placed))
    )
    print(f"| `{name}` | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)
    return theirs / ours >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    names = parser.parse_args().names or PROBLEMS
    if unknown := [name for name in names if name not in PROBLEMS]:
        parser.error(f"no such problem: {', '.join(unknown)}")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before JAX starts its threads
    print("| Problem | Kina, ms | JAX, ms | Ratio |\n|---|---|---|---|")
    return sum(not measure(name) for name in names) > 0


if __name__ == "__main__":
    sys.exit(main())
