"""Emits ops on tensors that have been checked already. Larger built-ins are composed of these."""

from collections.abc import Sequence

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement, Tensor
from kina.frontend.builtins.site import Site
from kina.frontend.typed import Var
from kina.symbolic import Size, at_most


def applied(site: Site, op: type[k.UniformOp], x: Var, *others: Var | float | Size) -> Var:
    """A number among `others` takes the type of `x`."""
    operands = [y if isinstance(y, Var) else site.full(x.type, y) for y in others]
    return site.emit(op, x, *operands)


def wrapped(site: Site, x: Var, period: Var | Size) -> Var:
    """Signed integers modulo `period`, from 0 up."""
    raised = applied(site, k.AddOp, applied(site, k.RemOp, x, period), period)
    return applied(site, k.RemOp, raised, period)


def converted(site: Site, x: Var, dtype: DType) -> Var:
    return x if x.type.dtype is dtype else site.emit(k.CastOp, x, dtype=dtype)


def widened(site: Site, x: Var) -> Var:
    """`x` in the dtype in which it accumulates."""
    return converted(site, x, DType.F32) if x.type.dtype.is_half else x


def promoted(site: Site, x: Var) -> Var:
    """`x` in the dtype of its sums and products: bytes would wrap at once, so they give I32."""
    return converted(site, x, DType.I32) if x.type.dtype in (DType.I8, DType.U8) else x


def reshaped(site: Site, x: Var, shape: Sequence[Size]) -> Var:
    return x if tuple(shape) == x.type.shape else site.emit(k.ReshapeOp, x, shape=tuple(shape))


def with_axis_as(site: Site, x: Var, axis: int, sizes: Sequence[Size]) -> Var:
    """`x` with one axis reshaped to any number of them."""
    return reshaped(site, x, x.type.with_axes(axis, axis + 1, sizes).shape)


def with_new_axis(site: Site, x: Var, axis: int) -> Var:
    return reshaped(site, x, x.type.with_axes(axis, axis, [1]).shape)


def broadcast_to(site: Site, x: Var, shape: Sequence[Size]) -> Var:
    return x if tuple(shape) == x.type.shape else site.emit(k.BroadcastOp, x, shape=tuple(shape))


def transposed(site: Site, x: Var, order: Sequence[int]) -> Var:
    return x if list(order) == sorted(order) else site.emit(k.TransposeOp, x, permutation=order)


def concatenated(site: Site, parts: Sequence[Var], axis: int) -> Var:
    return site.emit(k.ConcatOp, *parts, axis=axis)


def moved(site: Site, x: Var, placement: Placement) -> Var:
    return x if x.type.placement is placement else site.emit(k.ToOp, x, placement=placement)


def sliced(site: Site, x: Var, axis: int, start: Var | Size, size: Size) -> Var:
    if not isinstance(start, Var):
        if size == x.type.shape[axis]:
            return x
        start = site.full(Tensor(DType.I64, (), x.type.placement), start)
    return site.emit(k.SliceOp, x, start, axis=axis, size=size)


def flipped(site: Site, x: Var, axis: int) -> Var:
    return x if at_most(x.type.shape[axis], 1) else site.emit(k.FlipOp, x, axis=axis)


def taken(site: Site, x: Var, index: Var, axis: int) -> Var:
    """`x` with the axes of `index`, which is in range, in place of `axis`."""
    moved = transposed(site, x, [axis, *range(axis), *range(axis + 1, x.type.rank)])
    found = site.emit(k.GatherOp, moved, index)
    first, last = index.type.rank, index.type.rank + axis
    order = [*range(first, last), *range(first), *range(last, found.type.rank)]
    return transposed(site, found, order)


def windowed(
    site: Site, x: Var, axis: int, count: Size, size: Size, steps: tuple[Size, Size]
) -> Var:
    """`steps` are the stride and the dilation."""
    pairs = zip(steps, (count, size), strict=True)
    stride, dilation = (1 if at_most(n, 1) else step for step, n in pairs)
    if not isinstance(stride, int) or not isinstance(dilation, int):  # no op takes such steps
        grid = Tensor(DType.I64, (count, size), x.type.placement)
        window, tap = (
            applied(site, k.MulOp, site.emit(k.IotaOp, tensor=grid, axis=along), step)
            for along, step in enumerate((stride, dilation))
        )
        return taken(site, x, applied(site, k.AddOp, window, tap), axis)
    if stride == dilation == 1 and count * size == x.type.shape[axis] == count + size - 1:
        return with_axis_as(site, x, axis, [count, size])
    return site.emit(
        k.WindowsOp, x, axis=axis, count=count, size=size, stride=stride, dilation=dilation
    )


def extent(site: Site, count: Size, step: Size) -> Size:
    """From the first of `count` positions that are `step` apart to just after the last."""
    return count if step == 1 else site.ctx.facts.maximum((count - 1) * step + 1, 0)


def selected(site: Site, x: Var, axis: int, first: Size, count: Size, step: Size = 1) -> Var:
    """`x` at evenly spaced positions along `axis`. The step is positive."""
    if step == 1 or at_most(count, 1):
        return sliced(site, x, axis, first if count else 0, count)
    span = sliced(site, x, axis, first, extent(site, count, step))
    spaced = windowed(site, span, axis, count, 1, (step, 1))
    return with_axis_as(site, spaced, axis + 1, [])


def reduced(site: Site, op: type[k.ReduceOp], x: Var, axes: Sequence[int]) -> Var:
    return site.emit(op, x, axes=axes) if axes else x
