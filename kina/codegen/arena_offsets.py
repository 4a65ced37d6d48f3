"""Where the arena's buffers lie at the sizes of a call.

`kina-plan-arena` laid them out at typical sizes, which gives an order. Taken in that order, each
buffer drops until it rests on one that is alive at the same time.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.ir import SSAValue

from kina.codegen.size_program import SizeProgram
from kina.dialects import plan
from kina.dialects.kina import IntsAttr
from kina.symbolic import Size
from kina.transforms.plan.memory.arena import LIFETIME_ATTRIBUTE, room_for


class ArenaLayout(NamedTuple):
    offsets: dict[SSAValue, Size]
    bytes: Size


def lay_out(allocs: Sequence[plan.AllocOp], arena_bytes: int, program: SizeProgram) -> ArenaLayout:
    """`arena_bytes` and the offsets of the allocs are those at typical sizes."""
    planned = sorted(
        ((alloc.offset.data, alloc) for alloc in allocs if alloc.offset is not None),
        key=lambda pair: pair[0],
    )
    if not any(LIFETIME_ATTRIBUTE in alloc.attributes for _, alloc in planned):
        return ArenaLayout({alloc.buffer: offset for offset, alloc in planned}, arena_bytes)
    offsets: dict[SSAValue, Size] = {}
    # From `times[n]` until the next time, the buffers so far reach up to `tops[n]`.
    times: list[int] = [-1]
    tops: list[Size] = [0]
    for _, alloc in planned:
        start, stop = cast(IntsAttr, alloc.attributes[LIFETIME_ATTRIBUTE]).data
        first, end = bisect.bisect(times, start) - 1, bisect.bisect_left(times, stop)
        offset = offsets[alloc.buffer] = program.largest(tops[first:end])
        replaced = slice(bisect.bisect_left(times, start), bisect.bisect(times, stop))
        tops[replaced] = offset + room_for(alloc.buffer), tops[replaced.stop - 1]
        times[replaced] = start, stop
    return ArenaLayout(offsets, program.largest(tops))
