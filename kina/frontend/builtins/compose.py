"""Emits ops on tensors that have been checked already. Larger built-ins are composed of these."""

from collections.abc import Sequence

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement, Tensor
from kina.frontend.builtins.site import Site
from kina.frontend.typed import Var


def applied(site: Site, op: type[k.UniformOp], x: Var, *others: Var | float) -> Var:
    """A number among `others` takes the type of `x`."""
    operands = [y if isinstance(y, Var) else site.full(x.type, y) for y in others]
    return site.emit(op, x, *operands)


def wrapped(site: Site, x: Var, period: Var | int) -> Var:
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


def reshaped(site: Site, x: Var, shape: Sequence[int]) -> Var:
    return x if tuple(shape) == x.type.shape else site.emit(k.ReshapeOp, x, shape=tuple(shape))


def with_axis_as(site: Site, x: Var, axis: int, sizes: Sequence[int]) -> Var:
    """`x` with one axis reshaped to any number of them."""
    return reshaped(site, x, x.type.with_axes(axis, axis + 1, sizes).shape)


def with_new_axis(site: Site, x: Var, axis: int) -> Var:
    return reshaped(site, x, x.type.with_axes(axis, axis, [1]).shape)


def broadcast_to(site: Site, x: Var, shape: Sequence[int]) -> Var:
    return x if tuple(shape) == x.type.shape else site.emit(k.BroadcastOp, x, shape=tuple(shape))


def transposed(site: Site, x: Var, order: Sequence[int]) -> Var:
    return x if list(order) == sorted(order) else site.emit(k.TransposeOp, x, permutation=order)


def concatenated(site: Site, parts: Sequence[Var], axis: int) -> Var:
    return site.emit(k.ConcatOp, *parts, axis=axis)


def moved(site: Site, x: Var, placement: Placement) -> Var:
    return x if x.type.placement is placement else site.emit(k.ToOp, x, placement=placement)


def sliced(site: Site, x: Var, axis: int, start: Var | int, size: int) -> Var:
    if isinstance(start, int):
        if size == x.type.shape[axis]:
            return x
        start = site.full(Tensor(DType.I64, (), x.type.placement), start)
    return site.emit(k.SliceOp, x, start, axis=axis, size=size)


def flipped(site: Site, x: Var, axis: int) -> Var:
    return site.emit(k.FlipOp, x, axis=axis) if x.type.shape[axis] > 1 else x


def windowed(site: Site, x: Var, axis: int, count: int, size: int, steps: tuple[int, int]) -> Var:
    """`steps` are the stride and the dilation."""
    stride, dilation = (step if n > 1 else 1 for step, n in zip(steps, (count, size), strict=True))
    if stride == dilation == 1 and count * size == x.type.shape[axis] == count + size - 1:
        return with_axis_as(site, x, axis, [count, size])
    return site.emit(
        k.WindowsOp, x, axis=axis, count=count, size=size, stride=stride, dilation=dilation
    )


def selected(site: Site, x: Var, axis: int, positions: range) -> Var:
    """`x` at evenly spaced positions along `axis`."""
    count = len(positions)
    if count <= 1:
        return sliced(site, x, axis, positions[0] if count else 0, count)
    if positions.step < 0:
        return flipped(site, selected(site, x, axis, positions[::-1]), axis)
    span = sliced(site, x, axis, positions[0], positions[-1] + 1 - positions[0])
    if positions.step == 1:
        return span
    spaced = windowed(site, span, axis, count, 1, (positions.step, 1))
    return with_axis_as(site, spaced, axis + 1, [])


def reduced(site: Site, op: type[k.ReduceOp], x: Var, axes: Sequence[int]) -> Var:
    return site.emit(op, x, axes=axes) if axes else x
