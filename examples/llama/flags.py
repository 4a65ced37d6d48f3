"""The flags that choose a model, which the commands of this folder share."""

import argparse
from pathlib import Path

from common import published
from llama import architecture, template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add, about = parser.add_argument, f"a hub name or a folder (default: {DEFAULT_MODEL})"
    add("--from", dest="source", default=DEFAULT_MODEL, metavar="MODEL", help=about)
    add("--bits", type=int, choices=[32, 16, 8, 4], default=16, help="of a weight (default: 16)")
    add("--adapter", type=Path, metavar="DIR", help="a LoRA adapter in PEFT's format")


def open_model(source: str) -> tuple[Path, architecture.Architecture, template.Template]:
    """All but the weights, which take longest, so that other faults are reported first."""
    folder = published.fetch(source, template.FILES, architecture.read, "llama")
    sizes = architecture.read(folder)
    return folder, sizes, template.Template(folder, sizes.vocab)
