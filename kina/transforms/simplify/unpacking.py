"""Restates the joining of a byte's two halves as elementwise work, which a product can absorb."""

from collections.abc import Callable, Iterable

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.transforms.terms import Terms, where

_FUSIBLE = k.ElementwiseOp, k.ReshapeOp, k.TransposeOp, k.BroadcastOp
_MOST_STEPS = 10
"""A longer chain is not cheap, and so is stored anyway."""


def _reached(start: SSAValue, step: Callable[[SSAValue], Iterable[SSAValue]]) -> set[SSAValue]:
    found, last = {start}, {start}
    for _ in range(_MOST_STEPS):
        last = {following for value in last for following in step(value)} - found
        found |= last
    return found


def _made_from(value: SSAValue) -> Iterable[SSAValue]:
    return value.owner.operands if isinstance(value.owner, _FUSIBLE) else ()


def _users(value: SSAValue) -> Iterable[Operation]:
    return (use.operation for use in value.uses)


def _made_into(value: SSAValue) -> Iterable[SSAValue]:
    return (user.results[0] for user in _users(value) if isinstance(user, _FUSIBLE))


def _unpacks(low: SSAValue, high: SSAValue) -> bool:
    """Whether the two are made, element by element, from one tensor of integers."""
    shared = _reached(low, _made_from) & _reached(high, _made_from)
    types = (
        k.Tensor.of(value) for value in shared if not isinstance(value.owner, k.FullOp | k.SizeOp)
    )
    return any(each.dtype.is_integer and each.size == k.Tensor.of(low).size for each in types)


def _feeds_a_product(value: SSAValue) -> bool:
    users = (user for each in _reached(value, _made_into) for user in _users(each))
    return any(isinstance(user, k.MatmulOp) for user in users)


class SelectUnpackedHalves(RewritePattern):
    """`concat((b & 15, b >> 4))` would be stored. A choice by position is made as it is read."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ConcatOp, rewriter: PatternRewriter, /) -> None:
        if len(op.parts) != 2 or op.parts[0].type != op.parts[1].type:
            return
        if not _unpacks(*op.parts) or not _feeds_a_product(op.result):
            return
        emit, axis, shape = Terms(op, op.location), op.axis.data, k.Tensor.of(op.parts[0]).shape
        both = (*shape[:axis], 2, *shape[axis:])
        low, high = (emit.term(part).spread([axis], both) for part in op.parts)
        position = emit(k.IotaOp(k.Tensor(k.DType.I32, both, op.type.placement), axis))
        rewriter.replace(op, [], [where(position.equals(0), low, high).merge_axes(axis).value])


PATTERNS = (SelectUnpackedHalves(),)
