"""Runs small independent kernels side by side in one launch, since each launch costs about 2 µs.

A small kernel waits until something needs it. Then it goes, together with every other small kernel
of its block and kind that is ready, however much later that one stood.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from kina.codegen.steps import describe
from kina.dialects import plan
from kina.dialects.kina import IntsAttr, Placement
from kina.dialects.plan import View
from kina.symbolic import at_most
from kina.targets.cuda.code_motion import checks_an_index, reads_and_writes
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.kernels import emitter_of
from kina.targets.cuda.tile.products import Product
from kina.targets.cuda.tile.rows import Rows
from kina.transforms.plan.memory.hazards import may_overlap
from kina.transforms.plan.memory.sharing import SHAREABLE_ATTRIBUTE, TIMES_ATTRIBUTE
from kina.transforms.plan.rewriting import blocks_in, parameter_count

JOINS_NEXT_ATTRIBUTE = "cuda.joins_next"
"""On a kernel that is launched together with the one after it."""

_MOST_BYTES = 32 << 20
_MOST_KERNELS, _MOST_VIEWS = 16, 200
_USUAL_WARPS, _MOST_WARPS = 4, 8


def _parameters(function: func.FuncOp) -> Sequence[BlockArgument]:
    count = parameter_count(function)
    return function.body.block.args[:count]


class _Dependences:
    """Finds which earlier ops of a block each op must stay after."""

    def __init__(self, parameters: Sequence[SSAValue]):
        self._parameters = parameters
        self._reads: dict[SSAValue, list[tuple[Operation, View]]] = defaultdict(list)
        self._writes: dict[SSAValue, list[tuple[Operation, View]]] = defaultdict(list)
        self._checks: list[Operation] = []

    def _overwritten(self, result: View, reads: Sequence[View]) -> list[SSAValue]:
        """The parameters that a call in place is likely to pass as this result too."""
        if not isinstance(result.buffer, BlockArgument):
            return []
        alike = [each for each in self._parameters if each.type == result.buffer.type]
        return [view.buffer for view in reads if view.buffer in alike] or alike

    def of(self, op: Operation) -> set[Operation]:
        reads, writes = reads_and_writes(op)
        found = {cast(Operation, x.owner) for inner in op.walk() for x in inner.operands}
        for views, earlier in (reads + writes, self._writes), (writes, self._reads):
            for view in views:
                found.update(other for other, v in earlier[view.buffer] if may_overlap(view, v))
        for parameter in (each for view in writes for each in self._overwritten(view, reads)):
            found.update(other for other, _ in self._reads[parameter])
        found.update(self._checks)
        for views, later in (reads, self._reads), (writes, self._writes):
            for view in views:
                later[view.buffer].append((op, view))
        if checks_an_index(op):
            self._checks = [op]
        return found


def _is_small(op: Operation, gpu: Gpu) -> bool:
    if not isinstance(op, plan.KernelOp | plan.ContractOp) or op.placement is Placement.HOST:
        return False
    match emitter_of(op, gpu) if at_most(describe(op).traffic, _MOST_BYTES) else None:
        case Rows() as rows:
            return rows.warps == _USUAL_WARPS or (rows.is_one_wave and rows.warps <= _MOST_WARPS)
        case Product() as product:
            is_plain = product.warps == _USUAL_WARPS and not product.uses_tma
            return is_plain and product.blocks <= gpu.multiprocessors
        case _:
            return False


def _launches(ready: Sequence[Operation]) -> Iterator[list[Operation]]:
    """Products go apart from the rest, whose many blocks need far less shared memory."""
    group, views = list[Operation](), 0
    for kernel in sorted(ready, key=lambda op: op.name):
        own = sum(map(len, reads_and_writes(kernel)))
        is_full = len(group) == _MOST_KERNELS or views + own > _MOST_VIEWS
        if group and (is_full or kernel.name != group[0].name):
            yield group
            group, views = [], 0
        group.append(kernel)
        views += own
    yield group


def _awaited(
    op: Operation, needs: Mapping[Operation, set[Operation]], pending: set[Operation]
) -> set[Operation]:
    """Those of `pending` that must run before it."""
    found, others = set[Operation](), [op]
    while others:
        others += (new := (needs[others.pop()] & pending) - found)
        found |= new
    return found


def _reorder(block: Block, parameters: Sequence[SSAValue], gpu: Gpu) -> None:
    ops = [op for op in block.ops if not isinstance(op, plan.AllocOp)]
    waiting = [op for op in ops if _is_small(op, gpu)]
    if len(waiting) < 2:
        return
    dependences, pending, small = _Dependences(parameters), set(ops), set(waiting)
    needs = {op: dependences.of(op) for op in ops}
    needs[ops[-1]] = small  # the terminator

    def place(op: Operation) -> None:
        pending.remove(op)
        op.detach()
        block.add_op(op)

    for op in (op for op in ops if op not in small):
        while not pending.isdisjoint(needs[op]):
            ready = [kernel for kernel in waiting if pending.isdisjoint(needs[kernel])]
            awaited = _awaited(op, needs, pending)
            kinds = {kernel.name for kernel in ready if kernel in awaited}
            for group in _launches([kernel for kernel in ready if kernel.name in kinds]):
                for kernel in group:
                    place(kernel)
                _join(group)
            waiting = [kernel for kernel in waiting if kernel in pending]
        place(op)


def _join(group: Sequence[Operation]) -> None:
    """All that the kernels touch is alive at their end, so none shares memory with another."""
    if len(group) == 1:
        return
    for kernel in group[:-1]:
        kernel.attributes[JOINS_NEXT_ATTRIBUTE] = UnitAttr()
    views = (view for kernel in group for views in reads_and_writes(kernel) for view in views)
    kept = [view for view in views if isinstance(view.buffer.owner, plan.AllocOp)]
    if kept:
        cast(Block, group[-1].parent).add_op(plan.KeepOp.on(list(dict.fromkeys(kept))))


def group_small_kernels(function: func.FuncOp, gpu: Gpu) -> None:
    for block in list(blocks_in(function)):
        _reorder(block, _parameters(function), gpu)


def forbid_sharing_within(function: func.FuncOp, group: Sequence[Operation]) -> None:
    """The arena's plan took them to run in order, when it let a result be a parameter."""
    count, accesses = len(_parameters(function)), [reads_and_writes(kernel) for kernel in group]
    racing = {
        (read.buffer.index, write.buffer.index - count)
        for reader, (reads, _) in enumerate(accesses)
        for writer, (_, writes) in enumerate(accesses)
        for read in reads
        for write in writes
        if reader != writer
        and isinstance(read.buffer, BlockArgument)
        and isinstance(write.buffer, BlockArgument)
        and read.buffer.index < count
    }
    old = cast(IntsAttr, function.attributes[SHAREABLE_ATTRIBUTE]).data
    pairs = (pair for pair in zip(old[::2], old[1::2], strict=True) if pair not in racing)
    function.attributes[SHAREABLE_ATTRIBUTE] = IntsAttr(tuple(n for pair in pairs for n in pair))
    times = list(cast(IntsAttr, function.attributes[TIMES_ATTRIBUTE]).data)
    for parameter, result in racing:
        times[parameter] = max(times[parameter], times[count + result])
    function.attributes[TIMES_ATTRIBUTE] = IntsAttr(tuple(times))
