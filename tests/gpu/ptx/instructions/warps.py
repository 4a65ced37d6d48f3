"""Barriers, and instructions by which the threads of a warp exchange values."""

import numpy as np

from gpu.ptx.faults import Fault, Unsupported
from gpu.ptx.instructions.table import runs
from gpu.ptx.memory import BARRIER
from gpu.ptx.threads import WARP

_COMBINERS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_COMBINERS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def require_whole_warps(threads):
    if len(lanes := threads.lanes) % WARP or (lanes.reshape(-1, WARP) != np.arange(WARP)).any():
        raise Fault("only part of a warp runs an instruction that needs all of it")


@runs("bar barrier", "sync warp")
def _barrier(threads, i):
    """The scheduler has brought the threads together. A warp's accesses count as ordered anyway."""
    if "warp" not in i.modifiers:
        if i.operands != ("0",):
            raise Unsupported(i.text)
        threads.all_stamps[threads.active] += BARRIER


@runs("shfl", "sync up down bfly idx")
def _shuffle(threads, i):
    require_whole_warps(threads)
    target, value, distance, limits, _ = i.operands
    lane, distance = threads.lanes, threads.read(distance, "s32") % WARP
    segment, clamp = threads.read(limits, "s32") >> 8 & 31, threads.read(limits, "s32") & 31
    limit = lane & segment | clamp & ~segment
    match mode := i.modifiers[1]:
        case "up":
            source = lane - distance
        case "down":
            source = lane + distance
        case "bfly":
            source = lane ^ distance
        case _:
            source = lane & segment | distance & ~segment
    source = np.where(source >= limit if mode == "up" else source <= limit, source, lane)
    threads.write(target, threads.read(value, i.type)[np.arange(len(lane)) - lane + source])


@runs("redux", "sync " + " ".join(_COMBINERS), floats=False)
def _reduce(threads, i):
    """Each thread names the lanes whose values it combines."""
    require_whole_warps(threads)
    target, value, members = i.operands
    x = threads.read(value, i.type)
    values = x.reshape(-1, WARP).repeat(WARP, 0)
    is_member = threads.read(members, "u32")[:, None] >> np.arange(WARP) & 1 == 1
    if i.modifiers[1] in ("add", "xor"):
        values = values * is_member
    else:
        values = np.where(is_member, values, x[:, None])
    threads.write(target, _COMBINERS[i.modifiers[1]].reduce(values, 1, x.dtype))


@runs("elect", "sync")
def _elect(threads, i):
    require_whole_warps(threads)
    (leader, is_leader), lanes = i.operands[0], threads.lanes
    threads.write(leader, 0 * lanes)
    threads.write(is_leader, lanes == 0)
