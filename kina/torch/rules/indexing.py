"""Ops that read or write at positions that tensors hold. A bad position is a run-time error."""

from collections.abc import Sequence

from kina.torch.rules.shapes import counted, diagonal_plane, first_position, looked_up, updated
from kina.torch.rules.table import Result, Results, require, rule
from kina.torch.sizes import Scalar, Size, fixed, number, product
from kina.torch.tensors import (
    Operand,
    Tensor,
    call,
    common_shape,
    elementwise,
    full,
    iota,
    is_floating,
    where,
)


@rule("embedding")
def embedding(
    out: Result, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, *_: object
) -> Tensor:
    require(not by_frequency, "with `scale_grad_by_freq`")
    if padding < 0:
        return looked_up(table, 0, ids)
    operands = table.in_order(), ids.in_order(), number(padding, "padding")
    return call("lookup", table, out.shape, range(len(out.shape)), *operands)


@rule("embedding_dense_backward")
def embedding_backward(
    out: Result, cotangent: Tensor, ids: Tensor, _: Size, padding: Size, by_frequency: bool
) -> Tensor:
    require(not by_frequency, "with `scale_grad_by_freq`")
    if padding != -1:
        cotangent = where(ids.equals(padding).reshape([*ids.shape, 1]), 0, cotangent)
    return _scattered(full(out.dtype, out.shape, 0), ids, cotangent, accumulate=True)


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    out: Results,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    _: bool,
    weights: Tensor | None,
    __: bool,
    padding: int,
) -> list[Tensor | None]:
    require(not by_frequency and mode < 2, "with `scale_grad_by_freq`, or that takes maxima")
    count, (bags, width) = ids.shape[0], out[0].shape
    # A bag is the number of offsets up to an id. One more takes the ids after a last offset.
    marks = full("I64", [count + 1], 0)
    starts = _scattered(marks, offsets, full("I64", offsets.shape, 1), accumulate=True)
    bag = starts.slice(0, 0, count).apply("cumsum($, 0)") - 1
    kept = ids.differs(padding).along(0, 2)
    found = looked_up(table, 0, ids).wide()
    found = where(kept, found * weights.wide().along(0, 2) if weights else found, 0)

    def total(x: Tensor, width: Size) -> Tensor:
        sums = _scattered(full(found.dtype, [bags + 1, width], 0), bag, x, accumulate=True)
        return sums.slice(0, 0, bags)

    sums = total(found, width)
    if mode == 1:
        sums = sums / total(kept.cast(found.dtype), 1).apply("maximum($, 1)")
    return [sums, None, None, None]


