"""Takes a long reduction in blocks, so that a sum does not stall and threads can share it."""

import math
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import (
    PatternRewriter,
    RewritePattern,
)

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.transforms.costs import CostsByPlacement
from kina.transforms.decompose import DECOMPOSITIONS, Expansion
from kina.transforms.editing import apply_patterns

_COMBINE: dict[type[k.ReduceOp], type[k.BinaryOp]] = {
    k.SumOp: k.AddOp,
    k.MaxOp: k.MaximumOp,
    k.MinOp: k.MinimumOp,
}
_LONGEST_SCATTERED = 256
"""Terms from axes that are not adjacent, which one accumulator may add up one after another."""


def _nearest_divisor(length: int, aim: int) -> int:
    divisors = [size for size in range(aim // 4, 4 * aim + 1) if length % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / aim)), default=aim)


class SplitScatteredAxes(RewritePattern):
    """A long reduction of axes that are not adjacent takes the last adjacent ones first."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.ReduceOp):
            return
        axes = op.axes.data
        first = [
            axis for position, axis in enumerate(axes) if axes[-1] - axis >= len(axes) - position
        ]
        if first and Tensor.of(op.x).size > _LONGEST_SCATTERED * op.type.size:
            emit = Expansion(op, rewriter)
            emit.finish(type(op)(emit(type(op)(op.x, axes[len(first) :])), first))


@dataclass
class SplitLongAxes(RewritePattern):
    """Reduces blocks and then their results. What is left over is reduced by itself."""

    costs: CostsByPlacement

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.ReduceOp) or not (axes := op.axes.data):
            return
        axis, shape = axes[0], Tensor.of(op.x).shape
        before, after = shape[:axis], shape[axes[-1] + 1 :]
        length = math.prod(shape[axis : axes[-1] + 1])
        costs = self.costs[op.type.placement]
        aim = costs.reduction_block(math.prod(before), length, math.prod(after))
        if aim is None or axes[-1] - axis >= len(axes):
            return
        block = _nearest_divisor(length, aim)
        emit, reduce = Expansion(op, rewriter), type(op)
        blocks, rest = divmod(length, block)

        def in_blocks(x: SSAValue) -> k.ReduceOp:
            split = emit(k.ReshapeOp(x, (*before, blocks, block, *after)))
            return reduce(emit(reduce(split, [axis + 1])), [axis])

        def part(x: SSAValue, start: int, size: int) -> SSAValue:
            at = emit(k.FullOp(Tensor(DType.I64, (), op.type.placement), start))
            return emit(k.SliceOp(x, at, axis, size))

        if not rest:
            return emit.finish(in_blocks(op.x))
        flat = emit(k.ReshapeOp(op.x, (*before, length, *after)))
        most = emit(in_blocks(part(flat, 0, length - rest)))
        emit.finish(_COMBINE[reduce](most, emit(reduce(part(flat, length - rest, rest), [axis]))))


def split_reductions(module: ModuleOp, costs: CostsByPlacement) -> None:
    patterns = [*DECOMPOSITIONS, SplitScatteredAxes(), SplitLongAxes(costs)]
    apply_patterns(module.body, patterns)
