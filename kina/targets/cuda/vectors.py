"""Moves the small steps around a matrix-vector product into it, since each would cost a launch."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import IntAttr, Placement
from kina.dialects.plan import AllocOp, KernelOp, NestOp, View
from kina.symbolic import all_fixed, fixed, less
from kina.targets.cuda.code_motion import can_pass, neighbours
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.operands import copied_input, is_temporary
from kina.targets.cuda.tile.rows import Rows
from kina.transforms.plan.memory.hazards import Access, accesses, may_overlap
from kina.transforms.plan.rewriting import erase, insert_before


def _step_along_the_row(view: View) -> int:
    return max(all_fixed(view.squeezed().strides), default=0)


def _place(view: View) -> Hashable:
    return view.buffer, view.offset, view.dynamic, _step_along_the_row(view)


def _copy_of(nest: NestOp, inputs: Sequence[View], outputs: dict[int, View]) -> NestOp:
    """With other views, and only the outputs that have these numbers."""
    body = nest.body.clone().detach_block(0)
    end = cast(Operation, body.last_op)
    end.operands = [end.operands[number] for number in outputs]
    combiners = [nest.combiner_names[number] for number in outputs]
    copy = NestOp.of(inputs, list(outputs.values()), body, combiners)
    copy.location = nest.location
    return copy


class _Repeated:
    """The work of a kernel on one row, done again for each of `rows`, into temporaries alone."""

    def __init__(self, rows: Sequence[int], width: int):
        self._rows, self._width = rows, width
        self._made: dict[Hashable, View] = {}
        self.allocs, self.nests = list[AllocOp](), list[NestOp]()

    def view(self, old: View, is_wide: bool) -> View:
        step = _step_along_the_row(old)
        if made := self._made.get(_place(old)):
            return made.with_axes(made.axes[:-1] + [(self._width, min(step, 1))] * is_wide)
        return old.with_axes([(size, 0) for size in self._rows] + [(self._width, step)] * is_wide)

    def add(self, nest: NestOp) -> None:
        is_wide = math.prod(all_fixed(nest.shape)) > 1
        inputs = [self.view(view, is_wide) for view in nest.inputs]
        for view in nest.outputs:
            shape = (*self._rows, view.footprint)
            alloc = AllocOp.of(plan.element_of(view.buffer), math.prod(shape), plan.DEVICE)
            self._made[_place(view)] = View.dense(alloc.buffer, shape)
            self.allocs.append(alloc)
        outputs = (self.view(view, is_wide) for view in nest.outputs)
        self.nests.append(_copy_of(nest, inputs, dict(enumerate(outputs))))


def _is_product(kernel: KernelOp) -> bool:
    """Whether it reduces one axis, and stores only what it makes of each total."""
    nests, rank = kernel.nests, kernel.outer.data
    if kernel.placement is Placement.HOST or not nests or len(nests[0].shape) != rank + 1:
        return False
    stored = (view for nest in nests for view in nest.outputs if not is_temporary(view))
    has_tables = any(nest.tables for nest in nests)
    return nests[0].reduces and not has_tables and not any(any(v.strides[rank:]) for v in stored)


def _is_work_on_one_row(kernel: KernelOp, width: int) -> bool:
    """It must also read nothing of a buffer that it writes, but for what it has just written."""
    nests, made = kernel.nests, set[Hashable]()
    written = {view.buffer for nest in nests for view in nest.outputs}
    for nest in nests:
        if nest.tables or nest.outputs[0].squeezed().shape not in ((), (width,)):
            return False
        if any(view.buffer in written and _place(view) not in made for view in nest.inputs):
            return False
        made.update(map(_place, nest.outputs))
    return True


def _stop_writing(kernel: KernelOp, vector: View) -> None:
    """Leaves only the work for its other results."""
    read: set[Hashable] = set()
    for nest in reversed(kernel.nests):
        kept = {
            number: view
            for number, view in enumerate(nest.outputs)
            if _place(view) in read or not (is_temporary(view) or view.buffer is vector.buffer)
        }
        if kept:
            read.update(map(_place, nest.inputs))
            insert_before(nest, _copy_of(nest, nest.inputs, kept))
        erase(nest)
    for alloc in kernel.temporaries:
        if not alloc.buffer.uses:
            erase(alloc)
    if not kernel.nests:
        erase(kernel)


@dataclass
class MakeVectorInProduct(RewritePattern):
    """Each block makes the vector, such as a row's norm, while its weights are on their way."""

    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, KernelOp) or not _is_product(op):
            return
        if any(len(nest.shape) > op.outer.data for nest in op.nests[1:]):
            return
        for view in op.nests[0].inputs:
            is_vector = (
                view.footprint == view.shape[-1]
                and less(view.shape[-1], view.size)
                and view.strides[-1]
            )
            if is_vector and isinstance(view.buffer.owner, AllocOp) and self._take_in(op, view):
                return

    def _take_in(self, product: KernelOp, vector: View) -> bool:
        *rows, width = all_fixed(vector.shape)
        uses, earlier = accesses(vector.buffer), neighbours(product, forwards=False)
        writes = [use for use in uses if use.is_write]
        if len(uses) != 2 or len(writes) != 1 or _place(writes[0].view) != _place(vector):
            return False
        if not isinstance(maker := writes[0].step, KernelOp) or maker not in earlier:
            return False
        if not _is_work_on_one_row(maker, width) or writes[0].view.footprint != width:
            return False
        if not can_pass(maker, earlier[: earlier.index(maker)]):
            return False
        touched = {view.buffer for nest in maker.nests for view in nest.views}
        if any(view.buffer in touched for nest in product.nests for view in nest.outputs):
            return False

        repeated, (first, *others) = _Repeated(rows, width), product.nests
        for nest in maker.nests:
            repeated.add(nest)
        inputs = [repeated.view(view, True) if view == vector else view for view in first.inputs]
        nests = [*repeated.nests, _copy_of(first, inputs, dict(enumerate(first.outputs)))]
        joined = KernelOp([*repeated.allocs, *nests], len(rows))
        emitter = Rows.of(nests + others, len(rows), self.gpu)
        if emitter is None or not emitter.is_one_wave:
            joined.erase()
            return False
        for op in *repeated.allocs, *nests:
            op.detach()
            insert_before(first, op)
        erase(first)
        _stop_writing(maker, vector)
        return True


