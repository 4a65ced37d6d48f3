"""Ops that read or write at positions known only at run time.

An index must be in range: it is a constant, or comes from `kina.check_index` or `kina.argsort`.
That makes these ops pure, and makes the order of a check and its use a matter of data flow.
"""

from typing import Any

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from kina.dialects.kina.base import (
    SIGNATURE,
    InferredOp,
    IntAttr,
    SizeAttr,
    TensorOp,
    require,
    require_at_most,
    require_axis,
    require_dtype,
    require_types,
    size_along,
)
from kina.dialects.kina.constants import size_in
from kina.dialects.kina.types import INTEGERS, NUMERIC, Tensor
from kina.symbolic import Size


@irdl_op_definition
class CheckIndexOp(InferredOp):
    """`index`, unchanged. The call fails unless each of its elements is in `[0, limit)`.

    This is an effect: it runs even if its result is unused.
    """

    name = "kina.check_index"
    index = operand_def()
    limit = prop_def(SizeAttr)
    result = result_def()
    assembly_format = f"$index `below` $limit {SIGNATURE}"

    def __init__(self, index: SSAValue, limit: Size):
        self._initialize([index], [self.infer(Tensor.of(index), limit=limit)], {"limit": limit})

    @classmethod
    def infer(cls, index: Tensor, *, limit: Size) -> Tensor:
        require_dtype(index, INTEGERS)
        return index

    def verify_(self) -> None:
        inferred = self.infer(Tensor.of(self.index), limit=self.limit.data)
        require_types("a result", self.results, [inferred])


def _require_index(index: Tensor, into: Tensor) -> None:
    require(index.dtype.is_integer, f"an index must be an integer, not {index.dtype.name}")
    # Rules compute with positions in the index's dtype, and a byte holds too few of them.
    require(index.dtype.itemsize > 1, "an index must be wider than a byte")
    require(index.placement is into.placement, "an index must share its table's placement")


def _require_within(size: Size, most: Size) -> None:
    require_at_most(0, size, "the slice is out of range")
    require_at_most(size, most, "the slice is out of range")


def _require_start(start: SSAValue, x: SSAValue, part: SSAValue, axis: int) -> None:
    last = Tensor.of(x).shape[axis] - Tensor.of(part).shape[axis]
    _require_within(size_in(start) or 0, last)


@irdl_op_definition
class SliceOp(TensorOp):
    """Consecutive positions of `x` along `axis`, from `start`. The result type says how many."""

    name = "kina.slice"
    x = operand_def()
    start = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `[` $start `]` `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, start: SSAValue, axis: int, size: Size):
        super().__init__(x, start, axis=axis, size=size)

    @classmethod
    def infer(cls, x: Tensor, start: Tensor, axis: int, size: Size) -> Tensor:
        _require_index(start, x)
        require(start.rank == 0, "the start must have rank 0")
        _require_within(size, size_along(x, axis))
        return x.with_size(axis, size)

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"size": size_along(self.type, self.axis.data)}

    def verify_(self) -> None:
        super().verify_()
        _require_start(self.start, self.x, self.result, self.axis.data)


@irdl_op_definition
class UpdateSliceOp(TensorOp):
    """`x` with `update` in place of its slice from `start` along `axis`."""

    name = "kina.update_slice"
    x = operand_def()
    start = operand_def()
    update = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `[` $start `]` `=` $update `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, start: SSAValue, update: SSAValue, axis: int):
        super().__init__(x, start, update, axis=axis)

    @classmethod
    def infer(cls, x: Tensor, start: Tensor, update: Tensor, axis: int) -> Tensor:
        replaced = SliceOp.infer(x, start, axis, size_along(update, axis))
        require_types("an update", [update], [replaced])
        return x

    def verify_(self) -> None:
        super().verify_()
        _require_start(self.start, self.x, self.update, self.axis.data)


@irdl_op_definition
class GatherOp(TensorOp):
    """The row of `table` for each element of `index`."""

    name = "kina.gather"
    table = operand_def()
    index = operand_def()
    assembly_format = f"$table `[` $index `]` {SIGNATURE}"

    @classmethod
    def infer(cls, table: Tensor, index: Tensor) -> Tensor:
        require(table.rank > 0, "a table must have rank 1 or more")
        _require_index(index, table)
        return table.with_axes(0, 1, index.shape)


@irdl_op_definition
class ScatterAddOp(TensorOp):
    """`table` with each row of `updates` added, in order, to the row that `index` names."""

    name = "kina.scatter_add"
    table = operand_def()
    index = operand_def()
    updates = operand_def()
    assembly_format = f"$table `[` $index `]` `+` $updates {SIGNATURE}"

    @classmethod
    def infer(cls, table: Tensor, index: Tensor, updates: Tensor) -> Tensor:
        require_types("updates", [updates], [GatherOp.infer(table, index)])
        require_dtype(table, NUMERIC)
        return table


@irdl_op_definition
class TakeAlongAxisOp(TensorOp):
    """Elements of `x`, at the positions along `axis` that `index` gives."""

    name = "kina.take_along_axis"
    x = operand_def()
    index = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `[` $index `]` `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, index: SSAValue, axis: int):
        super().__init__(x, index, axis=axis)

    @classmethod
    def infer(cls, x: Tensor, index: Tensor, axis: int) -> Tensor:
        _require_index(index, x)
        require_axis(x, axis)
        result = x.with_size(axis, size_along(index, axis))
        agree = result.shape == index.shape
        require(agree, "the index must have the sizes of the tensor on every other axis")
        return result
