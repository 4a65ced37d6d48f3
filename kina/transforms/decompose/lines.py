"""Small helpers for rules that work along one axis."""

from kina.dialects import kina as k
from kina.symbolic import Size
from kina.transforms.terms import Term


def along(line: Term, axis: int, shape: k.Shape) -> Term:
    """`line`, with its axes from `axis` on, repeated along the other axes of `shape`."""
    trailing = len(shape) - axis - line.type.rank
    return line.reshape((*line.type.shape, *[1] * trailing)).broadcast(shape)


def take(x: Term, index: Term, axis: int) -> Term:
    """`x` at the positions along `axis` that `index` lists. A vector serves every row."""
    if index.type.rank == 1:
        index = along(index, axis, x.type.with_size(axis, index.type.size).shape)
    return x.emit(k.TakeAlongAxisOp(x.value, index.value, axis))


def positions(like: Term, axis: int) -> Term:
    return like.emit(k.IotaOp(like.type.with_dtype(k.DType.I32), axis))


def repeated(x: Term, axis: int, count: Size) -> Term:
    """`x`, `count` times along a new axis."""
    return x.spread([axis], (*x.type.shape[:axis], count, *x.type.shape[axis:]))


def in_blocks(x: Term, axis: int, size: int) -> Term:
    """`x` with `axis` as `[blocks, size]`."""
    shape = x.type.shape
    return x.reshape((*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]))


def all_of(first: Term, *others: Term) -> Term:
    return first.apply(k.AndOp, all_of(*others)) if others else first
