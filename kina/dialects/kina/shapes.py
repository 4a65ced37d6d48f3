"""Ops that rearrange elements and compute nothing."""

from abc import ABC
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from kina.dialects.kina.base import (
    SIGNATURE,
    IntAttr,
    IntsAttr,
    TensorOp,
    require,
    require_at_most,
    require_types,
    size_along,
)
from kina.dialects.kina.types import Tensor
from kina.symbolic import Size, product


def broadcasts(source: Sequence[Size], target: Sequence[Size]) -> bool:
    """Whether `source` stretches to `target`: trailing axes align, and only size 1 stretches."""
    pairs = zip(reversed(source), reversed(target), strict=False)
    return len(source) <= len(target) and all(old in (1, new) for old, new in pairs)


class _ToShapeOp(TensorOp, ABC):
    x = operand_def()
    assembly_format = "$x attr-dict `:` type($x) `to` type($result)"

    def __init__(self, x: SSAValue, shape: Sequence[Size]):
        super().__init__(x, shape=shape)

    def parameters(self) -> dict[str, Any]:
        return {"shape": self.type.shape}


@irdl_op_definition
class BroadcastOp(_ToShapeOp):
    """`x` repeated along new leading axes and along its axes of size 1."""

    name = "kina.broadcast"

    @classmethod
    def infer(cls, x: Tensor, shape: Sequence[Size]) -> Tensor:
        require(broadcasts(x.shape, shape), f"cannot broadcast {list(x.shape)} to {list(shape)}")
        return x.with_shape(shape)


@irdl_op_definition
class ReshapeOp(_ToShapeOp):
    """The elements of `x`, in row-major order, in another shape."""

    name = "kina.reshape"

    @classmethod
    def infer(cls, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if (size := product(shape)) != x.size:
            for a, b in (size, x.size), (x.size, size):
                require_at_most(a, b, f"cannot reshape {list(x.shape)} to {list(shape)}")
        return x.with_shape(shape)


@irdl_op_definition
class TransposeOp(TensorOp):
    """Axis `i` of the result is axis `permutation[i]` of `x`."""

    name = "kina.transpose"
    x = operand_def()
    permutation = prop_def(IntsAttr)
    assembly_format = f"$x `by` $permutation {SIGNATURE}"

    def __init__(self, x: SSAValue, permutation: Sequence[int]):
        super().__init__(x, permutation=permutation)

    @classmethod
    def infer(cls, x: Tensor, permutation: Sequence[int]) -> Tensor:
        require(sorted(permutation) == list(range(x.rank)), "must name each axis once")
        return x.with_shape([x.shape[axis] for axis in permutation])


@irdl_op_definition
class ConcatOp(TensorOp):
    """The parts, one after another along `axis`."""

    name = "kina.concat"
    parts = var_operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$parts `axis` $axis {SIGNATURE}"

    def __init__(self, *parts: SSAValue, axis: int):
        super().__init__(*parts, axis=axis)

    @classmethod
    def infer(cls, *parts: Tensor, axis: int) -> Tensor:
        require(bool(parts), "needs at least one part")
        sizes = [size_along(part, axis) for part in parts]
        require_types("parts", parts, [parts[0].with_size(axis, size) for size in sizes])
        return parts[0].with_size(axis, sum(sizes))
