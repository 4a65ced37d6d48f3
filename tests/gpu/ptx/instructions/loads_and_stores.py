"""Loads, stores and copies in which each thread has an address of its own."""

import numpy as np

from gpu.ptx.faults import Unsupported
from gpu.ptx.instructions.moves import gather, scatter
from gpu.ptx.instructions.table import runs
from gpu.ptx.parser import elements
from gpu.ptx.threads import number_in
from gpu.ptx.types import DTYPES

SHARED = "shared(::cta|::cluster)?"


def _memory(threads, i):
    return threads.global_memory if "global" in i.modifiers else threads.shared_memory


@runs("ld", f"global {SHARED} v2 v4")
def _load(threads, i):
    targets, dtype = elements(i.operands[0]), DTYPES[i.type]
    addresses, size = threads.addresses(i.operands[1]), dtype.itemsize * len(targets)
    items = _memory(threads, i).load(addresses, size, threads.stamps)
    scatter(threads, targets, items.view(dtype).reshape(-1, len(targets)))


@runs("ld", "param(::entry)?")
def _load_parameter(threads, i):
    threads.write(i.operands[0], threads.read(i.operands[1].base, i.type))


@runs("st", f"global {SHARED} v2 v4")
def _store(threads, i):
    rows = gather(threads, elements(i.operands[1]), i.type)
    items = rows.view(f"V{rows[0].nbytes}").ravel()
    _memory(threads, i).store(threads.addresses(i.operands[0]), items, threads.stamps)


@runs("cp", "async bulk commit_group wait_group wait_all read")
@runs(
    "fence", r"proxy async tensormap::generic acquire gpu mbarrier_init release cluster " + SHARED
)
def _wait(threads, i):
    """Nothing is ever under way."""


@runs("cp", f"async ca cg global {SHARED}")
def _copy_to_shared(threads, i):
    """A thread that reads 0 bytes fills its target with zeros."""
    target, source, size, *bytes_read = i.operands
    size, stamps = number_in(size), threads.stamps
    counts = threads.read(bytes_read[0], "u32") if bytes_read else np.full(len(stamps), size)
    if (counts % size).any():
        raise Unsupported(f"a copy of part of its size: {i.text}")
    items, reads = np.zeros(len(stamps), f"V{size}"), counts > 0
    if reads.any():
        addresses = threads.addresses(source)[reads]
        items[reads] = threads.global_memory.load(addresses, size, stamps[reads])
    threads.shared_memory.store(threads.addresses(target), items, stamps)
