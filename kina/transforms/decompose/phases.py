"""Which taps of a filter reach which positions of a transposed convolution, along one axis.

Tap `j` of window `i` lands at `i * stride + j * dilation`. So positions that are `stride` apart,
called a phase, are reached by the same taps, and each phase is a convolution with a stride of 1.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from kina.symbolic import Size, at_most

MOST_GROUPS = 64
_MOST_SPARE_PHASES = 256
"""Phases past the last position are computed and dropped."""


class Phases(NamedTuple):
    """Neighbouring phases that one convolution gives, since they read the same windows."""

    width: int
    """How many phases there are. The taps of each are one past those of the phase before."""
    taps: range
    """Those of the first phase. Phases that no tap reaches have none."""
    windows: range
    """The window that each of those taps reads for the phase's first position, last tap first."""


def phases(first: int, length: Size, size: Size, stride: int, dilation: int) -> list[Phases] | None:
    """For the `length` positions from `first`, and a filter of `size` taps.

    None if the taps fall into more than `MOST_GROUPS` groups, or are known only at run time.
    """
    # Any phase may have a position, if their number is known only at run time.
    count = min(stride, length) if isinstance(length, int) else stride
    if not isinstance(size, int) or (count > _MOST_SPARE_PHASES and not at_most(count, length)):
        return None
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart share a phase
    if dilation == 1:
        edges = [-first % stride, (size - first) % stride]
    elif min(size, period) <= MOST_GROUPS:
        reached = [(tap * dilation - first) % stride for tap in range(min(size, period))]
        edges = [*reached, *(phase + 1 for phase in reached)]
    else:
        return None

    def group(start: int, stop: int) -> Phases:
        position = first + start
        first_tap = position // common * pow(dilation // common, -1, period) % period
        taps = range(first_tap, size, period)
        if position % common or not taps:
            return Phases(stop - start, range(0), range(0))
        least, most = ((position - taps[end] * dilation) // stride for end in (-1, 0))
        return Phases(stop - start, taps, range(least, most + 1, dilation // common))

    edges = sorted({0, count, *(edge for edge in edges if edge < count)})
    return [group(start, stop) for start, stop in pairwise(edges)]
