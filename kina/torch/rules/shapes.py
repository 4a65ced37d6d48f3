"""Ops that rearrange elements."""

import math
from collections.abc import Callable, Sequence

from kina.torch.arrays import Array, size_term
from kina.torch.rules.table import Result, Results, axes_of, require, rule
from kina.torch.sizes import (
    Scalar,
    Size,
    fixed,
    is_negative,
    largest,
    number,
    product,
    size_of,
    spell_list,
)
from kina.torch.tensors import Tensor, common_order, full, iota, pullback
from kina.torch.terms import slots


@rule("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def reshape(out: Result, x: Tensor, *_: object) -> Tensor:
    return x.reshape(out.shape)


@rule("permute")
def permute(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@rule("expand")
def expand(out: Result, x: Tensor, *_: object) -> Tensor:
    return x.broadcast(out.shape)


@rule("repeat")
def repeat(out: Result, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = x.with_rank(len(repeats))
    if all(count == 1 or size == 1 for count, size in zip(repeats, x.shape, strict=True)):
        return x.broadcast(out.shape)
    spaced = x.reshape([n for size in x.shape for n in (1, size)])
    return spaced.broadcast([n for pair in zip(repeats, x.shape, strict=True) for n in pair])


@rule("flip")
def flip(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    places = sorted(x.place(axis) for axis in axes_of(x, dims))
    return x.apply(f"$.flip({spell_list(places)})") if dims and places else x


def first_position(
    size: Size, start: Size | None, end: Size | None, count: Size, step: int
) -> Size:
    """Where a slice of `count` elements starts, after PyTorch has clamped it."""
    if start is None or start == 0 or count == 0:
        return 0
    if step == 1 and (end is None or end == size or (isinstance(end, int) and end >= 2**62)):
        return size - count
    return largest(size + start, 0) if is_negative(start) else start


@rule("slice.Tensor")
def sliced(
    out: Result, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    count, step = out.shape[dim], fixed(step, "step")
    return x.slice(dim, first_position(x.shape[dim], start, end, count, step), count, step)


@rule("select.int")
def select(out: Result, x: Tensor, dim: int, index: Size) -> Tensor:
    if x.shape[dim] == 1:
        return x
    return x.resized(dim, [], f"$[{':, ' * x.place(dim)}$]", number(index, "position"))


@rule("split_with_sizes")
def split(out: Results, x: Tensor, sizes: Sequence[Size], dim: int) -> list[Tensor]:
    return [x.slice(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@rule("cat")
def concatenate(out: Result, tensors: Sequence[Tensor], dim: int) -> Tensor:
    parts = [x.cast(out.dtype) for x in tensors if x.rank == len(out.shape) and 0 not in x.shape]
    if len(parts) < 2:
        return parts[0] if parts else full(out.dtype, out.shape, 0)
    order = common_order(parts)
    template = f"concat(({slots(len(parts))}), {order.index(dim % len(order))})"
    sizes = [out.shape[axis] for axis in order]
    return Tensor(Array(out.dtype, sizes, template, *(x.in_order(order) for x in parts)), order)


def updated(x: Tensor, axis: int, start: Size, y: Tensor) -> Tensor:
    if y.shape == x.shape:
        return y
    order = common_order([x, y])
    x = Tensor(x.in_order(order), order)
    position, update = size_term(start, x.array), y.cast(x.dtype).in_order(order)
    return x.apply(f"$.update_slice({x.place(axis)}, $, $)", position, update)


@rule("select_scatter")
def select_scatter(out: Result, x: Tensor, y: Tensor, dim: int, index: Size) -> Tensor:
    sizes = [1 if axis == dim % x.rank else size for axis, size in enumerate(x.shape)]
    return updated(x, dim, index + x.shape[dim] if is_negative(index) else index, y.reshape(sizes))


@rule("constant_pad_nd")
def pad(out: Result, x: Tensor, amounts: Sequence[Size], value: Scalar) -> Tensor:
    return _padded(x, amounts, lambda x, axis, before, after: x.pad(axis, before, after, value))


def _padded(
    x: Tensor, amounts: Sequence[Size], grow: Callable[[Tensor, int, Size, Size], Tensor]
) -> Tensor:
    """The amounts start at the last axis, and a negative one cuts."""
    for i in reversed(range(len(amounts) // 2)):
        axis, both = -1 - i, amounts[2 * i : 2 * i + 2]
        cuts = [-n if isinstance(n, int) and n < 0 else 0 for n in both]
        before, after = both[0] + cuts[0], both[1] + cuts[1]
        x = x if before == after == 0 else grow(x, axis, before, after)
        x = x.slice(axis, cuts[0], x.shape[axis] - sum(cuts))
    return x


def _pad_with_mode(name: str, mode: str) -> None:
    def grow(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
        template = f'$.pad({x.place(axis)}, $, $, mode = "{mode}")'
        amounts = number(before, "before"), number(after, "after")
        return x.resized(axis, [x.shape[axis] + before + after], template, *amounts)

    @rule(" ".join(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def _(out: Result, x: Tensor, amounts: Sequence[Size]) -> Tensor:
        return _padded(x, amounts, grow)

    @rule(" ".join(f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def _(out: Result, cotangent: Tensor, x: Tensor, amounts: Sequence[Size]) -> Tensor:
        return pullback(lambda x: _padded(x, amounts, grow), x, cotangent)


_pad_with_mode("reflection", "reflect")
_pad_with_mode("replication", "edge")


@rule("unfold")
def unfold(out: Result, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.rank or size == 0:
        return x.with_rank(len(out.shape)).slice(-1, 0, size).broadcast(out.shape)
    within = dim % x.rank + 1
    axes = [axis for axis in range(x.rank + 1) if axis != within]
    return x.windows(dim, size, step).permute([*axes, within])


def diagonal_plane(x: Tensor, offset: int, dims: Sequence[int]) -> tuple[Tensor, Size, Size]:
    """`x` with two axes merged into its last, and the start and the step of a diagonal there."""
    first, second = (dim % x.rank for dim in dims)
    x = x.permute([*(a for a in range(x.rank) if a not in (first, second)), first, second])
    *rest, height, width = x.shape
    return x.reshape([*rest, height * width]), offset if offset > 0 else -offset * width, width + 1


@rule("diagonal")
def diagonal(out: Result, x: Tensor, offset: int, *dims: int) -> Tensor:
    if 0 in out.shape:
        return full(out.dtype, out.shape, 0)
    plane, start, step = diagonal_plane(x, offset, dims)
    if isinstance(step, int):
        return plane.slice(-1, start, out.shape[-1], step)
    return looked_up(plane, -1, iota(out.shape[-1]) * step + start)


def counted(index: Tensor) -> Size | None:
    """`n`, if `index` is `arange(n)` with any more axes of size 1."""
    source = index.array.before("reshape")
    is_range = source.template.startswith("iota(") and source.shape[0] in index.shape
    return source.shape[0] if is_range else None


def looked_up(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The axes of `index` take the place of `axis`."""
    if (count := counted(index)) is not None:
        shape, axis = x.shape, axis % x.rank
        return x.slice(axis, 0, count).reshape([*shape[:axis], *index.shape, *shape[axis + 1 :]])
    return x.resized(axis, index.shape, f"$[{':, ' * x.place(axis)}$]", index.in_order())


@rule("as_strided")
def as_strided(
    out: Result, x: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    traced = out.node.args[0].meta["val"]
    own = [fixed(size_of(stride), "stride") for stride in traced.stride()]
    x = x.permute(sorted(range(x.rank), key=lambda axis: -own[axis]))
    steps = zip(x.shape, sorted(own, reverse=True), strict=True)
    is_dense = all(n == 1 or step == product(x.shape[i + 1 :]) for i, (n, step) in enumerate(steps))
    start = 0 if offset is None else fixed(offset - size_of(traced.storage_offset()), "offset")
    pairs = [(fixed(n, "size"), fixed(s, "stride")) for n, s in zip(sizes, strides, strict=True)]
    last = start + sum((size - 1) * stride for size, stride in pairs)
    count = math.prod(fixed(size, "size") for size in x.shape)
    require(is_dense and start >= 0 and last < count, "that reads memory outside of its operand")
    index = full("I64", [], start)
    for axis, (size, stride) in enumerate(pairs):
        index = index + (iota(size) * stride).along(axis, len(pairs))
    return looked_up(x.reshape([count]), 0, index)
