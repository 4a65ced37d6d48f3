"""Continues a prompt with a trained StoryLM, or with GPT-2."""

import argparse
import sys
from itertools import chain, islice
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import command
from common.text import typed
from common.tokens import show
from storylm.checkpoint import open_model

TEMPERATURE = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--from", dest="source", required=True, metavar="DIR", help="a folder, or a hub name")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    command.add_sampling_flags(parser)
    command.add_device_flag(parser)
    parser.set_defaults(tokens=500, temperature=TEMPERATURE, top_k=0)
    flags = parser.parse_args()
    prompt, model = typed(flags.prompt), open_model(flags.source)
    tokens = model.generate(
        model.tokenizer.encode(prompt), flags.temperature, flags.top_k, flags.seed, flags.placement
    )
    show(chain([prompt], model.tokenizer.stream(islice(tokens, flags.tokens))))


if __name__ == "__main__":
    sys.exit(command.start(main))
