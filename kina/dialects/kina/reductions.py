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
    require_dtype,
    require_types,
    size_along,
)
from kina.dialects.kina.types import MULTIPLIABLE, NUMERIC, DType, Tensor


class ReduceOp(TensorOp, ABC):
    """Reduces `axes`, which the result lacks."""

    TAKES_EMPTY: ClassVar[bool] = False
    x = operand_def()
    axes = prop_def(IntsAttr)
    assembly_format = f"$x `over` $axes {SIGNATURE}"

    def __init__(self, x: SSAValue, axes: Sequence[int]):
        super().__init__(x, axes=sorted(axes))

    @classmethod
    def infer(cls, x: Tensor, axes: Sequence[int]) -> Tensor:
        require_dtype(x, NUMERIC)
        require(list(axes) == sorted(set(axes)), "the axes must increase")
        for axis in axes:
            require(size_along(x, axis) != 0 or cls.TAKES_EMPTY, f"axis {axis} is empty")
        return x.without(axes)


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
        super().__init__(x, axis=axis)

    @classmethod
    def infer(cls, x: Tensor, axis: int) -> Tensor:
        return MaxOp.infer(x, [axis]).with_dtype(DType.I32)


@irdl_op_definition
class MatmulOp(TensorOp):
    """`[..b, m, k]` by `[..b, k, n]`, summed in any order.

    Half types accumulate in F32, and I32 wraps.
    """

    name = "kina.matmul"
    lhs = operand_def()
    rhs = operand_def()
    assembly_format = f"operands {SIGNATURE}"

    @classmethod
    def infer(cls, lhs: Tensor, rhs: Tensor) -> Tensor:
        require_dtype(lhs, MULTIPLIABLE)
        require(lhs.rank >= 2 and rhs.rank >= 2, "the operands must have rank 2 or more")
        *batch, m, k = lhs.shape
        n = rhs.shape[-1]
        require_types("a right operand", [rhs], [lhs.with_shape((*batch, k, n))])
        return lhs.with_shape((*batch, m, n))