def _some_rows(kernel: KernelOp, rows: range, shape: Sequence[int]) -> KernelOp:
    """The work on these of its rows, which lie along one axis and now have that shape."""
    rank, part = kernel.outer.data, kernel.clone()
    for nest in part.nests:
        views: list[View] = []
        for view in nest.loop_views:
            step = _step_along_the_row(view.with_axes(view.axes[:rank]))
            axes = [(size, stride * step) for size, stride in View.dense(view.buffer, shape).axes]
            moved = view.with_axes(axes + view.axes[rank:])
            views.append(moved._replace(offset=view.offset + rows.start * step))
        nest.set_loop_views(views)
    part.outer = IntAttr(len(shape))
    return part


def _store_too(nest: NestOp, number: int, target: View) -> None:
    """Has it store that output in a second place."""
    body = nest.body.detach_block(0)
    end = cast(Operation, body.last_op)
    end.operands = [*end.operands, end.operands[number]]
    combiners = [*nest.combiner_names, plan.STORE]
    insert_before(nest, NestOp.of(nest.inputs, [*nest.outputs, target], body, combiners))
    erase(nest)


@dataclass
class StoreSliceInProduct(RewritePattern):
    """A copy of some of a product's results, as into a cache, becomes their second output.

    That cuts the product into parts, which later share one launch.
    """

    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, KernelOp) or op.placement is Placement.HOST or len(op.nests) != 1:
            return
        (copy,) = op.nests
        if len(copy.views) != 2 or len(copy.inputs) != 1 or copied_input(copy, 0) != 0:
            return
        source, earlier = copy.inputs[0], neighbours(op, forwards=False)
        writes = (use for use in accesses(source.buffer) if use.is_write)
        writes = [use for use in writes if may_overlap(use.view, source)]
        if len(writes) != 1 or not source.is_dense or source.dynamic:
            return
        product, whole = writes[0].step, writes[0].view
        if not isinstance(product, KernelOp) or product not in earlier or not _is_product(product):
            return
        rows = range(start := fixed(source.offset - whole.offset), start + fixed(source.size))
        if whole.dynamic or whole.squeezed().axes != [(whole.size, 1)]:
            return
        if start >= 0 and rows.stop <= fixed(whole.size) and len(whole.shape) == product.outer.data:
            self._cut(product, writes[0], rows, op, earlier[: earlier.index(product)])

    def _cut(
        self,
        product: KernelOp,
        write: Access,
        rows: range,
        copy: KernelOp,
        between: Sequence[Operation],
    ) -> None:
        (target,), nests = copy.nests[0].outputs, product.nests
        if any(view.buffer is target.buffer for nest in nests for view in nest.views):
            return
        part = _some_rows(product, rows, all_fixed(target.shape))
        writer = part.nests[nests.index(cast(NestOp, write.op))]
        can_sink = can_pass(part, between)
        _store_too(writer, write.operand - write.op.read_count, target)
        spans = filter(None, (range(rows.start), range(rows.stop, fixed(write.view.size))))
        others = [_some_rows(product, span, [len(span)]) for span in spans]
        if not (can_sink and all(map(self._is_one_wave, [part, *others]))):
            for each in part, *others:
                each.erase()
            return
        insert_before(product, *others)
        insert_before(copy, part)
        part.location = product.location
        erase(product)
        erase(copy)

    def _is_one_wave(self, kernel: KernelOp) -> bool:
        emitter = Rows.of(kernel.nests, kernel.outer.data, self.gpu)
        return emitter is not None and emitter.is_one_wave
