"""Takes a long reduction in blocks, so that a sum does not stall and threads can share it.

A length that is known only at run time may be short, and so is left to the target's kernel.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from kina.dialects import kina as k
from kina.symbolic import fixed, product, typical
from kina.transforms.costs import CostsByPlacement
from kina.transforms.decompose import DECOMPOSITIONS
from kina.transforms.decompose.restate import Restate
from kina.transforms.editing import LONGEST_F32_SUM, VIEWS, apply_patterns
from kina.transforms.terms import Term

_COMBINE: dict[type[k.ReduceOp], type[k.BinaryOp]] = {
    k.SumOp: k.AddOp,
    k.MaxOp: k.MaximumOp,
    k.MinOp: k.MinimumOp,
}
_LONGEST_SCATTERED = 256
"""Terms from axes that are not adjacent, which one accumulator may add up one after another."""
_MOST_FUSED = 64
"""How many values a search for the views behind a sum visits."""


def _nearest_divisor(length: int, aim: int) -> int:
    divisors = [size for size in range(aim // 4, 4 * aim + 1) if length % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / aim)), default=aim)


def _reduced(op: k.ReduceOp, x: Term, axes: Sequence[int]) -> Term:
    return x.emit(type(op)(x.value, axes))


def _split_scattered_axes(op: k.ReduceOp, x: Term) -> Term | None:
    """A long reduction of axes that are not adjacent takes the last adjacent ones first."""
    axes = op.axes.data
    first = [axis for position, axis in enumerate(axes) if axes[-1] - axis >= len(axes) - position]
    length = product(x.type.shape[axis] for axis in axes)
    if not first or not isinstance(length, int) or length <= _LONGEST_SCATTERED:
        return None
    return _reduced(op, _reduced(op, x, axes[len(first) :]), first)


def _views_behind(x: SSAValue) -> Iterator[Operation]:
    """Those that fusion may bring into a loop that reads `x`."""
    pending, seen = [x], {x}
    while pending and len(seen) < _MOST_FUSED:
        if isinstance(op := pending.pop().owner, VIEWS):
            yield op
        if isinstance(op, (k.ElementwiseOp, *VIEWS)):
            pending += (operand for operand in op.operands if operand not in seen)
            seen.update(op.operands)


def _may_stall(op: k.ReduceOp, length: int) -> bool:
    """Whether one accumulator may take too many terms, since the row is not in order in memory.

    A target's costs count on many lanes, which share a row that is.
    """
    if not isinstance(op, k.SumOp) or op.type.dtype is not k.DType.F32 or length <= LONGEST_F32_SUM:
        return False
    has_many_runs = length > LONGEST_F32_SUM * fixed(k.Tensor.of(op.x).shape[op.axes.data[-1]])
    return any(
        isinstance(view, k.WindowsOp)
        or (isinstance(view, k.TransposeOp) and view.permutation.data[-1] != view.type.rank - 1)
        or (has_many_runs and not isinstance(view, k.ReshapeOp))
        for view in _views_behind(op.x)
    )


def _split_long_axes(costs: CostsByPlacement, op: k.ReduceOp, x: Term) -> Term | None:
    """Reduces blocks and then their results. What is left over is reduced by itself."""
    if not (axes := op.axes.data):
        return None
    axis, shape = axes[0], x.type.shape
    before, after = shape[:axis], shape[axes[-1] + 1 :]
    if not isinstance(length := product(shape[axis : axes[-1] + 1]), int):
        return None
    rows, columns = typical(product(before)), typical(product(after))
    aim = costs[op.type.placement].reduction_block(rows, length, columns)
    if aim is None and _may_stall(op, length):
        aim = _LONGEST_SCATTERED
    if aim is None or axes[-1] - axis >= len(axes):
        return None
    block = _nearest_divisor(length, aim)
    blocks, rest = divmod(length, block)

    def in_blocks(whole: Term) -> Term:
        split = whole.reshape((*before, blocks, block, *after))
        return _reduced(op, _reduced(op, split, [axis + 1]), [axis])

    if not rest:
        return in_blocks(x)
    flat = x.reshape((*before, length, *after))
    most = in_blocks(flat.slice(axis, 0, length - rest))
    left_over = _reduced(op, flat.slice(axis, length - rest, rest), [axis])
    return most.apply(_COMBINE[type(op)], left_over)


def split_reductions(module: ModuleOp, costs: CostsByPlacement) -> None:
    rules = _split_scattered_axes, partial(_split_long_axes, costs)
    apply_patterns(module.body, [*DECOMPOSITIONS, *(Restate(k.ReduceOp, rule) for rule in rules)])
