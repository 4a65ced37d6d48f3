"""Instructions that move bits between one thread's registers."""

import numpy as np

from gpu.ptx.instructions.table import runs, sources
from gpu.ptx.types import DTYPES


def gather(threads, names, type):
    """The registers side by side, as a row for each thread."""
    return np.stack([threads.read(name, type) for name in names], 1)


def scatter(threads, names, rows):
    for name, column in zip(names, rows.T, strict=True):
        threads.write(name, column)


@runs("mov")
def _move(threads, i):
    """A vector on either side stands for the parts of the other side, the lowest first."""
    (target, source), size = i.operands, DTYPES[i.type].itemsize
    if isinstance(source, tuple):
        parts = gather(threads, source, f"b{8 * size // len(source)}")
        threads.write(target, parts.view(f"u{size}").ravel())
    elif isinstance(target, tuple):
        parts = threads.read(source, i.type).view(f"u{size // len(target)}")
        scatter(threads, target, parts.reshape(-1, len(target)))
    else:
        threads.write(target, threads.read(source, i.type))


@runs("cvta", "to global shared")
def _convert_address(threads, i):
    """Here an address is the same number in every space."""
    threads.write(i.operands[0], *sources(threads, i))


@runs("selp")
def _select(threads, i):
    target, *choices, condition = i.operands
    on_true, on_false = (threads.read(name, i.type) for name in choices)
    threads.write(target, np.where(threads.read(condition, "pred"), on_true, on_false))


@runs("prmt")
def _permute_bytes(threads, i):
    """Each digit of the selector picks one of eight bytes, or with its top bit that byte's sign."""
    target, *words, selector = i.operands
    digits = threads.read(selector, "u32")[:, None] >> np.uint32([0, 4, 8, 12])
    picked = np.take_along_axis(gather(threads, words, "b32").view(np.int8), digits & 7, 1)
    threads.write(target, np.where(digits & 8, picked >> 7, picked).view(np.uint32).ravel())
