"""Which values depend only on the bound arguments, and which of those a handle keeps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from kina.dialects import kina as k
from kina.symbolic import fixed, is_fixed
from kina.transforms.editing import VIEWS, bytes_of, captures, may_print, values_within
from kina.transforms.simplify.dead_code import has_effect

_CONTROL = (k.ScanOp, k.WhileOp, k.IfOp, k.CheckpointOp)
_UNPACKING = (k.BitAndOp, k.BitOrOp, k.BitXorOp, k.ShiftLeftOp, k.ShiftRightOp)
"""Each field of a byte is as large as the byte, so storing them all would multiply it."""


class Static(NamedTuple):
    """What is known of a value that depends only on the bound arguments."""

    loops: frozenset[k.ScanOp]
    """Those in which it varies. It is stored once for each of their iterations."""
    least: frozenset[SSAValue]
    """The smallest values that it can be made from, or itself."""
    is_storable: bool


def inputs_of(op: Operation) -> list[SSAValue]:
    return [*op.operands, *(x for region in op.regions for x in captures(region.block))]


def item_of(value: SSAValue) -> SSAValue | None:
    """The stack that a loop reads `value` from, if it is such a row."""
    loop = value.block.parent_op() if isinstance(value, BlockArgument) else None
    return loop.operands[loop.body.block.args.index(value)] if isinstance(loop, k.ScanOp) else None


def _has_fixed_sizes(op: Operation) -> bool:
    sizes = (x for inner in op.walk() for x in inner.properties.values())
    if not is_fixed([size.data for size in sizes if isinstance(size, k.SizeAttr)]):
        return False
    return all(is_fixed(k.Tensor.of(value).shape) for value in values_within(op))


class StaticValues:
    def __init__(self, function: FuncOp, bound: Iterable[SSAValue]) -> None:
        self.known = {x: Static(frozenset(), frozenset([x]), True) for x in bound}
        self.ops: list[Operation] = []
        """The ops that make them, in order."""
        self._others: list[Operation] = []
        self._visit(function.body.block, always_runs=True)

    def _stored_bytes(self, values: Iterable[SSAValue]) -> int:
        return sum(_stacked_bytes(value, self.known[value].loops) for value in values)

    def _visit(self, block: Block, always_runs: bool) -> None:
        for op in block.ops:
            if self._is_static(op, always_runs):
                self._add(op)
                continue
            self._others.append(op)
            if isinstance(op, k.ScanOp) and op.length.data != 0:
                for row, item in zip(op.body.block.args[op.carried.data :], op.items, strict=True):
                    if item in self.known and self.known[item].is_storable:
                        self.known[row] = Static(
                            self.known[item].loops | {op}, frozenset([row]), True
                        )
            for region in op.regions if isinstance(op, _CONTROL) else ():
                self._visit(region.block, always_runs=False)

    def _is_static(self, op: Operation, always_runs: bool) -> bool:
        if not op.results or not all(x in self.known for x in inputs_of(op)):
            return False
        may_not_return = has_effect(op) or any(isinstance(x, k.WhileOp) for x in op.walk())
        return (always_runs or not may_not_return) and not may_print(op) and _has_fixed_sizes(op)

    def _add(self, op: Operation) -> None:
        self.ops.append(op)
        inputs = [self.known[x] for x in inputs_of(op)]
        loops = frozenset(loop for each in inputs for loop in each.loops)
        least = frozenset(x for each in inputs for x in each.least)
        limit = self._stored_bytes(least) - isinstance(op, _UNPACKING)
        for result in op.results:
            is_storable = 0 < _stacked_bytes(result, loops) <= limit
            own = frozenset([result]) if is_storable else least
            self.known[result] = Static(loops, own, is_storable)

    def kept(self) -> list[SSAValue]:
        """What the other ops need, as late as it can be had at no more bytes than its source."""
        recomputed = set(self._transposes_of_operands())
        while True:
            kept = self._frontier(recomputed)
            views = defaultdict[SSAValue, list[SSAValue]](list)
            for value in kept:
                views[_viewed(value)].append(value)
            repeated = [
                value
                for whole, parts in views.items()
                if self._stored_bytes(parts) > self._stored_bytes(self.known[whole].least)
                for value in parts
                if value is not whole
            ]
            if not repeated:
                return kept
            recomputed.update(repeated)

    def _frontier(self, recomputed: set[SSAValue]) -> list[SSAValue]:
        kept: dict[SSAValue, None] = {}
        pending, seen = [x for op in self._others for x in self._needs(op)], set[SSAValue]()
        for value in pending:
            if value not in self.known or value in seen:
                continue
            seen.add(value)
            if item := item_of(value):
                pending.append(item)
            elif self.known[value].is_storable and value not in recomputed:
                kept[value] = None
            elif isinstance(value.owner, Operation):
                pending += inputs_of(value.owner)
        return list(kept)

    def _needs(self, op: Operation) -> Sequence[SSAValue]:
        """A stack whose rows are static is needed only if they are."""
        if isinstance(op, k.ScanOp):
            pairs = zip(op.operands, op.body.block.args, strict=True)
            return [operand for operand, argument in pairs if argument not in self.known]
        return op.operands if isinstance(op, _CONTROL) else inputs_of(op)

    def _transposes_of_operands(self) -> Iterator[SSAValue]:
        """A product reads either order in place, and only its target knows which is the better."""
        pending = [x for op in self._others if isinstance(op, k.MatmulOp) for x in op.operands]
        seen = set[SSAValue]()
        for value in pending:
            if value not in self.known or value in seen or isinstance(op := value.owner, Block):
                continue
            seen.add(value)
            if isinstance(op, k.TransposeOp) or not self.known[value].is_storable:
                yield value
                pending += inputs_of(op)


def _stacked_bytes(value: SSAValue, loops: Iterable[k.ScanOp]) -> int:
    return bytes_of([value]) * math.prod(fixed(loop.length.data) for loop in loops)


def _viewed(value: SSAValue) -> SSAValue:
    """The value whose elements `value` only rearranges."""
    while source := value.owner.x if isinstance(value.owner, VIEWS) else item_of(value):
        value = source
    return value
