"""Measures the errors of first and second derivatives beside PyTorch's, and prints a table."""

import argparse
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hard import derivative_sweep as sweep


def spelled(ulps):
    if ulps < 1000:
        return f"{ulps:.1f}" if ulps < 10 else f"{ulps:.0f}"
    return "∞" if math.isinf(ulps) else f"{ulps:.0e}".replace("e+0", "e").replace("e+", "e")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=65536, help="numbers for each function")
    count = parser.parse_args().count
    print("| Function |", *(f"{T} |" for T in sweep.DTYPES), "Ordinary |")
    print("|---" * (2 + len(sweep.DTYPES)) + "|")
    passed = True
    for name in sweep.CASES:
        cells, ordinary = [], 0
        for T in sweep.DTYPES:
            errors = sweep.measure(name, T, count)
            ours, theirs, usual = (max(each) for each in zip(*errors, strict=True))
            cells.append(f"{spelled(ours)} ({spelled(theirs)}) |")
            ordinary = max(ordinary, usual)
            if usual > sweep.ordinary_limit(name, T) or any(
                order.kina > max(4, 2 * order.pytorch) for order in errors
            ):
                print(f"{name} in {T} is beyond its bound: {errors}", file=sys.stderr)
                passed = False
        print(f"| `{name}` |", *cells, f"{spelled(ordinary)} |", flush=True)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