@rule("index_select")
def index_select(out: Result, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return looked_up(x.with_rank(max(x.rank, 1)), dim, index)


def taken_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if not x.rank:
        x, index = x.with_rank(1), index.with_rank(1)
    template = f"take_along_axis($, $, {x.place(axis)})"
    return x.resized(axis, [index.shape[axis]], template, index.in_order(x.order))


@rule("gather")
def gather(out: Result, x: Tensor, dim: int, index: Tensor, *_: object) -> Tensor:
    if 0 in out.shape:
        return full(out.dtype, out.shape, 0)
    x, index = x.with_rank(max(x.rank, 1)), index.with_rank(max(x.rank, 1))
    for axis, size in enumerate(index.shape):
        x = x if axis == dim % x.rank else x.slice(axis, 0, size)
    return taken_along(x, dim, index)


def _is_within(index: Tensor, size: Size) -> bool:
    limit = index.array.limit
    return limit == size or (isinstance(limit, int) and isinstance(size, int) and limit <= size)


def _flat_position(indices: Sequence[Tensor], sizes: Sequence[Size]) -> Tensor:
    flat = indices[0]
    for axis, (index, size) in enumerate(zip(indices[1:], sizes[1:], strict=True), 1):
        flat, index = flat.cast("I64"), index.cast("I64")
        if _is_within(index, size) and _is_within(flat, product(sizes[:axis])):
            flat = flat * size + index
            flat.array.limit = product(sizes[: axis + 1])
        else:
            shape = common_shape([flat.shape, index.shape])
            both = flat.broadcast(shape).in_order(), index.broadcast(shape).in_order()
            flat = call("merged", flat, shape, range(len(shape)), *both, number(size, "count"))
    return flat


def _subscripts(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], Tensor]:
    """The axes that have an index, and the positions in those axes once they are merged."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(all(index.dtype in ("I32", "I64") for index in given.values()), "with a mask")
    positions = [
        index
        if index.array.limit is not None
        else index.apply("from_start($, $)", number(x.shape[axis], "count"))
        for axis, index in given.items()
    ]
    return list(given), _flat_position(positions, [x.shape[axis] for axis in given])


def _are_neighbours(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _take_all_in_order(x: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """As in `mask[arange(rows)[:, None, None], arange(length)]`."""
    places: list[int] = []
    for index, size in zip(indices, x.shape, strict=False):
        if not index or counted(index) != size:
            return False
        places += [index.shape.index(size) - index.rank] * (size != 1)
    return places == sorted(set(places))


@rule("index.Tensor _unsafe_index.Tensor")
def index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if _take_all_in_order(x, indices):
        return x.reshape(out.shape)
    axes, flat = _subscripts(x, indices)
    if not _are_neighbours(axes):
        x = x.permute([*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        axes = range(len(axes))
    first, stop = axes[0], axes[-1] + 1
    merged = x.reshape([*x.shape[:first], product(x.shape[first:stop]), *x.shape[stop:]])
    return looked_up(merged, first, flat)


def _scattered(table: Tensor, rows: Tensor, updates: Tensor, accumulate: bool) -> Tensor:
    if table.dtype == "Bool":
        counts = _scattered(table.cast("I32"), rows, updates.cast("I32"), accumulate)
        return counts.cast("Bool")
    operands = table.in_order(), rows.in_order(), updates.cast(table.dtype).in_order()
    name = "scatter_add" if accumulate else "scatter"
    return call(name, table, table.shape, range(table.rank), *operands)


@rule("index_put _unsafe_index_put")
def index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype in ("Bool", "U8"):
        ((axis, mask),) = given
        after = x.rank - axis - mask.rank
        is_shared = all(size == 1 for size in values.shape[: max(values.rank - after, 0)])
        require(is_shared, "with a mask, and a value for each of its positions")
        values = values.reshape(values.shape[max(values.rank - after, 0) :]).cast(x.dtype)
        if accumulate:
            values = elementwise("$ || $" if x.dtype == "Bool" else "$ + $", x, values)
        return where(mask.cast("Bool").reshape([*mask.shape, *[1] * after]), values, x)
    axes, flat = _subscripts(x, indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    rest, before = [x.shape[axis] for axis in others], axes[0] if _are_neighbours(axes) else 0
    shape, end = [*rest[:before], *flat.shape, *rest[before:]], before + flat.rank
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).broadcast(shape)
    values = values.permute([*range(before, end), *range(before), *range(end, len(shape))])
    moved = x.permute([*axes, *others])
    table = moved.reshape([product(moved.shape[: len(axes)]), *rest])
    written = _scattered(table, flat, values, accumulate).reshape(moved.shape)
    return written.permute([[*axes, *others].index(axis) for axis in range(x.rank)])


@rule("slice_scatter")
def slice_scatter(
    out: Result, x: Tensor, y: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    count, step = y.shape[dim], fixed(step, "step")
    first = first_position(x.shape[dim], start, end, count, step)
    if step == 1:
        return updated(x, dim, first, y)
    return index_put(out, x, [*[None] * (dim % x.rank), iota(count) * step + first], y, False)


@rule("diagonal_scatter")
def diagonal_scatter(out: Result, x: Tensor, y: Tensor, offset: int, *dims: int) -> Tensor:
    plane, start, step = diagonal_plane(x, offset, dims)
    indices = [*[None] * (plane.rank - 1), iota(y.shape[-1]) * step + start]
    pair = [dim % x.rank for dim in dims]
    axes = [*(axis for axis in range(x.rank) if axis not in pair), *pair]
    written = index_put(out, plane, indices, y, False).reshape([x.shape[axis] for axis in axes])
    return written.permute([axes.index(axis) for axis in range(x.rank)])


def _scattered_along(x: Tensor, dim: int, index: Tensor, source: Operand, add: bool) -> Tensor:
    if 0 in index.shape:
        return x
    rank = max(x.rank, 1)
    x, index = x.with_rank(rank), index.with_rank(rank)
    values = (
        source.with_rank(rank) if isinstance(source, Tensor) else full(x.dtype, index.shape, source)
    )
    positions: list[Tensor] = []
    for axis, size in enumerate(index.shape):
        values = values.slice(axis, 0, size)
        positions.append(index if axis == dim % rank else iota(size).along(axis, rank))
    flat = _flat_position(positions, x.shape).broadcast(index.shape)
    return _scattered(x.reshape([product(x.shape)]), flat, values, add).reshape(x.shape)


@rule("scatter.src scatter.value")
def scatter(out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor | Scalar) -> Tensor:
    return _scattered_along(x, dim, index, source, add=False)


@rule("scatter_add")
def scatter_add(out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered_along(x, dim, index, source, add=True)


@rule("scatter_reduce.two")
def scatter_reduce(
    out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    require(how in ("sum", "mean"), f"with `{how}`")
    require(how == "sum" or is_floating(x.dtype), "with a mean of integers")
    start = x if include_self else _scattered_along(x, dim, index, 0, add=False)
    total = _scattered_along(start.wide(), dim, index, source.wide(), add=True)
    if how == "sum":
        return total
    counts = _scattered_along(full("I32", x.shape, int(include_self)), dim, index, 1, add=True)
    return total / counts.apply("maximum($, 1)").cast(total.dtype)


@rule("masked_scatter")
def masked_scatter(out: Result, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = mask.broadcast(out.shape).reshape([product(out.shape)])
    # Position 0 is for what the mask leaves out, so that the source may be empty.
    positions = where(chosen, chosen.cast("I64").apply("cumsum($, 0)"), 0)
    found = looked_up(source.reshape([product(source.shape)]).pad(0, 1, 0), 0, positions)
    return where(mask, found.reshape(out.shape), x)
