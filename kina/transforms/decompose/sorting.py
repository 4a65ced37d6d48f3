"""`kina.argsort` in ops that treat every element alike, and so suit many threads."""

from kina.dialects import kina as k
from kina.symbolic import Size, at_most, fixed
from kina.transforms.decompose.lines import all_of, along, in_blocks, positions, repeated, take
from kina.transforms.editing import terminator
from kina.transforms.terms import Term, where

_BLOCK = 512
"""Up to this many elements, or a run-time number, are sorted by comparing each with every other."""


def argsort(op: k.ArgsortOp, x: Term) -> Term:
    axis = op.axis.data
    return _order(x, axis, op.type.shape[axis], op.descending is not None)


def _order(x: Term, axis: int, count: Size, descending: bool) -> Term:
    if not isinstance(length := x.type.shape[axis], int) or length <= _BLOCK:
        return _by_ranks(x, axis, count, descending)
    if at_most(count, _BLOCK // 4):
        return _by_tournament(x, axis, count, descending)
    return _by_network(x, axis, descending).slice(axis, 0, count)


def _is_less(a: Term, b: Term) -> Term:
    """A NaN is larger than any number."""
    return all_of(a.equals(a), a.apply(k.GeOp, b).apply(k.NotOp))


def _precedes(a: Term, b: Term, is_earlier: Term, descending: bool) -> Term:
    """`is_earlier` says whether `a` stood before `b`, which decides a tie."""
    a, b = (b, a) if descending else (a, b)
    return where(is_earlier, _is_less(b, a).apply(k.NotOp), _is_less(a, b))


def _by_ranks(x: Term, axis: int, count: Size, descending: bool) -> Term:
    """An element's rank is the number of those that precede it."""
    length = x.type.shape[axis]
    other, own = repeated(x, axis + 1, length), repeated(x, axis, length)
    is_earlier = positions(own, axis).apply(k.LtOp, positions(own, axis + 1))
    ranks = _precedes(other, own, is_earlier, descending).cast(k.DType.I32).sum([axis])
    ranks = repeated(ranks, axis + 1, count)
    return where(ranks.equals(positions(ranks, axis + 1)), positions(ranks, axis), 0).sum([axis])


def _by_tournament(x: Term, axis: int, count: Size, descending: bool) -> Term:
    """The first `count` of all are among the first `count` of each block, and what is left over."""
    length = fixed(x.type.shape[axis])
    whole = length - length % _BLOCK
    blocks = in_blocks(x.slice(axis, 0, whole), axis, _BLOCK)
    winners = _by_ranks(blocks, axis + 1, count, descending)
    parts = [(winners + positions(winners, axis) * _BLOCK).merge_axes(axis)]
    if whole < length:
        parts.append(positions(x.slice(axis, whole, length - whole), axis) + whole)
    candidates = x.emit.concat(parts, axis)
    return take(candidates, _order(take(x, candidates, axis), axis, count, descending), axis)


def _bitonic_masks(length: int) -> list[int]:
    """At each step of the network, position `i` is compared with `i ^ mask`.

    Every comparison puts the smaller element first, so partners past the end can be skipped.
    """
    masks: list[int] = []
    for bits in range(1, (length - 1).bit_length() + 1):
        masks += [(1 << bits) - 1, *(1 << bit for bit in reversed(range(bits - 1)))]
    return masks


def _by_network(x: Term, axis: int, descending: bool) -> Term:
    """A loop over the steps of a bitonic sorting network."""
    emit, masks, start = x.emit, _bitonic_masks(fixed(x.type.shape[axis])), positions(x, axis)
    body = emit.new_block([x.type, start.type, start.type.with_shape(())])
    with emit.at(end := terminator(body)):
        keys, order, mask = map(emit.term, body.args)
        end.operands = [each.value for each in _exchange(keys, order, mask, axis, descending)]
    steps = emit(k.ConstantOp(start.type.with_shape([len(masks)]), masks))
    emit.insert(loop := k.ScanOp([x.value, start.value], [steps.value], body, len(masks)))
    return emit.term(loop.results[1])


def _exchange(keys: Term, order: Term, mask: Term, axis: int, descending: bool) -> list[Term]:
    shape = keys.type.shape
    own = keys.emit(k.IotaOp(mask.type.with_shape([shape[axis]]), 0))
    partner = own.apply(k.BitXorOp, mask.broadcast(own.type.shape))
    partner = where(partner.apply(k.LeOp, shape[axis] - 1), partner, own)
    other_keys, other_order = take(keys, partner, axis), take(order, partner, axis)
    other_is_first = _precedes(other_keys, keys, other_order.apply(k.LtOp, order), descending)
    swaps = other_is_first.equals(along(own.apply(k.LtOp, partner), axis, shape))
    return [where(swaps, other_keys, keys), where(swaps, other_order, order)]
