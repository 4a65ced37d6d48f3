"""What the examples' commands share: checked flags, a progress bar, and errors as one line."""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

import kina


class Refusal(Exception):
    """A fault in what the user gave or asked for."""


def run(main: Callable[[], None]) -> int:
    """Gives the exit status of `main`."""
    sys.stdout.reconfigure(errors="replace")
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        note("\ninterrupted")
        return 130
    except kina.CompileError as error:
        note(str(error))
        return 1
    except (Refusal, kina.KinaError, MemoryError, OSError) as error:
        report(error)
        return 1
    return 0


def report(error: Exception) -> None:
    is_of_a_file = isinstance(error, OSError) and error.filename
    note(f"error: {error.filename}: {error.strerror}" if is_of_a_file else f"error: {error}")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(
    done: int, steps: int, shown: bool = True, delay: float = 0
) -> Iterator[Callable[[float, int], None]]:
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


def whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def whole_number(word: str) -> int:
        if not least <= int(word) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but is {word}")
        return int(word)

    whole_number.__name__ = "whole number"  # for the message of argparse
    return whole_number


def amount(word: str) -> float:
    if not 0 <= float(word) <= 1e30:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1e30, but is {word}")
    return float(word)


def fraction(word: str) -> float:
    if not 0 < float(word) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, but is {word}")
    return float(word)


def precision(word: str) -> str:
    if word.lower() not in ("f32", "bf16"):
        raise argparse.ArgumentTypeError(f"must be f32 or bf16, but is {word}")
    return word.lower()


seed = whole(0, 2**64 - 1)


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        dest="placement",
        action="store_const",
        const="device",
        default="host",
        help="run on an NVIDIA GPU",
    )


def add_sampling_flags(parser: argparse.ArgumentParser, tokens: int) -> None:
    """A `temperature` or a `top_k` that is not given is None."""
    add, heat = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--tokens", type=whole(0), default=tokens, help=f"the most to write (default: {tokens})")
    heat("--temperature", type=amount, help="divides the logits, so higher is more varied")
    heat("--argmax", dest="temperature", action="store_const", const=0.0, help="temperature 0")
    add("--top-k", type=whole(0), metavar="K", help="choose among the K likeliest tokens; 0 is all")
    add("--seed", type=seed, default=0, help="default: 0")


def key_of(seed: int) -> np.ndarray:
    return np.array(divmod(seed, 2**32), np.uint32)
