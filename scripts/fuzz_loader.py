"""Loads mutated safetensors files with the C loader, under the address and undefined sanitizers."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import loader_kit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="kina-fuzz-"))
    loader_kit.build(folder)
    try:
        print(loader_kit.fuzz(folder, options.seed, options.count), end="")
    except AssertionError as fault:
        sys.exit(f"{fault}\nthe last file was {folder / 'mutant'}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
