"""The buffers in a thread's scratch that both the C and the generated kernels address.

An operand that is not stored as the product reads it is evaluated a *chunk* at a time. A chunk
is some *lines*, each contiguous and a fixed *pitch* from the next.
"""

from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.targets.cpu.gemm.tiling import Tiling

CHUNK_BYTES, CHUNK_LINES = 2048, 64
"""The longest line of a chunk, and the most lines."""

STREAMED_LINES = 8
"""The rows of B in a chunk that runs along them. A kernel prefetches this many lines ahead."""

STRIP_ROWS = 8 * Tiling.rows
"""The rows of A that are multiplied together. They are one chunk, whichever way its lines run."""

MAX_UNIT = 32
"""A kernel writes whole units of at most this many elements, and so may pass each end of a line."""

SUMS_PITCH = 9 * CACHE_LINE_BYTES
"""The bytes between the rows of a block of sums that only an epilogue reads."""


def pitch(itemsize: int, is_strip: bool) -> int:
    """In elements. `is_strip` is for a chunk of A whose lines run across its rows."""
    length = STRIP_ROWS * itemsize if is_strip else CHUNK_BYTES
    lines = ceil_div(length + 2 * MAX_UNIT * itemsize, CACHE_LINE_BYTES) + 1
    return (lines | 1) * CACHE_LINE_BYTES // itemsize  # an odd count spreads over the cache's sets
