"""`kina.overlap_add` as sums for each position, so that no two threads write to one place."""

from functools import reduce
from itertools import pairwise
from operator import add

from kina.dialects import kina as k
from kina.dialects.kina import DType
from kina.symbolic import Size, maximum, minimum, typical
from kina.transforms.decompose.lines import all_of, along, take
from kina.transforms.decompose.phases import Phases, phases
from kina.transforms.terms import Term, where

_MOST_SLICES = 8
"""With more taps than this in all groups of phases, positions look their elements up."""


def overlap_add(op: k.OverlapAddOp, x: Term) -> Term:
    axis, stride, length = op.axis.data, op.stride.data, op.type.shape[op.axis.data]
    groups = phases(0, length, x.type.shape[axis + 1], stride, op.dilation.data)
    if groups is None or sum(len(group.taps) for group in groups) > _MOST_SLICES:
        return _by_lookup(op, x)
    parts = [_by_slices(x, axis, group, (length + stride - 1) // stride) for group in groups]
    return x.emit.concat(parts, axis + 1).merge_axes(axis).slice(axis, 0, length)


def _by_slices(x: Term, axis: int, group: Phases, steps: Size) -> Term:
    """`[steps, phases]` for one group. Near the ends fewer windows reach, so those are apart."""
    if not isinstance(count := x.type.shape[axis], int) or not isinstance(steps, int):
        return _tap_by_tap(x, axis, group, steps)
    ends = (end - first for first in group.windows for end in (0, count))
    runs: list[Term] = []
    for start, stop in pairwise(sorted({0, steps, *(end for end in ends if 0 < end < steps)})):
        terms = [
            x.slice(axis, start + first, stop - start).slice(axis + 1, tap, group.width)
            for first, tap in zip(group.windows, reversed(group.taps), strict=True)
            if 0 <= start + first < count
        ]
        if terms[1:] and x.type.dtype.is_half:
            terms = [term.cast(DType.F32) for term in terms]
        run = x.type.with_axes(axis, axis + 2, [stop - start, group.width])
        runs.append(reduce(add, terms).cast(run.dtype) if terms else x.emit.full(run, 0))
    return x.emit.concat(runs, axis)


def _tap_by_tap(x: Term, axis: int, group: Phases, steps: Size) -> Term:
    """The same, where the ends may be too close to tell apart. Every window of a tap lands."""
    count, total = x.type.shape[axis], None
    for first, tap in zip(group.windows, reversed(group.taps), strict=True):
        term = x.slice(axis + 1, tap, group.width)
        term = term.cast(DType.F32) if group.taps[1:] and x.type.dtype.is_half else term
        if total is None:
            total = term.pad(axis, -first, steps - count + first)
        else:
            total = total.update_slice(axis, -first, total.slice(axis, -first, count) + term)
    run = x.type.with_axes(axis, axis + 2, [steps, group.width])
    return total.cast(run.dtype) if total else x.emit.full(run, 0)


def _by_lookup(op: k.OverlapAddOp, x: Term) -> Term:
    """A position tries each tap, or each window that may cover it, whichever are fewer."""
    axis, stride, dilation = op.axis.data, op.stride.data, op.dilation.data
    (count, size), length = x.type.shape[axis : axis + 2], op.type.shape[axis]
    covering = minimum(count, (size - 1) * dilation // stride + 1)
    dtype = k.index_dtype(maximum(length, count * size))
    by_tap = typical(size) < typical(covering)
    grid = k.Tensor(dtype, (size if by_tap else covering, length), x.type.placement)
    term, position = (x.emit(k.IotaOp(grid, each)) for each in (0, 1))
    if by_tap:
        tap, window = term, (position - term * dilation).apply(k.DivOp, stride)
    else:
        window = position.apply(k.DivOp, stride).apply(k.MinimumOp, count - 1) - term
        tap = (position - window * stride).apply(k.DivOp, dilation)
    lands = all_of(
        (window * stride + tap * dilation).equals(position),
        window.apply(k.GeOp, 0),
        window.apply(k.LtOp, count),
        tap.apply(k.LtOp, size),
    )
    if _repeats_along(x, axis + 1):  # as the cotangent of a moving sum does
        x, element = x.slice(axis + 1, 0, 1), window
    else:
        element = window * size + tap
    index = where(lands, element, 0).reshape((grid.size,))
    shape = (*x.type.shape[:axis], *grid.shape, *x.type.shape[axis + 2 :])
    found = take(x.merge_axes(axis), index, axis).reshape(shape)
    return where(along(lands, axis, shape), found, 0).sum([axis])


def _repeats_along(x: Term, axis: int) -> bool:
    if not isinstance(view := x.value.owner, k.BroadcastOp):
        return x.number is not None
    source = k.Tensor.of(view.x)
    own = axis - x.type.rank + source.rank
    return own < 0 or source.shape[own] == 1
