"""Pads a large image without copying it.

An image that an earlier step makes is written inside its padding. Any other is copied there, which
can take as long as the step that reads it. So that step is cut into a middle, which reads the image
where it is, and borders, which read the padded buffer. Only what the borders need is copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, CopyOp, KernelOp, View
from kina.sizes import ceil_div
from kina.symbolic import Size, at_most, divides, fixed, is_fixed, product, typical
from kina.transforms.plan.estimates import bytes_of, operations
from kina.transforms.plan.memory.hazards import ProgramOrder, accesses
from kina.transforms.plan.rewriting import erase, insert_before, planned_functions, steps_in

_LEAST_BYTES = 1 << 20
"""A smaller copy stays in cache."""
_MOST_WORK = 128
"""For each element of the image. Beside more, the copy does not repay the borders' kernels."""
_LEAST_MIDDLE = 0.75
_LEAST_RUN_BYTES = 512
"""From one border to the next. Each border takes whole cache lines, however thin it is."""

Ranges = Mapping[int, range]
"""The part of some axes, or loops. The others are whole."""


def _part(view: View, ranges: Ranges) -> View:
    axes = ((len(ranges[a]) if a in ranges else n, by) for a, (n, by) in enumerate(view.axes))
    start = sum(view.strides[axis] * part.start for axis, part in ranges.items())
    return view.with_axes(axes)._replace(offset=view.offset + start)


def _coordinates(view: View, shape: Sequence[Size]) -> list[View] | None:
    """For each axis of a buffer's `shape`, a view of where along it the elements of `view` are."""
    axes = range(len(shape))
    units = (View(view.buffer, tuple(shape), tuple(int(a == b) for b in axes)) for a in axes)
    found = [view.placed_in(unit) for unit in units]
    return None if view.dynamic or None in found else cast(list[View], found)


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _hull(parts: Sequence[Ranges]) -> Ranges:
    return {
        axis: range(min(p[axis].start for p in parts), max(p[axis].stop for p in parts))
        for axis in parts[0]
    }


