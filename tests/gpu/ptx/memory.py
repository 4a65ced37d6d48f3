"""Global and shared memory, which check each access for bounds, alignment and races."""

import ctypes
from typing import NamedTuple

import numpy as np

from gpu.ptx.faults import Fault

WIDEST_ACCESS = 16
SHARED_START = 1024
"""The address of a block's shared memory, so that an access just before it is caught."""

# A stamp says who makes an access, and when. It is the sum of a multiple of each of these units:
# the warp's number plus one, the barriers that its block has passed, and the block's number.
BARRIER, BLOCK = 1 << 8, 1 << 32
SEVERAL_WARPS, _SEVERAL_BLOCKS = BARRIER - 1, 1 << 62


def _rivals(earlier, stamps):
    """For each access: 0 if the earlier one is ordered before it, or else who is in the race."""
    difference = (earlier ^ stamps) * (earlier != 0)
    is_another_warp = (difference > 0) & (difference < BARRIER)
    return is_another_warp * SEVERAL_WARPS + (difference >= BLOCK) * _SEVERAL_BLOCKS


def _require_order(earlier, stamps, what):
    if (rivals := _rivals(earlier, stamps)).any():
        who = "blocks" if rivals.max() == _SEVERAL_BLOCKS else "warps"
        raise Fault(f"a race between {who}, in {what}")


class _Bytes:
    """Bytes, in cells as small as the smallest access, with the stamps of their last accesses."""

    def __init__(self, contents, allows_repeated_writes=False):
        self._contents, self._allows_repeated_writes = contents, allows_repeated_writes
        self._cell, self._writers, self._readers = WIDEST_ACCESS, None, None
        self._unrecorded_reads = []  # most memory is never written, and so needs no record

    def _items(self, offsets, size):
        """All the bytes as items of that size, and the number of the item at each offset."""
        if (offsets & size - 1).any():
            raise Fault("a misaligned access")
        return self._contents.view(f"V{size}"), offsets // size

    def _cells(self, offsets, size, stamps):
        """The cells that the accesses cover, and a stamp for each."""
        if self._writers is None:
            self._writers, self._readers = np.zeros((2, len(self._contents) // self._cell), int)
        if size < self._cell:
            self._writers = self._writers.repeat(self._cell // size)
            self._readers = self._readers.repeat(self._cell // size)
            self._cell = size
        first, count = offsets // self._cell, size // self._cell
        return (first[:, None] + np.arange(count)).ravel(), stamps.repeat(count)

    def _record_reads(self):
        for access in self._unrecorded_reads:
            cells, stamps = self._cells(*access)
            before = self._readers[cells]
            self._readers[cells] = stamps
            rivals = _rivals(before, stamps) | _rivals(self._readers[cells], stamps)
            np.bitwise_or.at(self._readers, cells, rivals)
        self._unrecorded_reads.clear()

    def load(self, offsets, size, stamps):
        items, places = self._items(offsets, size)
        if self._writers is not None:
            cells, cell_stamps = self._cells(offsets, size, stamps)
            _require_order(self._writers[cells], cell_stamps, "a read after a write")
        self._unrecorded_reads.append((offsets, size, stamps.copy()))
        return items.take(places)

    def store(self, offsets, values, stamps, is_awaited):
        items, places = self._items(offsets, values.itemsize)
        self._record_reads()
        cells, stamps = self._cells(offsets, values.itemsize, stamps)
        _require_order(self._readers[cells], stamps, "a write after a read")
        writers = self._writers[cells]
        if self._allows_repeated_writes:
            old, new = (each.view(f"V{self._cell}") for each in (items.take(places), values))
            writers[old == new] = 0
        _require_order(writers, stamps, "a write after a write")
        items.put(places, values)
        self._writers[cells] = 0 if is_awaited else stamps
        if not self._allows_repeated_writes:
            _require_order(self._writers[cells], stamps, "one store")
        if items.take(places).tobytes() != values.tobytes():
            raise Fault("a race between threads, in one store")


class Region(NamedTuple):
    start: int
    size: int

    @property
    def stop(self):
        return self.start + self.size


class GlobalMemory:
    """The operands of a launch, which lie in this process's memory. They may overlap."""

    def __init__(self, operands):
        self._operands, spans = operands, []
        for operand in sorted(each for each in operands if each.size):
            start = operand.start - operand.start % WIDEST_ACCESS
            stop = operand.stop + -operand.stop % WIDEST_ACCESS
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], stop)
            else:
                spans.append([start, stop])
        self._spans = {
            start: _Bytes(np.frombuffer((ctypes.c_char * (stop - start)).from_address(start), "u1"))
            for start, stop in spans
        }

    def require_inside(self, addresses, size):
        """One instruction stays in one operand, so a step into a neighbour is caught too."""
        first, stop = int(addresses.min()), int(addresses.max()) + size
        if not any(start <= first and stop <= start + length for start, length in self._operands):
            raise Fault("an access out of bounds")

    def _locate(self, addresses, size):
        self.require_inside(addresses, size)
        first = int(addresses[0])
        start = max(start for start in self._spans if start <= first)
        return self._spans[start], addresses - start

    def load(self, addresses, size, stamps):
        """An item of `size` bytes from each address."""
        span, offsets = self._locate(addresses, size)
        return span.load(offsets, size, stamps)

    def store(self, addresses, values, stamps):
        span, offsets = self._locate(addresses, values.itemsize)
        span.store(offsets, values, stamps, is_awaited=False)


class SharedMemory:
    """That of some blocks. The stamp of an access says whose it is."""

    def __init__(self, size, blocks):
        self._size, self._first_block = size, blocks.start
        self._stride = size + -size % WIDEST_ACCESS
        unwritten = np.full(len(blocks) * self._stride, 0xFF, np.uint8)  # NaN, in any float
        # Where several warps have copies of an element, Triton lets them all store it.
        self._bytes = _Bytes(unwritten, allows_repeated_writes=True)

    def _offsets(self, addresses, size, stamps):
        offsets = (addresses & 0xFFFFFFFF) - SHARED_START
        if offsets.min() < 0 or offsets.max() + size > self._size:
            raise Fault("an access out of bounds of shared memory")
        return offsets + (stamps // BLOCK - self._first_block) * self._stride

    def load(self, addresses, size, stamps):
        return self._bytes.load(self._offsets(addresses, size, stamps), size, stamps)

    def store(self, addresses, values, stamps, is_awaited=False):
        """`is_awaited` is for a store whose readers wait at an `mbarrier`, and not at a barrier."""
        offsets = self._offsets(addresses, values.itemsize, stamps)
        self._bytes.store(offsets, values, stamps, is_awaited)
