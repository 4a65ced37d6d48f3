"""A loop that takes a large matrix column by column, as a `scan` of a transpose does.

Each element of a column is in another cache line, and often in another page. So the loop works on
the rows of a temporary, and a block of columns is transposed into it, or out of it, at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import Placement
from kina.dialects.kina.base import SizeAttr
from kina.dialects.plan import ContractOp, CopyOp, DynamicOffset, NestOp, View
from kina.sizes import ceil_div
from kina.symbolic import Size, minimum, product, typical
from kina.transforms.plan.memory.hazards import Access, accesses, counts_iterations
from kina.transforms.plan.rewriting import (
    RUNS_ATTRIBUTE,
    allocate,
    insert_before,
    iterations_of,
    rewrite_steps,
)

_LEAST_COLUMN, _LEAST_MATRIX = 256, 1 << 16
"""Elements. The cache lines of fewer last until the next iteration."""
_LEAST_READ_COLUMNS = 16
"""Fewer share their cache lines, and are read as fast where they are."""
_BLOCK_ELEMENTS, _LEAST_BLOCK = 1 << 15, 32


def _moving_axes(view: View) -> list[int]:
    return [axis for axis in view.memory_order if view.strides[axis]]


def _has_windows(view: View) -> bool:
    """A copy of those would repeat each element."""
    moving = view.permuted(_moving_axes(view))
    return any(typical(by) < typical(moving.extent(n)) for n, by in enumerate(moving.strides, 1))


def _column_index(use: Access, loop: scf.ForOp) -> DynamicOffset | None:
    """The offset that moves `use` from each column to the next, all through `loop`."""
    view = use.view
    if use.role == "tables" or 1 in view.strides or plan.is_positions(view.buffer):
        return None
    own = [d for d in view.dynamic if loop.is_ancestor(d.index_value.owner)]
    if len(own) != 1 or not counts_iterations(own[0].index_value, loop):
        return None
    if own[0][1:] != (1, iterations_of(loop)) or loop.is_ancestor(view.buffer.owner):
        return None
    length, count = typical(product(n for n, by in view.axes if by)), typical(own[0].limit)
    is_large = length >= _LEAST_COLUMN and length * count >= _LEAST_MATRIX
    if not is_large or _has_windows(view) or (count < _LEAST_READ_COLUMNS and not use.is_write):
        return None
    others = (x for x in accesses(view.buffer) if x != use and loop.is_ancestor(x.op))
    return None if any(use.is_write or x.is_write for x in others) else own[0]


def _when(e: Builder, condition: SSAValue, emit: Callable[[Builder], object], runs: Size) -> None:
    emit(Builder.at_end(block := Block()))
    block.add_op(scf.YieldOp())
    branch = scf.IfOp(condition, [], [block], [Block([scf.YieldOp()])])
    e.add(branch).attributes[RUNS_ATTRIBUTE] = SizeAttr(runs)


def _stage(loop: scf.ForOp, column: View, index: DynamicOffset, uses: list[Access]) -> None:
    block = ceil_div(_BLOCK_ELEMENTS, typical(column.size) * _LEAST_BLOCK) * _LEAST_BLOCK
    shape = [minimum(block, index.limit), *column.shape]
    rows = allocate(loop, plan.element_of(column.buffer), shape, column)
    body, is_write, at = loop.body.block, uses[0].is_write, index.index_value
    first = next(op for op in body.ops if any(op.is_ancestor(use.op) for use in uses))
    e = Builder(partial(insert_before, first))
    number, within = e("divui", at, block), e("remui", at, block)
    for use in uses:
        strides = dict(zip(_moving_axes(use.view), rows.strides[1:], strict=True))
        row = rows.row(within).with_axes(
            (n, strides.get(a, 0)) for a, n in enumerate(use.view.shape)
        )
        use.op.set_views([row if n == use.operand else v for n, v in enumerate(use.op.views)])

    def transpose(columns: View, e: Builder) -> None:
        sides = columns, rows.with_axes(zip(columns.shape, rows.strides, strict=True))
        e.add(CopyOp.on(*(reversed(sides) if is_write else sides))).location = first.location

    whole, rest = index.limit // block, index.limit % block
    moves = (*column.dynamic, DynamicOffset(number, block, whole))
    full = column.with_axes([(block, 1), *column.axes])._replace(dynamic=moves)
    tail = column.with_axes([(rest, 1), *column.axes])
    tail = tail._replace(offset=column.offset + whole * block)
    if is_write:
        e = Builder.before(cast(Operation, body.last_op))
    # A read comes when the loop enters a block, and a write when it leaves one.
    is_at_start = (at is body.args[0]) != is_write
    count = e("divui", loop.ub, block)
    edges = (0, e("muli", count, block)) if is_at_start else (block - 1, e("subi", loop.ub, 1))
    if whole != 0:
        is_due = e("andi", e.compare("eq", within, edges[0]), e.compare("ult", number, count))
        _when(e, is_due, partial(transpose, full), whole)
    if rest != 0:
        is_due = e("andi", e.compare("eq", at, edges[1]), e.compare("eq", number, count))
        _when(e, is_due, partial(transpose, tail), 1)


def _accesses_of_each_iteration(loop: scf.ForOp) -> Iterator[Access]:
    for step in loop.body.block.ops:
        for op in step.nests if isinstance(step, plan.KernelOp) else [step]:
            if isinstance(op, NestOp | CopyOp | ContractOp) and op.placement is Placement.HOST:
                yield from (Access(op, n, view) for n, view in enumerate(op.views))


class StageColumns(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, scf.ForOp):
            return
        groups = defaultdict[tuple[View, DynamicOffset], list[Access]](list)
        for use in _accesses_of_each_iteration(op):
            if index := _column_index(use, op):
                others = tuple(d for d in use.view.dynamic if d != index)
                column = use.view.permuted(_moving_axes(use.view))._replace(dynamic=others)
                groups[column, index].append(use)
        for (column, index), uses in groups.items():
            _stage(op, column, index, uses)


class StageColumnsPass(ModulePass):
    """Transpose the columns that a loop reads or writes, a block at a time."""

    name = "kina-stage-columns"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_steps(op, [StageColumns()])
