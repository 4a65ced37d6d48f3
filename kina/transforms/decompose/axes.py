"""The ops along an axis, restated in simpler ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement
from kina.transforms.decompose.lines import in_blocks, positions, repeated
from kina.transforms.decompose.overlap_add import overlap_add
from kina.transforms.decompose.sorting import argsort
from kina.transforms.editing import replace
from kina.transforms.terms import Term, Terms, where

_CUMSUM_BLOCK = 32


def _running_sums(x: Term, axis: int, reverse: bool) -> Term:
    """Those within each block, plus the running sums of the totals of the blocks before it."""
    length = x.type.shape[axis]
    if length <= 2 * _CUMSUM_BLOCK:
        terms = repeated(x, axis + 1, length)
        counts = positions(terms, axis).apply(
            k.GeOp if reverse else k.LeOp, positions(terms, axis + 1)
        )
        return where(counts, terms, 0).sum([axis])
    blocks = in_blocks(x.pad(axis, 0, -length % _CUMSUM_BLOCK), axis, _CUMSUM_BLOCK)
    within = _running_sums(blocks, axis + 1, reverse)
    totals = within.slice(axis + 1, 0 if reverse else _CUMSUM_BLOCK - 1, 1)
    others = totals.slice(axis, int(reverse), totals.type.shape[axis] - 1)
    before = _running_sums(others, axis, reverse).pad(axis, int(not reverse), int(reverse))
    return (before.broadcast(within.type.shape) + within).merge_axes(axis).slice(axis, 0, length)


def _cumsum(op: k.CumsumOp, x: Term) -> Term:
    return _running_sums(x, op.axis.data, op.reverse is not None)


@dataclass
class Restate(RewritePattern):
    """Replaces each op of one kind, on one placement or on any, by what `rule` makes of it."""

    kind: type[k.AxisOp]
    rule: Callable[[Any, Term], Term]
    placement: Placement | None = None

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.AxisOp, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, self.kind) or self.placement not in (None, op.type.placement):
            return
        before = op.prev_op
        result = self.rule(op, Terms(op, op.location).term(op.x))
        new = op.prev_op
        while new is not None and new is not before:  # so that other patterns see them too
            for inner in new.walk():
                rewriter.handle_operation_insertion(inner)
            new = new.prev_op
        rewriter.replace(op, [], [result.value])


EXPAND_OVERLAP_ADD = Restate(k.OverlapAddOp, overlap_add)
EXPAND_CUMSUM = Restate(k.CumsumOp, _cumsum)
EXPAND_ARGSORT = Restate(k.ArgsortOp, argsort)

_WIDER = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.I8: DType.I32, DType.U8: DType.I32}
_WIDER_KEYS = _WIDER | {DType.U32: DType.I64}


class WidenAlongAxis(RewritePattern):
    """Leaves sums of 32 or 64 bits, and keys of those widths that are floats or signed."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.CumsumOp | k.ArgsortOp, rewriter: PatternRewriter, /) -> None:
        wider = _WIDER if isinstance(op, k.CumsumOp) else _WIDER_KEYS
        if (dtype := wider.get(k.Tensor.of(op.x).dtype)) is None:
            return
        x, axis = k.CastOp(op.x, dtype), op.axis.data
        if isinstance(op, k.CumsumOp):
            sums = k.CumsumOp(x.result, axis, op.reverse is not None)
            replace(rewriter, op, x, sums, k.CastOp(sums.result, op.type.dtype))
        else:
            count, descending = op.type.shape[axis], op.descending is not None
            replace(rewriter, op, x, k.ArgsortOp(x.result, axis, count, descending))
