"""The ops along an axis, restated in simpler ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement
from kina.transforms.editing import replace, terminator
from kina.transforms.terms import Term, Terms, where


def _along(line: Term, axis: int, shape: k.Shape) -> Term:
    """`line`, with its axes from `axis` on, repeated along the other axes of `shape`."""
    trailing = len(shape) - axis - line.type.rank
    return line.reshape((*line.type.shape, *[1] * trailing)).broadcast(shape)


def _take(x: Term, line: Term, axis: int) -> Term:
    """`x` at the positions along `axis` that the vector `line` lists."""
    index = _along(line, axis, k.with_size(x.type.shape, axis, line.type.size))
    return x.emit(k.TakeAlongAxisOp(x.value, index.value, axis))


def _both(first: Term, *others: Term) -> Term:
    return first.apply(k.AndOp, _both(*others)) if others else first


def _overlap_add(op: k.OverlapAddOp, x: Term) -> Term:
    """Each position looks up the elements that land on it, so that no two write to one place."""
    axis, stride, dilation = op.axis.data, op.stride.data, op.dilation.data
    (count, size), length = x.type.shape[axis : axis + 2], op.type.shape[axis]
    if dilation == 1 and (size <= stride or count == 1):
        spaced = x.pad(axis + 1, 0, stride - size if count > 1 else 0).merge_axes(axis)
        missing = length - spaced.type.shape[axis]
        return spaced.pad(axis, 0, max(missing, 0)).slice(axis, 0, length)

    covering = min(count, (size - 1) * dilation // stride + 1)
    dtype = DType.I32 if max(length, count * size) in DType.I32.integers else DType.I64
    grid = k.Tensor(dtype, (min(covering, size), length), x.type.placement)
    term, position = (x.emit(k.IotaOp(grid, each)) for each in (0, 1))
    if size < covering:
        tap, window = term, (position - term * dilation).apply(k.DivOp, stride)
    else:
        window = position.apply(k.DivOp, stride).apply(k.MinimumOp, count - 1) - term
        tap = (position - window * stride).apply(k.DivOp, dilation)
    lands = _both(
        (window * stride + tap * dilation).equals(position),
        window.apply(k.GeOp, 0),
        window.apply(k.LtOp, count),
        tap.apply(k.LtOp, size),
    )
    index = where(lands, window * size + tap, 0).reshape((grid.size,))
    shape = (*x.type.shape[:axis], *grid.shape, *x.type.shape[axis + 2 :])
    found = _take(x.merge_axes(axis), index, axis).reshape(shape)
    return where(_along(lands, axis, shape), found, 0).sum([axis])


def _cumsum(op: k.CumsumOp, x: Term) -> Term:
    """Each step doubles how far back a sum reaches, so its error is that of a tree of sums."""
    axis, length, reach = op.axis.data, op.type.shape[op.axis.data], 1
    while reach < length:
        sums = x.slice(axis, 0, length - reach) + x.slice(axis, reach, length - reach)
        if op.reverse is None:
            x = x.emit.concat([x.slice(axis, 0, reach), sums], axis)
        else:
            x = x.emit.concat([sums, x.slice(axis, length - reach, reach)], axis)
        reach *= 2
    return x


def _bitonic_masks(length: int) -> list[int]:
    """At each step of the network, position `i` is compared with `i ^ mask`.

    Every comparison puts the smaller element first, so partners past the end can be skipped.
    """
    masks: list[int] = []
    for bits in range(1, (length - 1).bit_length() + 1):
        masks += [(1 << bits) - 1, *(1 << bit for bit in reversed(range(bits - 1)))]
    return masks


def _is_less(a: Term, b: Term) -> Term:
    """A NaN is larger than any number."""
    return a.equals(a).apply(k.AndOp, a.apply(k.GeOp, b).apply(k.NotOp))


def _compare_and_swap(op: k.ArgsortOp, keys: Term, order: Term, mask: Term) -> tuple[Term, Term]:
    axis, shape = op.axis.data, keys.type.shape
    own = keys.emit(k.IotaOp(mask.type.with_shape([shape[axis]]), 0))
    partner = own.apply(k.BitXorOp, mask.broadcast(own.type.shape))
    partner = where(partner.apply(k.LeOp, shape[axis] - 1), partner, own)
    other_keys, other_order = _take(keys, partner, axis), _take(order, partner, axis)
    a, b = (other_keys, keys) if op.descending is None else (keys, other_keys)
    wins_tie = _both(_is_less(b, a).apply(k.NotOp), other_order.apply(k.LtOp, order))
    other_is_first = _is_less(a, b).apply(k.OrOp, wins_tie)
    swaps = other_is_first.equals(_along(own.apply(k.LtOp, partner), axis, shape))
    return where(swaps, other_keys, keys), where(swaps, other_order, order)


def _argsort(op: k.ArgsortOp, x: Term) -> Term:
    """A loop over the steps of a bitonic sorting network."""
    emit, axis = x.emit, op.axis.data
    order = emit(k.IotaOp(x.type.with_dtype(DType.I32), axis))
    if masks := _bitonic_masks(x.type.shape[axis]):
        steps = emit(k.ConstantOp(order.type.with_shape([len(masks)]), masks))
        body = emit.new_block([x.type, order.type, order.type.with_shape(())])
        end = terminator(body)
        with emit.at(end):
            end.operands = [t.value for t in _compare_and_swap(op, *map(emit.term, body.args))]
        emit.insert(loop := k.ScanOp([x.value, order.value], [steps.value], body, len(masks)))
        order = emit.term(loop.results[1])
    return order.slice(axis, 0, op.type.shape[axis])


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


EXPAND_OVERLAP_ADD = Restate(k.OverlapAddOp, _overlap_add)
EXPAND_CUMSUM = Restate(k.CumsumOp, _cumsum)
EXPAND_ARGSORT = Restate(k.ArgsortOp, _argsort)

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
