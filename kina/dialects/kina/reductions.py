"""Ops that combine many elements into one."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from kina.dialects.kina.base import (
    SIGNATURE,
    IntAttr,
    IntsAttr,
    TensorOp,
    require,
    require_axis,
    require_dtype,
    require_types,
)
from kina.dialects.kina.types import MULTIPLIABLE, NUMERIC, DType, Tensor


def _without(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.with_shape([size for axis, size in enumerate(tensor.shape) if axis not in axes])


def _reduced(x: SSAValue, axes: Sequence[int], takes_empty: bool) -> Tensor:
    tensor = Tensor.of(x)
    require_dtype(tensor, NUMERIC)
    require(list(axes) == sorted(set(axes)), "the axes must increase")
    for axis in axes:
        require_axis(tensor, axis)
        require(takes_empty or tensor.shape[axis] > 0, f"axis {axis} is empty")
    return _without(tensor, axes)


class ReduceOp(TensorOp, ABC):
    """Reduces `axes`, which the result lacks."""

    TAKES_EMPTY: ClassVar[bool] = False
    x = operand_def()
    axes = prop_def(IntsAttr)
    assembly_format = f"$x `over` $axes {SIGNATURE}"

    def __init__(self, x: SSAValue, axes: Sequence[int]):
        super().__init__([x], _without(Tensor.of(x), axes), axes=sorted(axes))

    def expected_type(self) -> Tensor:
        return _reduced(self.x, self.axes.data, self.TAKES_EMPTY)


@irdl_op_definition
class SumOp(ReduceOp):
    """The sum over `axes`, in any order. Half types accumulate in F32."""

    name = "kina.sum"
    TAKES_EMPTY: ClassVar = True


@irdl_op_definition
class MaxOp(ReduceOp):
    """The largest element over `axes`, or NaN if there is one."""

    name = "kina.max"


@irdl_op_definition
class MinOp(ReduceOp):
    """The smallest element over `axes`, or NaN if there is one."""

    name = "kina.min"


@irdl_op_definition
class ArgmaxOp(TensorOp):
    """The position along `axis` of the first NaN, or else of the first largest element."""

    name = "kina.argmax"
    x = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, axis: int):
        super().__init__([x], _without(Tensor.of(x), [axis]).with_dtype(DType.I32), axis=axis)

    def expected_type(self) -> Tensor:
        return _reduced(self.x, [self.axis.data], takes_empty=False).with_dtype(DType.I32)


@irdl_op_definition
class MatmulOp(TensorOp):
    """`[..b, m, k]` by `[..b, k, n]`, summed in any order.

    Half types accumulate in F32, and I32 wraps.
    """

    name = "kina.matmul"
    lhs = operand_def()
    rhs = operand_def()
    assembly_format = f"operands {SIGNATURE}"

    def __init__(self, lhs: SSAValue, rhs: SSAValue):
        left = Tensor.of(lhs)
        super().__init__([lhs, rhs], left.with_shape((*left.shape[:-1], Tensor.of(rhs).shape[-1])))

    def expected_type(self) -> Tensor:
        left, right = Tensor.of(self.lhs), Tensor.of(self.rhs)
        require_dtype(left, MULTIPLIABLE)
        require(left.rank >= 2 and right.rank >= 2, "the operands must have rank 2 or more")
        *batch, m, k = left.shape
        n = right.shape[-1]
        require_types("a right side", [self.rhs.type], [left.with_shape((*batch, k, n)).ir])
        return left.with_shape((*batch, m, n))
