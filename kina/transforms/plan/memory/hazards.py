"""Decides whether two buffers can share memory: whether a write would clobber a later read."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple, cast

from xdsl.dialects import arith, func, scf
from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.plan import DynamicOffset, Span, View
from kina.dialects.reshaping import row_and_column
from kina.symbolic import Size, at_most, divides
from kina.transforms.plan.rewriting import LOOPS


class Access(NamedTuple):
    op: plan.AccessOp
    operand: int
    view: View

    @property
    def is_write(self) -> bool:
        return self.operand >= self.op.read_count

    @property
    def role(self) -> str:
        return self.op.role(self.operand)

    @property
    def step(self) -> Operation:
        """What runs as a unit: the op, or the kernel that it is in."""
        parent = self.op.parent_op()
        return parent if isinstance(parent, plan.KernelOp) else self.op


def accesses(buffer: SSAValue) -> list[Access]:
    ops = ((cast(plan.AccessOp, use.operation), use.index) for use in buffer.uses)
    return [Access(op, operand, op.views[operand]) for op, operand in ops]


def _shared_offsets(first: View, second: View) -> list[DynamicOffset]:
    """The dynamic offsets that move both views equally."""
    return [d for d in first.dynamic if first.dynamic.count(d) == second.dynamic.count(d) == 1]


def _columns(view: View, width: Size, ignoring: Sequence[DynamicOffset]) -> Span:
    """The columns that `view` touches, if its buffer were a matrix of this width."""
    _, start = row_and_column(view.offset, width)
    axes = [*view.axes, *((d.limit, d.stride) for d in view.dynamic if d not in ignoring)]
    reach = sum((size - 1) * stride for size, stride in axes if not divides(width, stride))
    return Span(start, start + reach + 1)


def may_overlap(first: View, second: View) -> bool:
    """False if two views of one buffer surely share no element, for equal dynamic offsets."""
    shared = _shared_offsets(first, second)
    one, other = first.span(shared), second.span(shared)
    if at_most(one.stop, other.start) or at_most(other.stop, one.start):
        return False
    if first.dynamic != second.dynamic:
        return True

    for width in filter(None, first.strides):
        for left, right in permutations(_columns(view, width, shared) for view in (first, second)):
            if at_most(left.stop, right.start) and at_most(right.stop, width):
                return False
    return True


def counts_iterations(index: SSAValue, loop: scf.ForOp) -> bool:
    """Whether `index` differs on each iteration of `loop`."""
    iteration, owner = loop.body.block.args[0], index.owner
    if isinstance(owner, arith.SubiOp) and isinstance(
        owner.lhs.owner, arith.ConstantOp | plan.SizeOp
    ):
        return owner.rhs is iteration
    return index is iteration


def _stay_in_step(first: View, second: View, step: DynamicOffset, loop: scf.ForOp) -> bool:
    """Whether both views lie within one stride of `step`, wherever that has taken them.

    That may hold only of their columns, as when the loop runs along an inner axis of the buffer.
    Two elements of different iterations are then less than a row apart, but for whole rows.
    """
    shared = _shared_offsets(first, second)
    fixed = [step, *(offset for offset in shared if not loop.is_ancestor(offset.index_value.owner))]

    def fit(*spans: Span) -> bool:
        return all(at_most(a.stop - b.start, step.stride) for a in spans for b in spans)

    strides = (*first.strides, *(offset.stride for offset in first.dynamic), *second.strides)
    return fit(first.span(fixed), second.span(fixed)) or any(
        fit(_columns(first, width, fixed), _columns(second, width, fixed))
        for width in filter(None, strides)
        if at_most(step.limit * step.stride, width)
    )


def _iterations_are_apart(first: View, second: View, loop: Operation) -> bool:
    """Whether no element that one view has on some iteration is in the other on a later one."""
    return isinstance(loop, scf.ForOp) and any(
        _stay_in_step(first, second, offset, loop)
        for offset in _shared_offsets(first, second)
        if counts_iterations(offset.index_value, loop)
    )


def _blocks_around(op: Operation) -> Iterator[Block]:
    while op.parent is not None and (parent := op.parent_op()) is not None:
        yield op.parent
        op = parent


class ProgramOrder:
    """The order in which a function's ops are written. It stays valid as ops are erased."""

    def __init__(self, function: func.FuncOp):
        self.start: dict[Operation, int] = {}
        self.end: dict[Operation, int] = {}
        self._times: dict[SSAValue, list[int]] = defaultdict(list)
        self._number(function)
        self._ops = list(self.start)

    def _number(self, op: Operation) -> None:
        self.start[op] = len(self.start)
        for operand in op.operands:
            self._times[operand].append(self.start[op])
        if not isinstance(op, plan.AccessOp):
            for child in (child for region in op.regions for child in region.block.ops):
                self._number(child)
        self.end[op] = len(self.start) - 1

    def accesses_during(self, buffer: SSAValue, start: int, stop: int) -> Iterator[Access]:
        """Uses a binary search, since a buffer that is updated in place has many accesses."""
        times = self._times[buffer]
        for n in range(bisect.bisect_left(times, start), bisect.bisect_left(times, stop)):
            op = cast(plan.AccessOp, self._ops[times[n]])
            if op.parent is not None and (n == 0 or times[n - 1] != times[n]):
                views = enumerate(op.views)
                yield from (Access(op, at, view) for at, view in views if view.buffer is buffer)

    def relocate(self, moved: Iterable[Access]) -> None:
        """Makes each op use the view that its access holds."""
        for op, operand, view in moved:
            views = op.views
            views[operand] = view
            op.set_views(views)
            bisect.insort(self._times[view.buffer], self.start[op])

    def lifetime(self, uses: Iterable[Access], block: Block) -> range:
        """From the first op of `block` that holds one of `uses` to the end of the last."""
        tops = [cast(Operation, block.find_ancestor_op_in_block(use.op)) for use in uses]
        return range(min(self.start[op] for op in tops), max(self.end[op] for op in tops) + 1)

    def clobbers(self, write: Access, read: Access, scope: Block) -> bool:
        """Whether `read` can see what `write` wrote, within one run of `scope`."""
        around_read = set(_blocks_around(read.op))
        exclusive = False
        for block in _blocks_around(write.op):
            parent = cast(Operation, block.parent_op())
            if block is scope:
                break
            holds_both = any(region.block in around_read for region in parent.regions)
            if not isinstance(parent, LOOPS):
                exclusive |= holds_both and block not in around_read
            elif holds_both and not _iterations_are_apart(write.view, read.view, parent):
                return True
        if exclusive or not may_overlap(write.view, read.view):
            return False
        if write.step is read.step:
            return not self._in_lockstep(write, read)
        return self.start[write.op] < self.start[read.op]

    def _in_lockstep(self, write: Access, read: Access) -> bool:
        """Whether one kernel reads each element for the last time before it writes that element."""
        if write.view.layout != read.view.layout or self.start[write.op] < self.start[read.op]:
            return False
        output = write.operand - write.op.read_count
        if isinstance(write.op, plan.NestOp) and isinstance(read.op, plan.NestOp):
            return write.op.combiner_names[output] == plan.STORE and read.role == "inputs"
        if isinstance(write.op, plan.ContractOp):
            is_final = write.op is read.op and not write.op.stores_the_sum(output)
            return is_final and read.role == "inputs"
        return isinstance(write.op, plan.CopyOp)

    def any_clobbers(self, new: Sequence[Access], old: Sequence[Access], scope: Block) -> bool:
        """Whether a write among `new` would spoil a read among `old`, were their buffers one."""
        reads = [access for access in old if not access.is_write]
        in_place = {
            (read.op, read.view.layout) for read in reads if isinstance(read.op, plan.CopyOp)
        }
        writes = (w for w in new if w.is_write and (w.op, w.view.layout) not in in_place)
        return any(self.clobbers(write, read, scope) for write in writes for read in reads)
