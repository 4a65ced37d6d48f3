"""Which taps of a filter reach which positions of a transposed convolution, along one axis.

Tap `j` of window `i` lands at `i * stride + j * dilation`. So positions that are `stride` apart,
called a phase, are reached by the same taps, and each phase is a convolution with a stride of 1.
"""

import math
from collections import defaultdict
from typing import NamedTuple


class Phases(NamedTuple):
    """Neighbouring phases that one convolution gives, since they read the same windows."""

    width: int
    """How many phases there are. The taps of each are one past those of the phase before."""
    taps: range
    """Those of the first phase. Phases that no tap reaches have none."""
    windows: range
    """The window that each of those taps reads for the phase's first position, last tap first."""


def phases(first: int, length: int, size: int, stride: int, dilation: int) -> list[Phases]:
    """For the `length` positions from `first`, and a filter of `size` taps."""
    reaching = defaultdict[int, list[int]](list)
    for tap in range(size):
        reaching[(tap * dilation - first) % stride].append(tap)
    common = math.gcd(stride, dilation)
    found: list[Phases] = []
    count, done = min(stride, length), 0
    for phase, own in sorted(item for item in reaching.items() if item[0] < count):
        if phase > done:
            found.append(Phases(phase - done, range(0), range(0)))
        taps = range(own[0], own[-1] + 1, stride // common)
        least, most = ((first + phase - own[end] * dilation) // stride for end in (-1, 0))
        windows = range(least, most + 1, dilation // common)
        if found and _continues(found[-1], taps, windows):
            found[-1] = found[-1]._replace(width=found[-1].width + 1)
        else:
            found.append(Phases(1, taps, windows))
        done = phase + 1
    return [*found, Phases(count - done, range(0), range(0))] if done < count else found


def _continues(before: Phases, taps: range, windows: range) -> bool:
    return windows == before.windows and taps[0] == before.taps[0] + before.width
