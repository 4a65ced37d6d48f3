"""Gives sums down the columns of a matrix, such as a bias's gradient, a cheaper place to run.

Such a sum is first taken over groups of rows. Fusion can only put it with work that also goes down
the columns, but a tile kernel keeps a group's sums while it works along each row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.dialects import arith
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import Placement, Shape
from kina.dialects.plan import ContractOp, KernelOp, NestOp, View
from kina.symbolic import Size
from kina.targets.cuda.code_motion import can_pass, neighbours, overlaps, reads_and_writes
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.rows import Rows
from kina.transforms.plan.fusion.epilogues import AttachEpilogue
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.rewriting import erase, insert_after, insert_before

_MOST_NESTS = 24


def _grouping(op: Operation) -> Shape | None:
    """The groups, the rows in each and the columns, if it is a kernel that has such sums."""
    if not isinstance(op, KernelOp) or op.placement is Placement.HOST:
        return None
    outputs = (view for nest in op.nests for view in nest.outputs if len(view.shape) == 3)
    return next((v.shape for v in outputs if [*map(bool, v.strides)] == [True, False, True]), None)


def _regrouped(view: View, rank: int, shape: Shape) -> View | None:
    """With its first `rank` axes as the groups and their rows."""
    rows = view.with_axes(view.axes[:rank]).reshaped(shape[:2])
    size = math.prod(view.shape[rank:])
    columns = view.with_axes(view.axes[rank:]).reshaped([size])
    return rows and columns and view.with_axes([*rows.axes, *columns.axes])


def _regrouped_views(nests: Sequence[NestOp], shape: Shape) -> list[list[View]] | None:
    """Those of each nest on loops of that shape, or of that with one column."""
    found: list[list[View]] = []
    for nest in nests:
        sizes = [math.prod(nest.shape[:rank]) for rank in range(len(nest.shape) + 1)]
        if (count := shape[0] * shape[1]) not in sizes or sizes[-1] // count not in (1, shape[2]):
            return None
        views = [_regrouped(view, sizes.index(count), shape) for view in nest.loop_views]
        if None in views:
            return None
        found.append(cast(list[View], views))
    return found


def _shares_a_matrix(first: KernelOp, second: KernelOp, size: Size) -> bool:
    one, other = (
        {
            view.buffer
            for views in reads_and_writes(each)
            for view in views
            if view.footprint == size
        }
        for each in (first, second)
    )
    return not one.isdisjoint(other)


def _overwrites_out_of_step(earlier: Sequence[NestOp], later: Sequence[NestOp]) -> bool:
    """A joined kernel may write only those elements of the earlier views that it is at."""
    writes = [view for nest in later for view in nest.outputs]
    fixed = [view for nest in earlier for view in (*nest.tables, *nest.outputs)]
    moving = [view for nest in earlier for view in nest.inputs]
    return any(overlaps(fixed, writes)) or any(a != b for a, b in overlaps(moving, writes))


def _take_in_temporaries(kernel: KernelOp) -> None:
    """A buffer that only this kernel writes and then reads need not exist."""
    nests = kernel.nests
    for buffer in dict.fromkeys(view.buffer for nest in nests for view in nest.outputs):
        uses, alloc = accesses(buffer), buffer.owner
        if not isinstance(alloc, plan.AllocOp) or alloc.parent is not kernel.parent:
            continue
        if all(use.step is kernel for use in uses):
            first, *later = sorted(
                uses, key=lambda use: (nests.index(cast(NestOp, use.op)), use.is_write)
            )
            if first.is_write and not any(use.is_write for use in later):
                alloc.detach()
                Rewriter.insert_op(alloc, InsertPoint.at_start(kernel.body.block))


@dataclass
class JoinColumnSums(RewritePattern):
    """Joins a kernel to the later ones over the same matrix, where either has sums of columns."""

    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        while isinstance(op, KernelOp) and op.placement is Placement.DEVICE:
            following = neighbours(op, forwards=True)
            joined = (self._join(op, following[:n], x) for n, x in enumerate(following))
            if (kernel := next(filter(None, joined), None)) is None:
                return
            op = kernel

    def _join(
        self, first: KernelOp, between: Sequence[Operation], second: Operation
    ) -> KernelOp | None:
        shape = _grouping(first) or _grouping(second)
        if not shape or not isinstance(second, KernelOp) or second.placement is Placement.HOST:
            return None
        if len(first.nests + second.nests) > _MOST_NESTS:
            return None
        if not _shares_a_matrix(first, second, math.prod(shape)):
            return None
        sinks = can_pass(first, between)
        if not (sinks or can_pass(second, between)):
            return None
        nests = first.nests + second.nests
        old = [nest.loop_views for nest in nests]
        if (new := _regrouped_views(nests, shape)) is None:
            return None
        _set_views(nests, new)
        if _overwrites_out_of_step(first.nests, second.nests) or not Rows.of(nests, 1, self.gpu):
            _set_views(nests, old)
            return None
        ops = [*first.temporaries, *second.temporaries, *nests]
        for each in ops:
            each.detach()
        insert_before(second if sinks else first, kernel := KernelOp(ops, 1))
        erase(first)
        erase(second)
        _take_in_temporaries(kernel)
        return kernel


def _set_views(nests: Sequence[NestOp], views: Sequence[Sequence[View]]) -> None:
    for nest, own in zip(nests, views, strict=True):
        nest.set_loop_views(own)


def _stored_as(value: SSAValue, stored: Sequence[SSAValue]) -> int | None:
    """Which of `stored` it is, or is widened from."""
    while value not in stored and isinstance(value.owner, arith.ExtFOp):
        value = value.owner.operands[0]
    return stored.index(value) if value in stored else None


class SumColumnsAfterTheProduct(RewritePattern):
    """Elementwise work that has sums of its result becomes the epilogue of the product before it.

    The sums then read that result, which is less than the F32 product that was stored till now.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is Placement.HOST or op.has_epilogue:
            return
        buffer = op.outputs[0].buffer
        others = {use.step for use in accesses(buffer) if use.op is not op}
        following = neighbours(op, forwards=True)
        if len(others) != 1 or (kernel := others.pop()) not in following or not _grouping(kernel):
            return
        assert isinstance(kernel, KernelOp)
        is_whole = op.outputs[0] == View.dense(buffer, op.outputs[0].shape)
        if (
            len(kernel.body.block.ops) > 1
            or not is_whole
            or not isinstance(buffer.owner, plan.AllocOp)
        ):
            return
        (nest,) = kernel.nests
        can_sink = can_pass(op, following[: following.index(kernel)])
        can_join = can_sink and not nest.tables and not any(overlaps(op.reads, nest.outputs))
        if can_join and _split_off_sums(kernel, nest):
            AttachEpilogue().match_and_rewrite(op, rewriter)


def _split_off_sums(kernel: KernelOp, nest: NestOp) -> bool:
    outputs = list(zip(nest.outputs, nest.combiner_names, nest.yielded, strict=True))
    stores = [output for output in outputs if output[1] == plan.STORE]
    sums = [output for output in outputs if output[1] != plan.STORE]
    sources = [_stored_as(value, [each[2] for each in stores]) for _, _, value in sums]
    if None in sources:
        return False
    read = [stores[cast(int, source)] for source in sources]
    body = Block(arg_types=[value.type for _, _, value in read])
    e, pairs = Builder.at_end(body), zip(body.args, sums, strict=True)
    terms = [x if x.type == s[2].type else e.convert("extf", x, s[2].type) for x, s in pairs]
    body.add_op(plan.YieldOp(*terms))
    views, combiners, _ = zip(*sums, strict=True)
    insert_after(kernel, KernelOp([NestOp.of([r[0] for r in read], views, body, combiners)], 0))

    rest = nest.body.detach_block(0)
    cast(Operation, rest.last_op).operands = [value for _, _, value in stores]
    insert_before(nest, NestOp.of(nest.inputs, [view for view, _, _ in stores], rest))
    erase(nest)
    return True
