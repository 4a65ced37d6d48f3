"""Groups nests into kernels, so that values pass between them in registers or in cache.

A block is read backwards, and a nest joins the group of its earliest reader if their rows line up.
A group runs where its last member stood, or later. So work only ever moves later, past nothing that
needs it, and neither a cycle nor a read ahead of its index check can arise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.kina import Shape
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.views import placed_in_each
from kina.symbolic import Size, at_most, is_fixed, less, product, typical
from kina.transforms.costs import CostsByPlacement
from kina.transforms.plan.fusion.stages import merge_stages
from kina.transforms.plan.memory.updates import updates_in
from kina.transforms.plan.rewriting import readers

_MOST_NESTS, _MOST_REDUCTIONS = 512, 16
"""In one kernel, since LLVM's time grows faster than the length of a function."""
_SMALL = 1 << 14
"""Storing this many elements and reading them later costs next to nothing."""
_MARGIN = 8
"""How many times its typical length a row of a run-time size is expected to have."""
_FEW_ROWS = 4
"""A row is one thread's work, so with fewer rows none of a run-time size is fused."""


@dataclass(eq=False)
class _Group:
    nests: list[NestOp]
    position: float
    shapes: set[Shape]
    outer: int
    """How many leading axes the nests share, such that each row needs only its own."""
    deadline: float
    """The position of the first update of a buffer that it reads, which it must stay ahead of."""
    pointwise: bool = True
    """Whether the nests make one loop, with every value read at the point where it is made."""


def _parallel_prefix(nest: NestOp) -> int:
    strides = nest.layouts.data[-1].strides
    return strides.index(0) if 0 in strides else len(strides)


def _shared_rows(write: View, read: View) -> int:
    """How many leading axes select, in `read`, only what the same position of `write` made."""
    rows = 0
    for made, used in zip(write.axes, read.axes, strict=False):
        end = read.offset + read.extent(rows + 1)
        if made != used or not made[1] or not at_most(end, made[1]):
            break
        rows += 1
    return rows


def _result(op: plan.AccessOp) -> SSAValue:
    return op.operands[op.read_count]


def _remapped(nest: NestOp, read: View) -> list[View] | None:
    """The inputs with which `nest` would make just the elements of its result that `read` names."""
    return None if read.dynamic else placed_in_each(read, nest.inputs)


