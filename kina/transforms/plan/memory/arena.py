"""Lays a function's temporaries out in one arena, sharing bytes between disjoint lifetimes.

With run-time sizes the offsets are those at typical sizes, and serve only as an order: see
`codegen/arena_offsets.py`.
"""

import bisect
from typing import cast

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from kina.dialects import plan
from kina.dialects.kina import IntAttr, IntsAttr
from kina.sizes import CACHE_LINE_BYTES
from kina.symbolic import Size, is_fixed, typical
from kina.transforms.plan.memory.hazards import ProgramOrder, accesses
from kina.transforms.plan.memory.sharing import find_sharing
from kina.transforms.plan.rewriting import planned_functions
from kina.transforms.size_limits import require_storable

ARENA_ATTRIBUTE = "plan.arena_bytes"
DEVICE_ARENA_ATTRIBUTE = "plan.device_arena_bytes"
LIFETIME_ATTRIBUTE = "plan.lifetime"
"""When a buffer's life starts and stops, if any in its arena has a run-time size."""

_PAGE = 4096


def room_for(buffer: SSAValue) -> Size:
    """Whole cache lines. Large buffers are staggered, lest they all fall in the same cache sets."""
    size = plan.size_of(buffer) * plan.itemsize(buffer)
    return (-(-size // CACHE_LINE_BYTES) + 5 * (typical(size) >= _PAGE)) * CACHE_LINE_BYTES


def _in_arena(buffer: SSAValue) -> bool:
    owner = buffer.owner
    is_shared = isinstance(owner, plan.AllocOp) and owner.local is None
    return is_shared and not isinstance(owner.parent_op(), plan.KernelOp)


def _overwrite_a_dead_input(kernel: plan.KernelOp, result: SSAValue, order: ProgramOrder) -> None:
    """Writes `result` over something that the kernel reads for the last time, which is in cache."""
    block, uses = cast(Block, kernel.parent), accesses(result)
    if result.owner.parent is not block or order.lifetime(uses, block).start < order.start[kernel]:
        return
    inputs = dict.fromkeys(view.buffer for nest in kernel.nests for view in nest.reads)
    for buffer in inputs:
        if buffer is result or buffer.type != result.type or not _in_arena(buffer):
            continue
        if buffer.owner.parent is not block:
            continue
        after = order.end[kernel] + 1
        if any(order.accesses_during(buffer, after, len(order.start))):
            continue
        old = list(order.accesses_during(buffer, order.start[kernel], after))
        # What a nest of this kernel writes may be another result that has moved in already.
        if any(use.is_write and use.op in kernel.nests for use in old):
            continue
        if not order.any_clobbers([use for use in uses if use.step is kernel], old, block):
            order.relocate(use._replace(view=use.view._replace(buffer=buffer)) for use in uses)
            return


class _Arena:
    """Best-fit allocation, from free gaps that merge with their neighbours."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        last = [gap for gap in self._gaps[-1:] if gap[1] == self.size]
        if not fitting and not last:
            self.size += size
            return self.size - size
        start, stop = gap = min(fitting or last, key=lambda gap: gap[1] - gap[0])
        self._gaps.remove(gap)
        if start + size < stop:
            bisect.insort(self._gaps, (start + size, stop))
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, stop: int) -> None:
        for gap in [gap for gap in self._gaps if start == gap[1] or stop == gap[0]]:
            self._gaps.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        bisect.insort(self._gaps, (start, stop))


def _lay_out(allocs: list[plan.AllocOp], order: ProgramOrder) -> int:
    events: list[tuple[int, bool, int, int]] = []  # releases sort before the takes at their time
    has_run_time_sizes = not is_fixed([plan.size_of(alloc.buffer) for alloc in allocs])
    for number, alloc in enumerate(allocs):
        life = order.lifetime(accesses(alloc.buffer), cast(Block, alloc.parent))
        require_storable(alloc, plan.size_of(alloc.buffer) * plan.itemsize(alloc.buffer))
        size = typical(room_for(alloc.buffer))
        if has_run_time_sizes:
            alloc.attributes[LIFETIME_ATTRIBUTE] = IntsAttr((life.start, life.stop))
        events += [(life.start, True, -size, number), (life.stop, False, -size, number)]
    arena, offsets = _Arena(), dict[int, int]()
    for _, takes, negated_size, number in sorted(events):
        if takes:
            offsets[number] = arena.take(-negated_size)
            allocs[number].offset = IntAttr(offsets[number])
        else:
            arena.release(offsets[number], offsets[number] - negated_size)
    return arena.size


def _plan(function: func.FuncOp) -> None:
    order = ProgramOrder(function)
    for kernel in [op for op in order.start if isinstance(op, plan.KernelOp)]:
        for result in [view.buffer for nest in kernel.nests for view in nest.writes]:
            if _in_arena(result) and result.uses:
                _overwrite_a_dead_input(kernel, result, order)
    allocs = [op for op in order.start if isinstance(op, plan.AllocOp) and _in_arena(op.buffer)]
    for space, name in (plan.HOST, ARENA_ATTRIBUTE), (plan.DEVICE, DEVICE_ARENA_ATTRIBUTE):
        own = [op for op in allocs if op.buffer.uses and plan.space_of(op.buffer) == space]
        if own or space == plan.HOST:
            function.attributes[name] = IntegerAttr(_lay_out(own, order), i64)
    for alloc in allocs:
        if not alloc.buffer.uses:
            cast(Block, alloc.parent).erase_op(alloc)
    find_sharing(function, order)


class PlanArenaPass(ModulePass):
    """Place temporaries in an arena for each space, and find what results may overwrite."""

    name = "kina-plan-arena"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in planned_functions(op):
            _plan(function)
