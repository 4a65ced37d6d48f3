"""Reductions of a run-time length: shares them among threads, and keeps their sums accurate.

`kina-split-reductions` leaves them whole, so that a short one stays fused with its neighbours. The
order of each sum depends on the sizes alone.
"""

from typing import cast

from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import IntAttr, Placement
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import identity_body
from kina.symbolic import Polynomial, Size, at_most, minimum, product, typical
from kina.targets.cpu.costs import COLUMN_BLOCK, ENOUGH_ROWS, LONGEST_COLUMN_SUM, ROW_BLOCK
from kina.targets.cpu.tile_loops import is_run_time_row
from kina.transforms.editing import terminator
from kina.transforms.plan.rewriting import allocate, erase, insert_after, insert_before


def _has_run_time_reduction(op: Operation) -> bool:
    if not isinstance(op, plan.KernelOp) or op.placement is not Placement.HOST:
        return False
    return any(nest.reduces and _run_time_axes(nest) for nest in op.nests)


def _run_time_axes(nest: NestOp) -> list[int]:
    """Those of a run-time size that some output reduces."""
    parallel = nest.parallel_axes
    sizes = enumerate(nest.shape)
    return [axis for axis, size in sizes if isinstance(size, Polynomial) and axis not in parallel]


def _is_row(nest: NestOp, axis: int) -> bool:
    return is_run_time_row(nest.shape[axis], [v.strides[axis] for v in nest.loop_views], nest)


def _stored(output: View) -> View:
    """With size 1 along the axes that it reduces."""
    return output.with_axes((size if stride else 1, stride) for size, stride in output.axes)


def _spread(stored: View, shape: tuple[Size, ...]) -> View:
    return stored.with_axes(zip(shape, stored.strides, strict=True))


def _in_blocks(view: View, axis: int, step: int, first: Size, count: Size, size: Size) -> View:
    """`count` blocks of `axis` from block `first` on, counted by a new first axis."""
    axes, stride = view.axes, view.strides[axis]
    axes[axis] = size, stride
    moved = view._replace(offset=view.offset + first * step * stride)
    return moved.with_axes([(count, step * stride), *axes])


class ReduceInBlocks(RewritePattern):
    """A lone reduction becomes those of whole blocks, of what is left, and of their results.

    The first two share their code, and one that turns out to have nothing to do returns at once.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not _has_run_time_reduction(op) or len(op.regions[0].block.ops) > 1:
            return
        (nest,) = cast(plan.KernelOp, op).nests
        nest.set_loop_views(plan.coalesced(nest.loop_views))
        axis = max(_run_time_axes(nest), key=lambda axis: typical(nest.shape[axis]))
        rows = product(nest.shape[each] for each in nest.parallel_axes)
        length, is_row = nest.shape[axis], _is_row(nest, axis)
        step = ROW_BLOCK if is_row else COLUMN_BLOCK
        if at_most(length, step) or (is_row and at_most(ENOUGH_ROWS, rows)):
            return
        whole, blocks = length // step, (length + step - 1) // step
        partials = {
            view: allocate(op, plan.element_of(view.buffer), (blocks, *_stored(view).shape), view)
            for view in nest.outputs
            if not view.strides[axis]
        }
        for first, count, size in (0, whole, length), (whole, blocks - whole, length % step):
            if count == 0:
                continue
            part = nest.clone()
            views = [
                _in_blocks(v, axis, step, first, count, minimum(size, step))
                for v in nest.loop_views
            ]
            for n, output in enumerate(nest.outputs, len(nest.inputs)):
                if partial := partials.get(output):
                    start = partial._replace(offset=first * partial.strides[0])
                    views[n] = _spread(start, views[n].shape)
            part.set_loop_views(views)
            insert_before(op, plan.KernelOp([part], 0))
        for output, combiner in zip(nest.outputs, nest.combiner_names, strict=True):
            if partial := partials.get(output):
                insert_before(op, _combination(partial, _stored(output), combiner))
        erase(op)


def _combination(partial: View, result: View, combiner: str) -> plan.KernelOp:
    """Reduces the first axis of `partial`."""
    blocks, *axes = partial.axes
    views = [partial.with_axes([*axes, blocks]), result.with_axes([*result.axes, (blocks[0], 0)])]
    source, target = (view.squeezed() for view in views)
    body = identity_body(plan.element_of(partial.buffer))
    return plan.KernelOp(
        [NestOp.of([source], [target], body, [combiner])], len(result.squeezed().shape)
    )


def _may_stall(nest: NestOp, output: View) -> bool:
    """Whether one F32 may have to take many terms, in a sum of a run-time length.

    The terms along a row do not count, since its vectors take those in runs.
    """
    axes = [axis for axis, stride in enumerate(output.strides) if not stride]
    if isinstance(product(nest.shape[axis] for axis in axes), int):
        return False
    rows = [axis for axis in _run_time_axes(nest) if _is_row(nest, axis)]
    terms = product(nest.shape[axis] for axis in axes if [axis] != rows)
    return not at_most(terms, LONGEST_COLUMN_SUM)


class WidenLongSums(RewritePattern):
    """A sum that may stall is taken in F64, and then rounded by another stage of its kernel."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not _has_run_time_reduction(op):
            return
        kernel = cast(plan.KernelOp, op)
        for nest in kernel.nests:
            outputs = enumerate(zip(nest.outputs, nest.combiner_names, strict=True))
            for number, (output, combiner) in outputs:
                is_f32_sum = combiner == "addf" and plan.element_of(output.buffer) == f32
                if is_f32_sum and _may_stall(nest, output):
                    _widen(kernel, nest, number)


def _widen(kernel: plan.KernelOp, nest: NestOp, number: int) -> None:
    if len(kernel.nests) == 1:  # a lone nest could share out any axes, and stages only their first
        parallel = nest.parallel_axes
        nest.set_loop_views(plan.moved_to_front(nest.loop_views, parallel))
        kernel.outer = IntAttr(len(parallel))
    outputs, end = nest.outputs, terminator(nest.body.block)
    result = _stored(outputs[number])
    sums = allocate(nest, f64, result.shape, result)
    outputs[number] = _spread(sums, nest.shape)
    nest.outputs = outputs
    end.operands[number] = Builder.before(end).convert("extf", end.operands[number], f64)
    body = Block(arg_types=[f64])
    body.add_op(plan.YieldOp(Builder.at_end(body).convert("truncf", body.args[0], f32)))
    insert_after(nest, NestOp.of([sums], [result], body))
