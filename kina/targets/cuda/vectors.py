"""Has each block of a matrix-vector product make the vector for itself.

The vector is often the norm of one row. That takes less time than its own launch would, and the
product's weights are on their way meanwhile.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import AllocOp, KernelOp, NestOp, View
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.motion import can_pass, neighbours
from kina.targets.cuda.operands import is_temporary
from kina.targets.cuda.tile.rows import Rows
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.rewriting import erase, insert_before


def _step_along_the_row(view: View) -> int:
    return max(view.squeezed().strides, default=0)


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
        is_wide = math.prod(nest.shape) > 1
        inputs = [self.view(view, is_wide) for view in nest.inputs]
        for view in nest.outputs:
            shape = (*self._rows, view.footprint)
            alloc = AllocOp.of(plan.element_of(view.buffer), math.prod(shape), plan.DEVICE)
            self._made[_place(view)] = View.dense(alloc.buffer, shape)
            self.allocs.append(alloc)
        outputs = (self.view(view, is_wide) for view in nest.outputs)
        self.nests.append(_copy_of(nest, inputs, dict(enumerate(outputs))))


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
    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, KernelOp) or op.placement is Placement.HOST or not op.nests:
            return
        first = op.nests[0]
        if first.tables or not first.reduces or len(first.shape) != op.outer.data + 1:
            return
        for view in first.inputs:
            is_vector = view.footprint == view.shape[-1] < view.size and view.strides[-1]
            if is_vector and isinstance(view.buffer.owner, AllocOp) and self._take_in(op, view):
                return

    def _take_in(self, product: KernelOp, vector: View) -> bool:
        *rows, width = vector.shape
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
        schedule = Rows.of(nests + others, len(rows), self.gpu)
        if schedule is None or not schedule.is_one_wave:
            joined.erase()
            return False
        for op in *repeated.allocs, *nests:
            op.detach()
            insert_before(first, op)
        erase(first)
        _stop_writing(maker, vector)
        return True
