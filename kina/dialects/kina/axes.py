"""Ops that work along one axis, and treat every position on the other axes alike."""

from abc import ABC

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from kina.dialects.kina.base import (
    SIGNATURE,
    IntAttr,
    TensorOp,
    require,
    require_axis,
    require_dtype,
)
from kina.dialects.kina.shapes import with_size
from kina.dialects.kina.types import NUMERIC, DType, Tensor


def _flags(**flags: bool) -> dict[str, Attribute]:
    return {name: UnitAttr() for name, is_set in flags.items() if is_set}


class AxisOp(TensorOp, ABC):
    """Has one operand, whose axes before `axis` are those of the result."""

    x = operand_def()
    axis = prop_def(IntAttr)

    def operand_type(self) -> Tensor:
        x = Tensor.of(self.x)
        require_axis(x, self.axis.data)
        return x


@irdl_op_definition
class FlipOp(AxisOp):
    """`x` in reverse order along `axis`."""

    name = "kina.flip"
    assembly_format = f"$x `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int):
        super().__init__([x], Tensor.of(x), axis=axis)

    def expected_type(self) -> Tensor:
        return self.operand_type()


@irdl_op_definition
class CumsumOp(AxisOp):
    """Running sums along `axis`, from its far end with `reverse`. They accumulate as in `sum`."""

    name = "kina.cumsum"
    reverse = opt_prop_def(UnitAttr)
    assembly_format = f"$x `axis` $axis (`reverse` $reverse^)? {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int, reverse: bool = False):
        super().__init__([x], Tensor.of(x), axis=axis, **_flags(reverse=reverse))

    def expected_type(self) -> Tensor:
        require_dtype(self.operand_type(), NUMERIC)
        return self.operand_type()


@irdl_op_definition
class ArgsortOp(AxisOp):
    """The positions along `axis` that put `x` in order. Equals keep theirs, and NaN is largest.

    The result type says how many of the first positions are wanted, so this is also a top-k.
    """

    name = "kina.argsort"
    descending = opt_prop_def(UnitAttr)
    assembly_format = f"$x `axis` $axis (`descending` $descending^)? {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int, count: int, descending: bool):
        tensor = Tensor.of(x)
        result = tensor.with_shape(with_size(tensor.shape, axis, count)).with_dtype(DType.I32)
        super().__init__([x], result, axis=axis, **_flags(descending=descending))

    def expected_type(self) -> Tensor:
        x, axis = self.operand_type(), self.axis.data
        require_dtype(x, NUMERIC)
        require_axis(self.type, axis)
        count = self.type.shape[axis]
        require(count <= x.shape[axis], "asks for more positions than the axis has")
        require(x.shape[axis] <= DType.I32.integers.stop, "the positions do not fit I32")
        return x.with_shape(with_size(x.shape, axis, count)).with_dtype(DType.I32)


class SlidingOp(AxisOp, ABC):
    """Element `j` of window `i` is at position `i * stride + j * dilation` of the whole axis."""

    stride = prop_def(IntAttr)
    dilation = prop_def(IntAttr)
    assembly_format = f"$x `axis` $axis `stride` $stride `dilation` $dilation {SIGNATURE}"

    def require_windows_fit(self, whole: Tensor, windows: Tensor) -> tuple[int, int, int]:
        """Gives the length of the whole axis, the number of windows, and their size."""
        axis, stride, dilation = self.axis.data, self.stride.data, self.dilation.data
        require_axis(whole, axis)
        require_axis(windows, axis + 1)
        count, size = windows.shape[axis : axis + 2]
        require(min(count, size, stride, dilation) > 0, "sizes and steps must be positive")
        last = (count - 1) * stride + (size - 1) * dilation
        require(last < whole.shape[axis], "the last window is out of range")
        return whole.shape[axis], count, size


def _split(tensor: Tensor, axis: int, count: int, size: int) -> Tensor:
    return tensor.with_shape((*tensor.shape[:axis], count, size, *tensor.shape[axis + 1 :]))


def _merged(tensor: Tensor, axis: int, length: int) -> Tensor:
    return tensor.with_shape((*tensor.shape[:axis], length, *tensor.shape[axis + 2 :]))


@irdl_op_definition
class WindowsOp(SlidingOp):
    """`x` with `axis` turned into `[count, size]`, which the result type gives."""

    name = "kina.windows"

    def __init__(
        self, x: SSAValue, axis: int, count: int, size: int, stride: int = 1, dilation: int = 1
    ):
        result = _split(Tensor.of(x), axis, count, size)
        super().__init__([x], result, axis=axis, stride=stride, dilation=dilation)

    def expected_type(self) -> Tensor:
        _, count, size = self.require_windows_fit(Tensor.of(self.x), self.type)
        return _split(Tensor.of(self.x), self.axis.data, count, size)


@irdl_op_definition
class OverlapAddOp(SlidingOp):
    """The transpose of `kina.windows`: the sum of the windows of `x`, each laid at its place."""

    name = "kina.overlap_add"

    def __init__(self, x: SSAValue, axis: int, length: int, stride: int, dilation: int):
        result = _merged(Tensor.of(x), axis, length)
        super().__init__([x], result, axis=axis, stride=stride, dilation=dilation)

    def expected_type(self) -> Tensor:
        require_dtype(Tensor.of(self.x), NUMERIC)
        length, _, _ = self.require_windows_fit(self.type, Tensor.of(self.x))
        return _merged(Tensor.of(self.x), self.axis.data, length)
