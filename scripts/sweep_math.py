"""Measures the error of each math function across all exponents, and prints a table of ulps."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hard import sweep


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", nargs="+", default=["native"], help="this machine must run each")
    parser.add_argument(
        "--each", type=int, default=4096, help="F32s of one sign and exponent; F64 gets an eighth"
    )
    parser.add_argument("--where", action="store_true", help="show the worst arguments too")
    options = parser.parse_args()
    libraries = [sweep.build(cpu) for cpu in options.cpu]
    print("| Function |", *(f"{T}, `{cpu}` |" for T in sweep.FORMATS for cpu in options.cpu))
    print("|---" * (1 + 2 * len(libraries)) + "|")
    worst = 0.0
    for name in sweep.REFERENCES:
        errors = [
            *sweep.worst_errors(libraries, name, "F32", options.each),
            *sweep.worst_errors(libraries, name, "F64", options.each // 8),
        ]
        cells = (f"{ulps:.2f}{f' at {at}' if options.where else ''} |" for ulps, at in errors)
        print(f"| `{name}` |", *cells, flush=True)
        worst = max(worst, *(ulps for ulps, _ in errors))
    return worst > sweep.PROMISED_ULPS


if __name__ == "__main__":
    sys.exit(main())