class _PaddedImage(NamedTuple):
    source: View
    target: View
    shape: list[Size]
    """Of the padded buffer."""
    box: Ranges
    """Where the image is, along each padded axis."""

    @staticmethod
    def of(copy: CopyOp) -> "_PaddedImage | None":
        source, target = (v.permuted(copy.target.memory_order).squeezed() for v in copy.views)
        if source.strides[-1:] != (1,) or target.strides[-1] != 1:
            return None
        pitches = list(pairwise((plan.size_of(target.buffer), *target.strides)))
        if not all(divides(inner, outer) for outer, inner in pitches):
            return None
        shape = [outer // inner for outer, inner in pitches]
        if not (along := _coordinates(target, shape)):
            return None
        spans = {a: x.span() for a, x in enumerate(along) if x.span() != (0, shape[a])}
        if not spans or not all(is_fixed((*span, shape[a])) for a, span in spans.items()):
            return None
        box = {axis: range(*map(fixed, span)) for axis, span in spans.items()}
        run = typical(product(target.shape[max(box) :])) * plan.itemsize(target.buffer)
        return _PaddedImage(source, target, shape, box) if run >= _LEAST_RUN_BYTES else None

    def touched_by(self, view: View) -> Ranges:
        """The part of the image that a view of the padded buffer may have."""
        along, parts = _coordinates(view, self.shape), dict[int, range]()
        for axis, inside in self.box.items():
            part = inside
            if along and is_fixed(span := along[axis].span()):
                part = _common(range(*map(fixed, span)), inside)
            parts[axis] = range(part.start - inside.start, part.stop - inside.start)
        return parts

    def middle(self, reads: Sequence[View], loops: Sequence[int]) -> Ranges | None:
        """The part of some of `loops` in which `reads` see no padding."""
        middle: dict[int, range] = {}
        for view in reads:
            if not (along := _coordinates(view, self.shape)):
                return None
            for axis, inside in self.box.items():
                x = along[axis]
                moving = [loop for loop in loops if x.strides[loop]]
                if len(moving) != 1 or not is_fixed((*x.span(), *x.axes[moving[0]])):
                    return None
                (loop,), (count, step) = moving, map(fixed, x.axes[moving[0]])
                first, stop = map(fixed, _part(x, {loop: range(1)}).span())
                own = range(ceil_div(inside.start - first, step), (inside.stop - stop) // step + 1)
                middle[loop] = _common(own, middle.get(loop, range(count)))
        return middle

    def in_source(self, view: View) -> View:
        """`view`, which sees no padding, as a view of the image itself."""
        along = list(zip(_coordinates(view, self.shape) or (), self.source.strides, strict=True))
        strides = (sum(x.strides[loop] * by for x, by in along) for loop in range(len(view.shape)))
        start = sum(x.offset * by for x, by in along)
        start -= sum(inside.start * self.source.strides[a] for a, inside in self.box.items())
        moved = self.source._replace(offset=self.source.offset + start)
        return moved.with_axes(zip(view.shape, strides, strict=True))


Step = KernelOp | ContractOp


def _loop_views(step: Step) -> list[View]:
    if isinstance(step, ContractOp):
        return step.over_all_loops()
    return [view for nest in step.nests for view in nest.loop_views]


def _set_loop_views(step: Step, views: Sequence[View]) -> None:
    if isinstance(step, ContractOp):
        return step.set_loops(views, step.ranks.data)
    remaining = iter(views)
    for nest in step.nests:
        nest.set_loop_views([next(remaining) for _ in nest.loop_views])


def _independent_loops(step: Step) -> list[int]:
    if isinstance(step, ContractOp):
        return list(range(sum(step.ranks.data[:2])))
    first, *others = step.nests
    shared = [a for a in first.parallel_axes if not others or a < step.outer.data]
    return [a for a in shared if all(a in nest.parallel_axes for nest in others)]


def _work(step: Step) -> Size:
    is_product = isinstance(step, ContractOp)
    return product(step.loops.sizes) if is_product else sum(map(operations, step.nests))


def _only_reader(copy: CopyOp, image: _PaddedImage, order: ProgramOrder) -> Step | None:
    """The step that reads the padded buffer, if it would find the same image in the source."""
    uses = [use for use in accesses(copy.target.buffer) if use.op is not copy]
    step, *others = {use.step for use in uses if not use.is_write} or [None]
    if others or not isinstance(step, Step) or step.parent is not copy.parent:
        return None
    start, stop = order.start[copy], order.end[step] + 1
    if stop <= start or any(use.role == "tables" for use in uses):
        return None
    writes = (use for use in uses if use.is_write)
    if any(use.step is step or all(image.touched_by(use.view).values()) for use in writes):
        return None
    during = order.accesses_during(copy.source.buffer, start, stop)
    return None if any(use.is_write for use in during) else step


def _borders(middle: Ranges, shape: Sequence[Size]) -> Iterator[Ranges]:
    done: dict[int, range] = {}
    for loop, inside in sorted(middle.items()):
        for side in filter(None, (range(inside.start), range(inside.stop, fixed(shape[loop])))):
            yield {**done, loop: side}
        done[loop] = inside


def _piece(step: Step, ranges: Ranges) -> Step:
    """A copy of `step` for a part of its loops. Its own temporaries still start at 0."""
    piece = step.clone()
    parts = (_part(view, ranges) for view in _loop_views(piece))
    _set_loop_views(
        piece,
        [
            part._replace(offset=whole.offset) if piece.is_ancestor(part.buffer.owner) else part
            for part, whole in zip(parts, _loop_views(piece), strict=True)
        ],
    )
    insert_before(step, piece)
    return piece


def _split(copy: CopyOp, order: ProgramOrder) -> bool:
    padded, image = copy.target.buffer, _PaddedImage.of(copy)
    if not image or not (step := _only_reader(copy, image, order)):
        return False
    reads = [view for view in _loop_views(step) if view.buffer is padded]
    middle = image.middle(reads, _independent_loops(step))
    if not middle or typical(_work(step)) > _MOST_WORK * typical(copy.source.size):
        return False
    if typical(_part(reads[0], middle).size) < _LEAST_MIDDLE * typical(reads[0].size):
        return False
    views = _loop_views(piece := _piece(step, middle))
    _set_loop_views(piece, [image.in_source(v) if v.buffer is padded else v for v in views])
    for border in _borders(middle, reads[0].shape):
        needed = _hull([image.touched_by(_part(view, border)) for view in reads])
        if all(needed.values()):
            insert_before(step, CopyOp.on(_part(image.source, needed), _part(image.target, needed)))
        _piece(step, border)
    erase(step)
    erase(copy)
    return True


def _is_large_copy(op: Operation) -> bool:
    """Within the host's memory, to a temporary."""
    if not isinstance(op, CopyOp) or op.placement is not Placement.HOST or op.is_transfer:
        return False
    is_temporary = isinstance(op.target.buffer.owner, plan.AllocOp)
    size = bytes_of(op.source)  # a run-time batch may turn out to be one image
    return is_temporary and typical(size) >= _LEAST_BYTES and at_most(_LEAST_BYTES // 4, size)


class SplitBordersPass(ModulePass):
    """Read the middle of a large padded image where it is, and copy only its edges."""

    name = "kina-split-borders"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in planned_functions(op):
            order = None
            for copy in filter(_is_large_copy, steps_in(function)):
                order = order or ProgramOrder(function)
                if _split(cast(CopyOp, copy), order):
                    order = None
