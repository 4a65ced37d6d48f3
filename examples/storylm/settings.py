"""From the flags of `train.py` to a new or a resumed run."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from common import command, corpus
from common.command import Refusal, count, note, whole
from common.text import Text, add_encoding_flag, python_help
from common.tokens import Characters
from storylm import checkpoint, stories
from storylm.checkpoint import Run
from storylm.model import Model, build

# The flags that decide the result, each with its type, default and meaning.
SETTINGS = {
    "layers": (count, 4, "transformer blocks"),
    "heads": (count, 4, "attention heads"),
    "width": (count, 128, "the size of an embedding"),
    "context": (count, 64, "tokens in an example"),
    "batch": (count, 12, "examples in a step, over all processes"),
    "steps": (count, 2000, "steps in all"),
    "warmup": (whole, 100, "steps in which the rate rises"),
    "rate": (command.amount, 1e-3, "the peak learning rate, which is 3e-5 with --from"),
    "seed": (command.seed, 0, "for the weights and the batches"),
    "precision": (str.lower, "f32", "of the products"),
}
_DEFAULTS: dict[str, Any] = {name: default for name, (_, default, _) in SETTINGS.items()}
_FINE_TUNING_RATE = 3e-5
_ARCHITECTURE = ["layers", "heads", "width"]


def parse_flags(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add, text = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    text("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    text("--stories", action="store_true", help="train on short stories made from a small grammar")
    add_encoding_flag(parser)
    add("--out", type=Path, metavar="DIR", help="default: a new folder, runs/1, runs/2 and so on")
    add("--from", dest="source", metavar="DIR", help="weights to fine-tune: a folder or hub name")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--save-every", type=count, default=200, metavar="STEPS", help="default: 200")
    add("--accumulate", type=count, default=1, metavar="N", help="take a batch in N parts")
    add("--validate", type=count, metavar="TOKENS", help="how many to score (default: all)")
    command.add_device_flag(parser)
    for name, (kind, default, meaning) in SETTINGS.items():
        choices = command.PRECISIONS if name == "precision" else None
        add(f"--{name}", type=kind, choices=choices, help=f"{meaning} (default: {default})")
    flags = parser.parse_args()
    if flags.resume and flags.out is None:
        parser.error("--resume needs the --out of the run")
    return flags


def prepare(flags: argparse.Namespace, ranks: int) -> tuple[Run, corpus.Tokens, corpus.Tokens]:
    """The run in the claimed folder `flags.out`, and its tokens for training and for validation."""
    if flags.text:
        text = Text(flags.text, flags.encoding)
    else:
        text = Text(stories.text() if flags.stories else python_help())
    given = {name: value for name in SETTINGS if (value := getattr(flags, name)) is not None}
    given["text"] = text.digest
    if flags.source is not None:
        given["from"] = flags.source.rstrip("/")

    path = flags.out / checkpoint.NAME
    if path.exists() and not flags.resume:
        raise Refusal(f"{path} exists: pass --resume to go on with it, or choose another --out")
    if flags.resume and not path.exists():
        note(f"{flags.out} has no checkpoint yet, so the run starts at step 0")
    start = _from_weights if "from" in given else partial(_from_nothing, text)
    run = _resumed(path, given) if path.exists() else start(given)

    if run.settings["batch"] % ranks:
        raise Refusal(f"{ranks} processes cannot share a --batch of {run.settings['batch']} evenly")
    if (share := run.settings["batch"] // ranks) % flags.accumulate:
        raise Refusal(f"--accumulate {flags.accumulate} does not divide {share} examples")
    tokens = corpus.split(text, run.model.tokenizer, least=(run.settings["context"] + 1, 2))
    if not run.model.params:
        init = build(["init"], "host", **run.model.sizes).init
        run.model.params = init(command.key_of(run.settings["seed"]))
    return run, *tokens


def _from_nothing(text: Text, given: dict[str, Any]) -> Run:
    settings = _DEFAULTS | given
    if settings["width"] % settings["heads"]:
        raise Refusal(f"--heads {settings['heads']} does not divide --width {settings['width']}")
    tokenizer = Characters(text)
    sizes = {name: settings[name] for name in [*_ARCHITECTURE, "context"]}
    return Run(Model(sizes | {"vocab": tokenizer.size}, {}, tokenizer), settings)


def _from_weights(given: dict[str, Any]) -> Run:
    model = checkpoint.open_model(source := given["from"])
    architecture = {name: model.sizes[name] for name in _ARCHITECTURE}
    context = min(_DEFAULTS["context"], model.sizes["context"])
    settings = _DEFAULTS | architecture | {"context": context, "rate": _FINE_TUNING_RATE} | given
    for name, size in architecture.items():
        if settings[name] != size:
            raise Refusal(f"{source} has --{name} {size}, not {settings[name]}")
    if settings["context"] > model.sizes["context"]:
        raise Refusal(f"{source} allows a --context of at most {model.sizes['context']}")
    return Run(model, settings)


def _resumed(path: Path, given: dict[str, Any]) -> Run:
    run = checkpoint.load(path)
    for name, value in given.items():
        if (saved := run.settings.get(name)) == value:
            continue
        if name == "rate":
            note(f"The peak rate changes from {saved} to {value}")
            run.settings["rate"] = value
            continue
        if name == "text":
            raise Refusal(f"{path} was trained on another text: pass the same --text or --stories")
        was = f"--{name} {saved}, not {value}" if saved is not None else f"no --{name}"
        raise Refusal(f"{path} was trained with {was}: leave the flag out, or choose another --out")
    note(f"Resuming at step {len(run.losses)}")
    return run
