"""Stores an operand of a direct product in the order in which its kernel reads it."""

import math
from collections.abc import Sequence
from typing import cast

from xdsl.ir import Operation, Region

from kina.dialects import plan
from kina.dialects.plan import ContractOp, CopyOp, NestOp, View
from kina.dialects.plan.scalars import identity_body, is_identity, replace_body
from kina.sizes import CACHE_LINE_BYTES
from kina.symbolic import divides, fixed, is_fixed, product, typical
from kina.targets.cpu.direct.blocking import Registers
from kina.transforms.plan.estimates import bytes_of
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.rewriting import allocate, erase, insert_before

CACHED_BYTES = 1 << 16
"""An operand of this size stays in cache however it is laid out."""
_LEAST_LINES, _LEAST_READS = 4, 64
"""In a pixel, and of each element, for a copy of the left operand to pay."""


def _redirect_copies(op: ContractOp, source: View, stored: View) -> bool:
    """If copies make `source` for `op` alone, they write `stored` in its place."""
    alloc, order = source.buffer.owner, source.memory_order
    is_whole = source.permuted(order).is_dense and source.size == plan.size_of(source.buffer)
    if not isinstance(alloc, plan.AllocOp) or not is_whole or source.dynamic:
        return False
    writes = [use for use in accesses(source.buffer) if use.is_write]
    if len(writes) + 1 != len(list(source.buffer.uses)):
        return False
    (place,), moved = plan.coalesced([stored.permuted(order)]), dict[CopyOp, list[View]]()
    for copy, *_ in writes:
        if not isinstance(copy, CopyOp) or copy.is_transfer:
            return False
        read, written = copy.views
        for split in written.splits_for(place.shape) or ():
            read, written = read.split(*split), written.split(*split)
        if not (target := written.placed_in(place)):
            return False
        moved[copy] = [read, target]
    (new := cast(Operation, stored.buffer.owner)).detach()
    insert_before(alloc, new)
    for copy, views in moved.items():
        copy.set_views(views)
    # The caller gives that operand its new strides.
    op.operands = [stored.buffer if x is source.buffer else x for x in op.operands]
    erase(alloc)
    return True


def _store(op: ContractOp, sources: Sequence[View], prologue: Region) -> View:
    """A new dense buffer with what `prologue` makes of `sources`."""
    stored = allocate(op, op.accumulator, sources[0].shape, op.outputs[0])
    if not is_identity(prologue.block) or not _redirect_copies(op, sources[0], stored):
        body = prologue.clone().detach_block(0)
        nest = NestOp.of([view.squeezed() for view in sources], [stored.squeezed()], body)
        insert_before(op, plan.KernelOp([nest], 0))
    replace_body(prologue, identity_body(op.accumulator))
    return stored


def pack_right_operand(op: ContractOp, registers: Registers) -> None:
    """As panels, unless it will do as it is."""
    width, columns = registers.panel_width(op), fixed(op.loops.columns[-1])
    has_panels = width < columns and columns % width == 0
    is_loadable = is_identity(op.rhs_body.block) and op.rhs[0].strides[-1] == 1
    if is_loadable and (not has_panels or typical(bytes_of(op.rhs[0])) <= CACHED_BYTES):
        return
    if has_panels:
        op.split_loop(sum(op.ranks.data[:3]) - 1, width)
    views, (batch_rank, *_, reduction_rank) = op.rhs, op.ranks.data
    *axes, last = range(len(views[0].shape))
    batch = [axis for axis in axes[:batch_rank] if any(view.strides[axis] for view in views)]
    steps, panels = axes[batch_rank:][:reduction_rank], axes[batch_rank + reduction_rank :]
    order = [*batch, *panels, *steps, last]
    stored = _store(op, [view.permuted(order) for view in views], op.rhs_body)
    strides = dict(zip(order, stored.strides, strict=True))
    op.rhs = [stored.with_axes((n, strides.get(a, 0)) for a, n in enumerate(views[0].shape))]
    op.merge_loops()


def pack_left_operand(op: ContractOp) -> None:
    """As one image for each cache line of its channels, if the sum runs over its pixels.

    That is the gradient of a filter. Each step of k would take a line from another pixel, and those
    lines crowd into a few sets of the cache.
    """
    (left,), (batch_rank, row_rank, *_) = op.lhs, op.ranks.data
    axis, line = batch_rank + row_rank - 1, CACHE_LINE_BYTES // plan.itemsize(left.buffer)
    length, step = left.shape[axis], left.strides[-1]
    if left.strides[axis] != 1 or not is_fixed((length, step)) or left.dynamic:
        return
    channels, size = math.gcd(fixed(length), fixed(step)), plan.size_of(left.buffer)
    others = (size, left.offset, *left.strides[:axis], *left.strides[axis + 1 :])
    if channels % line or channels < _LEAST_LINES * line:
        return
    is_reused = typical(product(op.loops.sizes)) >= _LEAST_READS * typical(size)
    if not is_reused or not all(divides(channels, each) for each in others):
        return
    op.split_loop(axis, line)
    op.split_loop(axis, channels // line)
    lines = View.dense(left.buffer, [size // channels, channels // line, line]).permuted([1, 0, 2])
    stored = _store(op, [lines], op.lhs_body)
    axes = [(n, by // channels * line) for n, by in op.lhs[0].axes]
    axes[axis + 1 : axis + 3] = stored.axes[0], stored.axes[2]
    op.lhs = [stored.with_axes(axes)._replace(offset=left.offset // channels * line)]
    by_image = plan.moved_to_front(op.over_all_loops(), [*range(batch_rank), axis + 1])
    op.set_loops(by_image, op.ranks.data)
    op.merge_loops()
