"""The ops along an axis, restated in simpler ones."""

from kina.dialects import kina as k
from kina.dialects.kina import DType
from kina.transforms.decompose.lines import in_blocks, positions, repeated
from kina.transforms.decompose.overlap_add import overlap_add
from kina.transforms.decompose.restate import Restate
from kina.transforms.decompose.sorting import argsort
from kina.transforms.editing import terminator
from kina.transforms.terms import Term, where

_CUMSUM_BLOCK = 32


def _running_sums(x: Term, axis: int, reverse: bool) -> Term:
    """Those within each block, plus the running sums of the totals of the blocks before it."""
    if not isinstance(length := x.type.shape[axis], int):
        return _one_by_one(x, axis, reverse)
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


def _one_by_one(x: Term, axis: int, reverse: bool) -> Term:
    emit, terms = x.emit, x.cast(DType.F64 if x.type.dtype.is_float else x.type.dtype)
    row, items = terms.type.without([axis]), terms.move_axis(axis, 0).value
    body = emit.new_block([row, row])
    with emit.at(end := terminator(body)):
        end.operands = [(emit.term(body.args[0]) + emit.term(body.args[1])).value] * 2
    emit.insert(
        loop := k.ScanOp([emit.full(row, 0).value], [items], body, x.type.shape[axis], reverse)
    )
    return emit.term(loop.results[1]).move_axis(0, axis).cast(x.type.dtype)


def _cumsum(op: k.CumsumOp, x: Term) -> Term:
    return _running_sums(x, op.axis.data, op.reverse is not None)


EXPAND_OVERLAP_ADD = Restate(k.OverlapAddOp, overlap_add)
EXPAND_CUMSUM = Restate(k.CumsumOp, _cumsum)
EXPAND_ARGSORT = Restate(k.ArgsortOp, argsort)

_WIDER = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.I8: DType.I32, DType.U8: DType.I32}
_WIDER_KEYS = _WIDER | {DType.U32: DType.I64}


def _widened(op: k.CumsumOp | k.ArgsortOp, x: Term) -> Term | None:
    """Leaves sums of 32 or 64 bits, and keys of those widths that are floats or signed."""
    wider = _WIDER if isinstance(op, k.CumsumOp) else _WIDER_KEYS
    if (dtype := wider.get(x.type.dtype)) is None:
        return None
    wide, axis = x.cast(dtype).value, op.axis.data
    if isinstance(op, k.CumsumOp):
        return x.emit(k.CumsumOp(wide, axis, op.reverse is not None)).cast(op.type.dtype)
    return x.emit(k.ArgsortOp(wide, axis, op.type.shape[axis], op.descending is not None))


WIDEN_ALONG_AXIS = Restate(k.CumsumOp | k.ArgsortOp, _widened)
