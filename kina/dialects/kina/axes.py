"""Ops that work along one axis, and treat every position on the other axes alike."""

from abc import ABC
from typing import Any

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from kina.dialects.kina.base import (
    SIGNATURE,
    IntAttr,
    TensorOp,
    require_at_most,
    require_axis,
    require_dtype,
    size_along,
)
from kina.dialects.kina.types import NUMERIC, DType, Tensor
from kina.symbolic import Size


class AxisOp(TensorOp, ABC):
    """Has one operand, whose axes before `axis` are those of the result."""

    x = operand_def()
    axis = prop_def(IntAttr)


@irdl_op_definition
class FlipOp(AxisOp):
    """`x` in reverse order along `axis`."""

    name = "kina.flip"
    assembly_format = f"$x `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int):
        super().__init__(x, axis=axis)

    @classmethod
    def infer(cls, x: Tensor, axis: int) -> Tensor:
        require_axis(x, axis)
        return x


@irdl_op_definition
class CumsumOp(AxisOp):
    """Running sums along `axis`, from its far end with `reverse`. They accumulate as in `sum`."""

    name = "kina.cumsum"
    reverse = opt_prop_def(UnitAttr)
    assembly_format = f"$x `axis` $axis (`reverse` $reverse^)? {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int, reverse: bool = False):
        super().__init__(x, axis=axis, reverse=reverse)

    @classmethod
    def infer(cls, x: Tensor, axis: int, reverse: bool = False) -> Tensor:
        require_axis(x, axis)
        require_dtype(x, NUMERIC)
        return x


@irdl_op_definition
class ArgsortOp(AxisOp):
    """The positions along `axis` that put `x` in order. Equals keep theirs, and NaN is largest.

    The result type says how many of the first positions are wanted, so this is also a top-k.
    """

    name = "kina.argsort"
    descending = opt_prop_def(UnitAttr)
    assembly_format = f"$x `axis` $axis (`descending` $descending^)? {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int, count: Size, descending: bool = False):
        super().__init__(x, axis=axis, count=count, descending=descending)

    @classmethod
    def infer(cls, x: Tensor, axis: int, count: Size, descending: bool = False) -> Tensor:
        require_dtype(x, NUMERIC)
        require_at_most(count, size_along(x, axis), "asks for more positions than the axis has")
        require_at_most(x.shape[axis], DType.I32.integers.stop, "the positions do not fit I32")
        return x.with_size(axis, count).with_dtype(DType.I32)

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"count": size_along(self.type, self.axis.data)}


class SlidingOp(AxisOp, ABC):
    """Element `j` of window `i` is at position `i * stride + j * dilation` of the whole axis."""

    stride = prop_def(IntAttr)
    dilation = prop_def(IntAttr)
    assembly_format = f"$x `axis` $axis `stride` $stride `dilation` $dilation {SIGNATURE}"


def _require_windows_fit(length: Size, count: Size, size: Size, stride: int, dilation: int) -> None:
    # A run-time count may be 0, as that of `x[1::2]` is for one element.
    for each in count if isinstance(count, int) else count + 1, size, stride, dilation:
        require_at_most(1, each, "sizes and steps must be positive")
    last = (count - 1) * stride + (size - 1) * dilation
    require_at_most(last + 1, length, "the last window is out of range")


@irdl_op_definition
class WindowsOp(SlidingOp):
    """`x` with `axis` turned into `[count, size]`, which the result type gives."""

    name = "kina.windows"

    def __init__(
        self, x: SSAValue, axis: int, count: Size, size: Size, stride: int = 1, dilation: int = 1
    ):
        super().__init__(x, axis=axis, count=count, size=size, stride=stride, dilation=dilation)

    @classmethod
    def infer(
        cls, x: Tensor, axis: int, count: Size, size: Size, stride: int, dilation: int
    ) -> Tensor:
        _require_windows_fit(size_along(x, axis), count, size, stride, dilation)
        return x.with_axes(axis, axis + 1, [count, size])

    def parameters(self) -> dict[str, Any]:
        count, size = (size_along(self.type, self.axis.data + offset) for offset in (0, 1))
        return super().parameters() | {"count": count, "size": size}


@irdl_op_definition
class OverlapAddOp(SlidingOp):
    """The transpose of `kina.windows`: the sum of the windows of `x`, each laid at its place."""

    name = "kina.overlap_add"

    def __init__(self, x: SSAValue, axis: int, length: Size, stride: int, dilation: int):
        super().__init__(x, axis=axis, length=length, stride=stride, dilation=dilation)

    @classmethod
    def infer(cls, x: Tensor, axis: int, length: Size, stride: int, dilation: int) -> Tensor:
        require_dtype(x, NUMERIC)
        _require_windows_fit(length, size_along(x, axis), size_along(x, axis + 1), stride, dilation)
        return x.with_axes(axis, axis + 2, [length])

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"length": size_along(self.type, self.axis.data)}
