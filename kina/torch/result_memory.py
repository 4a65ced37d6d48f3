"""The memory of the backend's results, which is used again once PyTorch has dropped them.

Each training step makes all its saved values and gradients anew, and the system would have to
clear fresh pages for them every time.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from kina.runtime.arrays import Array, aligned_empty

_LEAST_BYTES = 1 << 16
"""`malloc` keeps smaller blocks by itself."""


class ResultMemory:
    """With its spare blocks, it never holds more than was once in use at the same time."""

    def __init__(self) -> None:
        self._spare: list[Array] = []
        """Oldest first."""
        self._dropped = deque[Array]()
        """A finaliser may run anywhere, even under the lock, so it only adds to these."""
        self._in_use = self._most_in_use = 0
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._take(size)
        # Every view of `lease` refers to it, since NumPy looks no further than a foreign buffer.
        lease = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lease, self._dropped.append, block).atexit = False
        return lease.view(dtype).reshape(shape)

    def _take(self, size: int) -> Array:
        while self._dropped:
            self._spare.append(self._dropped.popleft())
            self._in_use -= self._spare[-1].size
        found = next((n for n, block in enumerate(self._spare) if block.size == size), None)
        if found is None:
            room = self._most_in_use - self._in_use - size
            excess = sum(block.size for block in self._spare) - room
            while self._spare and excess > 0:
                excess -= self._spare.pop(0).size
        block = (
            aligned_empty([size], np.dtype(np.uint8)) if found is None else self._spare.pop(found)
        )
        self._in_use += size
        self._most_in_use = max(self._most_in_use, self._in_use)
        return block