class _BlockFusion:
    def __init__(self, block: Block, costs: CostsByPlacement):
        self._block, self._costs = block, costs
        self._positions = {op: position for position, op in enumerate(block.ops)}
        self._groups: dict[Operation, _Group] = {}
        self._updates = {old.buffer: self._positions[op] for op, old in updates_in(block)}
        self._barrier = 0
        """The position of the next op that might write what an earlier nest reads."""

    def run(self) -> None:
        ops = list(self._block.ops)
        for op in reversed(ops):
            if isinstance(op, NestOp):
                self._add(op)
            elif isinstance(op, plan.ContractOp):
                self._join_readers(op)
            elif not isinstance(op, plan.AllocOp) and op.dialect_name() != "arith":
                self._barrier = self._positions[op]
        ordered: list[tuple[float, Operation]] = [
            (self._positions[op], op)
            for op in ops
            if not isinstance(op, NestOp) and not isinstance(op, plan.AllocOp)
        ]
        for group in dict.fromkeys(self._groups.values()):
            nests = sorted(group.nests, key=self._positions.__getitem__)
            ordered.append((group.position, merge_stages(nests, group.outer)))
        for _, op in sorted(ordered, key=lambda pair: pair[0]):
            if op.parent is not None:
                op.detach()
            self._block.add_op(op)

    def _position(self, op: Operation) -> float:
        if op in self._groups:
            return self._groups[op].position
        return self._positions[cast(Operation, self._block.find_ancestor_op_in_block(op))]

    def _add(self, nest: NestOp) -> None:
        self._join_readers(nest)
        users = readers(_result(nest), nest)
        first = min(users, key=lambda reader: self._position(reader[0]), default=None)
        target = self._groups.get(first[0]) if first else None
        if self._start(nest, target) or not first:
            return
        if (
            target
            and not nest.reduces
            and self._start_reshaped(nest, first[0].views[first[1]], target)
        ):
            return
        if typical(product(nest.shape)) <= _SMALL:
            # Delay a small nest, so that large nests before it can move down to join their readers.
            limit = min(self._position(first[0]), self._barrier)
            self._groups[nest].position = max(self._positions[nest], math.nextafter(limit, 0))

    def _start_reshaped(self, nest: NestOp, read: View, target: _Group) -> bool:
        """Where only a reshape stands between `nest` and its reader, tries the reader's shape."""
        views = nest.views
        if not read.is_dense or read.size != views[-1].size:
            return False
        if (reads := _remapped(nest, read)) is None:
            return False
        nest.set_loop_views([*reads, read])
        if self._start(nest, target):
            return True
        nest.set_views(views)
        return self._start(nest, None)

    def _start(self, nest: NestOp, target: _Group | None) -> bool:
        """Puts `nest` in a group of its own, and that into `target` if it fits."""
        position = self._positions[nest]
        updates = (self._updates.get(buffer, -1) for buffer in nest.operands)
        deadline = min((update for update in updates if update > position), default=math.inf)
        group = _Group([nest], position, {nest.shape}, _parallel_prefix(nest), deadline)
        self._groups[nest] = group
        return target is not None and self._sink(group, target)

    def _join_readers(self, writer: plan.AccessOp) -> None:
        """Tries to have the groups that read one value read it together."""
        size = typical(plan.size_of(_result(writer)))
        found = {
            self._groups.get(reader)
            for reader, position in readers(_result(writer), writer)
            # A broadcast is cheap to read twice.
            if typical(product(reader.layouts.data[position].shape)) <= size
        }
        groups = sorted(filter(None, found), key=lambda group: group.position)
        for earlier, later in pairwise(groups):
            self._sink(earlier, later)

    def _sink(self, group: _Group, target: _Group) -> bool:
        """Moves the nests of `group` into the later `target`, unless that is wrong or unwise."""
        if _is_too_long(group, target) or target.position > group.deadline:
            return False
        shapes = group.shapes | target.shapes
        outer = min(group.outer, target.outer, _common_prefix(list(shapes)))
        pointwise = group.pointwise and target.pointwise and len(shapes) == 1
        for nest in group.nests:
            write = nest.writes[0]
            for reader, position in readers(write.buffer, nest):
                if self._groups.get(reader) is target:
                    read, is_table = reader.views[position], reader.role(position) == "tables"
                    if read.dynamic:  # the caller adds these, and has no address for a temporary
                        return False
                    outer = min(outer, 0 if is_table else _shared_rows(write, read))
                    pointwise &= read == write and not is_table and not nest.reduces
                elif (
                    self._groups.get(reader) is not group
                    and self._position(reader) <= target.position
                ):
                    return False
        # A lone reduction can share out any of its parallel axes, but several only leading ones.
        is_one_loop = pointwise and (
            not any(n.reduces for n in group.nests) or _reduce_as_one(group.nests + target.nests)
        )
        costs, rows = self._costs[group.nests[0].placement], product(group.nests[0].shape[:outer])
        row = max(_expected_length(product(shape[outer:]), rows) for shape in shapes)
        if not is_one_loop and row > costs.longest_fused_row(typical(rows)):
            return False
        target.nests += group.nests
        target.deadline = min(target.deadline, group.deadline)
        target.shapes, target.outer, target.pointwise = shapes, outer, pointwise
        self._groups.update(dict.fromkeys(group.nests, target))
        return True


def _reduce_as_one(nests: Sequence[NestOp]) -> bool:
    """Whether all that reduce take the same run-time axes. A target splits those after fusion."""
    reduced = {
        tuple((axis, size) for axis, (size, stride) in enumerate(nest.writes[0].axes) if not stride)
        for nest in nests
        if nest.reduces
    }
    return len(reduced) == 1 and not is_fixed([size for _, size in reduced.pop()])


def _expected_length(row: Size, rows: Size) -> float:
    """Of one of the rows of a kernel. A run-time one is taken to be longer than is typical.

    To leave a short row unfused costs a launch, but to fuse a long one costs the cache and threads.
    """
    if isinstance(row, int):
        return row
    return math.inf if less(rows, _FEW_ROWS) else _MARGIN * typical(row)


def _is_too_long(group: _Group, target: _Group) -> bool:
    if len(group.nests) + len(target.nests) > _MOST_NESTS:
        return True
    added = sum(nest.reduces for nest in group.nests)
    return added > 0 and added + sum(nest.reduces for nest in target.nests) > _MOST_REDUCTIONS


def _common_prefix(shapes: Sequence[Shape]) -> int:
    columns = list(zip(*shapes, strict=False))
    return next((axis for axis, sizes in enumerate(columns) if len(set(sizes)) > 1), len(columns))


def group_nests(block: Block, costs: CostsByPlacement) -> None:
    """Leaves every nest of `block` in a kernel."""
    if any(isinstance(op, NestOp) for op in block.ops):
        _BlockFusion(block, costs).run()
