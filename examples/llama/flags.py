"""The flags that choose a model, which the commands of this folder share."""

import argparse
from pathlib import Path

from common import published, tokens
from llama.architecture import Architecture
from llama.template import GENERATION, Template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add, about = parser.add_argument, f"a hub name or a folder (default: {DEFAULT_MODEL})"
    add("--from", dest="source", default=DEFAULT_MODEL, metavar="MODEL", help=about)
    add("--bits", type=int, choices=[32, 16, 8, 4], default=16, help="of a weight (default: 16)")
    add("--adapter", type=Path, metavar="DIR", help="a LoRA adapter in PEFT's format")


def open_model(source: str, adapter: Path | None = None) -> tuple[Path, Architecture, Template]:
    """All but the weights, which take longest, so that other faults are reported first."""
    folder = published.fetch(source, [*tokens.FILES, GENERATION], Architecture)
    sizes = Architecture(folder)
    return folder, sizes, Template(tokens.load(source, folder, sizes.vocab, adapter), folder)
