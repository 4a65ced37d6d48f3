"""Strided views of flat buffers, and the algebra on them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects.reshaping import coordinates, factors, may_move, row_major
from kina.symbolic import Size, less, product, typical

Axis = tuple[Size, Size]
"""A size and a stride."""


class DynamicOffset(NamedTuple):
    """A run-time part of an offset: `index_value * stride`, with the index below `limit`."""

    index_value: SSAValue
    stride: Size
    limit: Size


class Span(NamedTuple):
    start: Size
    stop: Size


class View(NamedTuple):
    """Element `i` of the view is `buffer[offset + dynamic offsets + i · strides]`.

    No stride is negative, and an axis of size 1 has stride 0, so that equal views compare equal.
    An axis of a run-time size keeps its stride, though that size may turn out to be 1 or 0.
    """

    buffer: SSAValue
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    dynamic: tuple[DynamicOffset, ...] = ()

    @staticmethod
    def dense(buffer: SSAValue, shape: Sequence[Size]) -> "View":
        return View(buffer, tuple(shape), row_major(shape))

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def axes(self) -> list[Axis]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def layout(self) -> tuple[object, ...]:
        """All but the buffer, to compare views of buffers that might share memory."""
        return self[1:]

    @property
    def is_dense(self) -> bool:
        return self.strides == row_major(self.shape)

    def extent(self, first_axis: int = 0) -> Size:
        """How many elements of the buffer the axes from `first_axis` on span, unless empty."""
        return 1 + sum((size - 1) * stride for size, stride in self.axes[first_axis:])

    def span(self, ignoring: Sequence[DynamicOffset] = ()) -> Span:
        """The positions that it can reach, for any dynamic offsets but those ignored."""
        moves = sum((d.limit - 1) * d.stride for d in self.dynamic if d not in ignoring)
        return Span(self.offset, self.offset + self.extent() + moves)

    @property
    def footprint(self) -> Size:
        """About how many distinct elements it has. Broadcasts and windows repeat theirs."""
        return min(
            product(size for size, stride in self.axes if stride), self.extent(), key=typical
        )

    @property
    def memory_order(self) -> list[int]:
        """Its axes, from the largest stride to the least. For run-time strides it is a guess."""
        return sorted(range(len(self.shape)), key=lambda axis: -typical(self.strides[axis]))

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        pairs = list(axes)
        shape = tuple(size for size, _ in pairs)
        strides = tuple(stride if may_move(size) else 0 for size, stride in pairs)
        return View(self.buffer, shape, strides, self.offset, self.dynamic)

    def permuted(self, order: Iterable[int]) -> "View":
        axes = self.axes
        return self.with_axes(axes[axis] for axis in order)

    def squeezed(self) -> "View":
        return self.with_axes(axis for axis in self.axes if axis[0] != 1)

    def row(self, index: SSAValue) -> "View":
        """What is at `index` along the first axis."""
        (size, stride), *rest = self.axes
        moved = (DynamicOffset(index, stride, size),) if stride else ()
        return self.with_axes(rest)._replace(dynamic=self.dynamic + moved)

    def split(self, axis: int, inner: Size) -> "View":
        """With `axis` as two, of which the second has `inner` positions."""
        axes = self.axes
        size, stride = axes[axis]
        axes[axis : axis + 1] = (size // inner, stride * inner), (inner, stride)
        return self.with_axes(axes)

    def splits_for(self, shape: Sequence[Size]) -> list[tuple[int, Size]] | None:
        """The calls of `split` after which each axis runs along only one of a buffer's `shape`."""
        splits: list[tuple[int, Size]] = []
        for axis, (size, stride) in reversed(list(enumerate(self.axes))):
            if (along := factors(size, stride, shape)) is None:
                return None
            splits += [(axis, inner.size) for inner in reversed(along[1:])]
        return splits

    def reshaped(self, shape: Sequence[Size]) -> "View | None":
        """The same elements in another shape of the same size, if strides can say so."""
        return View.dense(self.buffer, shape).placed_in(self)

    def placed_in(self, place: "View") -> "View | None":
        """This view, if its buffer's elements were those of `place` in row-major order.

        None if no strides give those elements.
        """
        (place,) = coalesced([place])
        if place.is_dense:
            offset, dynamic = place.offset + self.offset, place.dynamic + self.dynamic
            return View(place.buffer, self.shape, self.strides, offset, dynamic)
        if 0 in place.shape:
            return None
        # Each axis must run along one axis of `place`, and together they must stay within it.
        reach = coordinates(self.offset, place.shape)
        offset = place.offset + sum(at * by for at, by in zip(reach, place.strides, strict=True))
        strides: list[Size] = []
        for size, stride in (*self.axes, *((d.limit, d.stride) for d in self.dynamic)):
            if (along := factors(size, stride, place.shape)) is None or len(along) > 1:
                return None
            strides.append(sum(step * place.strides[axis] for axis, _, step in along))
            for axis, _, step in along:
                reach[axis] += (size - 1) * step
        if not all(map(less, reach[1:], place.shape[1:])):  # the buffer bounds the first
            return None
        moves = zip(self.dynamic, strides[len(self.shape) :], strict=True)
        dynamic = (*place.dynamic, *(d._replace(stride=stride) for d, stride in moves if stride))
        return View(place.buffer, self.shape, tuple(strides[: len(self.shape)]), offset, dynamic)


def placed_in_each(view: View, places: Sequence[View]) -> list[View] | None:
    """`view.placed_in` each of `places`, or None unless strides can say them all."""
    placed = [each for place in places if (each := view.placed_in(place))]
    return placed if len(placed) == len(places) else None


def moved_to_front(views: Sequence[View], axes: Sequence[int]) -> list[View]:
    order = [*axes, *(axis for axis in range(len(views[0].shape)) if axis not in axes)]
    return [view.permuted(order) for view in views]


def coalesced_by_kind(views: Sequence[View], ranks: Sequence[int]) -> tuple[list[View], list[int]]:
    """With as few axes of each kind as will do, and their new counts. `ranks` has the old ones.

    Every kind but the first, which is the batch, keeps at least one axis.
    """
    kept: list[View] = list(views)
    counts = list(ranks)
    for kind in reversed(range(len(ranks))):
        first, before = sum(ranks[:kind]), len(kept[0].shape)
        kept = coalesced(kept, first, first + ranks[kind])
        counts[kind] -= before - len(kept[0].shape)
        if kind and not counts[kind]:
            kept = [v.with_axes([*v.axes[:first], (1, 0), *v.axes[first:]]) for v in kept]
            counts[kind] = 1
    return kept, counts


def coalesced(views: Sequence[View], first: int = 0, last: int | None = None) -> list[View]:
    """Views that agree on the axes in `[first, last)`, with as few of those axes as will do."""
    shape = views[0].shape
    last = len(shape) if last is None else last
    sizes: list[Size] = []
    innermost: list[int] = []  # for each merged axis, the old axis whose stride it takes
    for axis in range(first, last):
        if shape[axis] == 1:
            continue
        if sizes and all(v.strides[innermost[-1]] == v.strides[axis] * shape[axis] for v in views):
            sizes[-1] *= shape[axis]
            innermost[-1] = axis
        else:
            sizes.append(shape[axis])
            innermost.append(axis)

    def merge(view: View) -> View:
        axes = view.axes
        merged = zip(sizes, (view.strides[axis] for axis in innermost), strict=True)
        return view.with_axes([*axes[:first], *merged, *axes[last:]])

    return [merge(view) for view in views]
