"""What the examples' commands share: checked flags, a progress bar, and errors as one line."""

import argparse
import importlib
import io
import os
import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import ModuleType
from typing import cast

import numpy as np

import kina

Advance = Callable[[float, int], None]


class Refusal(Exception):
    """A fault in what the user gave or asked for."""


@contextmanager
def refusing(failure: str) -> Generator[None]:
    """For a library whose errors have no common base, and that is given the user's files."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{failure}: {' '.join(str(error).split())}") from None


def start(main: Callable[[], None]) -> int:
    """`run`, for a command that has the process to itself."""
    # transformers would take seconds to import PyTorch, or else say that it is missing.
    cast(dict[str, object], sys.modules)["torch"] = None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TQDM_DELAY", "1")  # The hub's files that are on disk need no bar.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")
    return run(main)


def run(main: Callable[[], None]) -> int:
    """Gives the exit status of `main`."""
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        note("\ninterrupted")
        return 130
    except (Refusal, kina.KinaError, MemoryError, OSError) as error:
        report(error)
        return 1
    return 0


def report(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename:
        return note(f"error: {error.filename}: {error.strerror}")
    note(str(error) if isinstance(error, kina.CompileError) else f"error: {error}")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(done: int, steps: int, shown: bool = True, delay: float = 0) -> Generator[Advance]:
    """Gives the function to call with each step's loss and its count of tokens."""
    started, total = time.perf_counter(), 0
    with optional("tqdm", "examples").tqdm(
        initial=done,
        total=steps,
        disable=not shown,
        delay=delay,
        mininterval=0.1 if sys.stderr.isatty() else 10,
        bar_format="{l_bar}{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]",
    ) as bar:

        def advance(loss: float, tokens: int) -> None:
            nonlocal total
            total += tokens
            speed = total / (time.perf_counter() - started)
            bar.set_postfix_str(f"{speed:,.0f} tokens/s, loss {loss:.3f}", refresh=False)
            bar.update()

        yield advance


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(f"this needs {module}: in the checkout, pip install '.[{extra}]'") from None


def within(kind: type[int | float], least: float, most: float) -> Callable[[str], float]:
    def number(word: str) -> float:
        if not least <= kind(word) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but is {word}")
        return kind(word)

    number.__name__ = kind.__name__  # for the message of argparse
    return number


whole, count, seed = within(int, 0, 2**31 - 1), within(int, 1, 2**31 - 1), within(int, 0, 2**64 - 1)
amount, positive = within(float, 0, 1e30), within(float, 1e-30, 1e30)
PRECISIONS = ["f32", "bf16"]


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    add, about = parser.add_argument, "run on an NVIDIA GPU"
    add("--device", dest="placement", action="store_const", const="device", help=about)
    parser.set_defaults(placement="host")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Those that are not given are None, but for the seed."""
    add, heat = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--tokens", type=whole, help="the most to write")
    heat("--temperature", type=amount, help="divides the logits, so higher is more varied")
    heat("--argmax", dest="temperature", action="store_const", const=0.0, help="temperature 0")
    add("--top-k", type=whole, metavar="K", help="choose among the K likeliest tokens; 0 is all")
    add("--seed", type=seed, default=0, help="default: 0")


def key_of(seed: int) -> np.ndarray:
    return np.array(divmod(seed, 2**32), np.uint32)
