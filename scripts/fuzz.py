"""Checks random programs, or mutated sources, for as long as asked, and prints counts."""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fuzz import binding, caches, differential, mutations

_PROGRAMS_IN_A_BUILD = 100
_TRIES_FROM_A_SEED = 300


def _programs(options, counts):
    target, seed = {"cpu": options.cpu, "placement": options.placement}, options.seed
    left, marks = options.count, options.placement == "host" and not options.fixed
    check = binding.check if options.bind else differential.check
    while left > 0:
        found = differential.generate(seed, _TRIES_FROM_A_SEED, marks)[:left]
        for start in range(0, len(found), _PROGRAMS_IN_A_BUILD):
            batch = found[start : start + _PROGRAMS_IN_A_BUILD]
            for failure in check(batch, counts, **target):
                if options.shrink and not options.bind:
                    origin = seed, _TRIES_FROM_A_SEED
                    failure = differential.shrink(failure, *origin, options.shrink, marks, **target)
                yield f"seed {seed}: {failure}"
        seed, left = seed + 1, left - len(found)


def _sources(options, counts):
    with tempfile.TemporaryDirectory() as folder:
        sources = islice(mutations.mutants(options.seed), options.count)
        yield from mutations.check(sources, counts, Path(folder))


def _caches(options, counts):
    seeds = range(options.seed, options.seed + options.count)
    for start in range(0, len(seeds), _PROGRAMS_IN_A_BUILD):
        batch = seeds[start : start + _PROGRAMS_IN_A_BUILD]
        counts["programs"] += len(batch)
        try:
            caches.check(batch)
        except AssertionError as error:
            yield "".join(traceback.format_exception_only(error))


def main():
    kinds = {"programs": _programs, "sources": _sources, "caches": _caches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds")
    parser.add_argument("--cpu", default="native", help="as for kinac; this machine must run it")
    parser.add_argument("--placement", default="host", help="as for kinac")
    parser.add_argument("--fixed", action="store_true", help="give no program run-time sizes")
    parser.add_argument("--bind", action="store_true", help="compare bound calls with unbound")
    parser.add_argument("--shrink", type=float, default=0, help="seconds to spend on each failure")
    options = parser.parse_args()
    faulthandler.enable()
    os.environ.setdefault("KINA_CHECKED", "1")
    counts, start = Counter(failures=0), time.monotonic()
    for failure in kinds[options.kind](options, counts):
        print(failure, end="\n\n", flush=True)
        counts["failures"] += 1
    for name, count in sorted(counts.items()):
        print(f"{count:8} {name}")
    print(f"{time.monotonic() - start:8.0f} seconds")
    return bool(counts["failures"])


if __name__ == "__main__":
    sys.exit(main())
