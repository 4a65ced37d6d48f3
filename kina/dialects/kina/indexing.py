"""Ops that read or write at positions known only at run time.

An index must be in range: it is a constant, or comes from `kina.check_index` or `kina.argsort`.
That makes these ops pure, and makes the order of a check and its use a matter of data flow.
"""

from xdsl.ir import SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def

from kina.dialects.kina.base import (
    SIGNATURE,
    IntAttr,
    TensorOp,
    require,
    require_axis,
    require_dtype,
    require_types,
)
from kina.dialects.kina.constants import number_of
from kina.dialects.kina.shapes import with_size
from kina.dialects.kina.types import INTEGERS, NUMERIC, Tensor


@irdl_op_definition
class CheckIndexOp(IRDLOperation):
    """`index`, unchanged. The call fails unless each of its elements is in `[0, limit)`.

    This is an effect: it runs even if its result is unused.
    """

    name = "kina.check_index"
    index = operand_def()
    limit = prop_def(IntAttr)
    result = result_def()
    assembly_format = f"$index `below` $limit {SIGNATURE}"

    def __init__(self, index: SSAValue, limit: int):
        super().__init__(
            operands=[index], result_types=[index.type], properties={"limit": IntAttr(limit)}
        )

    def verify_(self) -> None:
        require_dtype(Tensor.of(self.index), INTEGERS)
        require_types("a result", self.result_types, self.operand_types)


def _require_index(index: SSAValue, into: Tensor) -> Tensor:
    tensor = Tensor.of(index)
    require(tensor.dtype.is_integer, f"an index must be an integer, not {tensor.dtype.name}")
    # Rules compute with positions in the index's dtype, and a byte holds too few of them.
    require(tensor.dtype.itemsize > 1, "an index must be wider than a byte")
    require(tensor.placement is into.placement, "an index must share its table's placement")
    return tensor


def _require_window(x: Tensor, start: SSAValue, axis: int, window: Tensor) -> Tensor:
    """Check that `window` fits in `x` at `start`, and give the type that it must have."""
    require_axis(x, axis)
    require_axis(window, axis)
    require(_require_index(start, x).rank == 0, "the start must have rank 0")
    first, size = number_of(start) or 0, window.shape[axis]
    require(0 <= first <= x.shape[axis] - size, "the slice is out of range")
    return x.with_shape(with_size(x.shape, axis, size))


@irdl_op_definition
class SliceOp(TensorOp):
    """Consecutive positions of `x` along `axis`, from `start`. The result type says how many."""

    name = "kina.slice"
    x = operand_def()
    start = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `[` $start `]` `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, start: SSAValue, axis: int, size: int):
        tensor = Tensor.of(x)
        result = tensor.with_shape(with_size(tensor.shape, axis, size))
        super().__init__([x, start], result, axis=axis)

    def expected_type(self) -> Tensor:
        return _require_window(Tensor.of(self.x), self.start, self.axis.data, self.type)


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
        super().__init__([x, start, update], Tensor.of(x), axis=axis)

    def expected_type(self) -> Tensor:
        x = Tensor.of(self.x)
        window = _require_window(x, self.start, self.axis.data, Tensor.of(self.update))
        require_types("an update", [self.update.type], [window.ir])
        return x


def _rows(table: SSAValue, index: SSAValue) -> Tensor:
    tensor = Tensor.of(table)
    require(tensor.rank > 0, "a table must have rank 1 or more")
    return tensor.with_shape(_require_index(index, tensor).shape + tensor.shape[1:])


@irdl_op_definition
class GatherOp(TensorOp):
    """The row of `table` for each element of `index`."""

    name = "kina.gather"
    table = operand_def()
    index = operand_def()
    assembly_format = f"$table `[` $index `]` {SIGNATURE}"

    def __init__(self, table: SSAValue, index: SSAValue):
        super().__init__([table, index], _rows(table, index))

    def expected_type(self) -> Tensor:
        return _rows(self.table, self.index)


@irdl_op_definition
class ScatterAddOp(TensorOp):
    """`table` with each row of `updates` added, in order, to the row that `index` names."""

    name = "kina.scatter_add"
    table = operand_def()
    index = operand_def()
    updates = operand_def()
    assembly_format = f"$table `[` $index `]` `+` $updates {SIGNATURE}"

    def __init__(self, table: SSAValue, index: SSAValue, updates: SSAValue):
        super().__init__([table, index, updates], Tensor.of(table))

    def expected_type(self) -> Tensor:
        require_types("updates", [self.updates.type], [_rows(self.table, self.index).ir])
        require_dtype(Tensor.of(self.table), NUMERIC)
        return Tensor.of(self.table)


@irdl_op_definition
class TakeAlongAxisOp(TensorOp):
    """Elements of `x`, at the positions along `axis` that `index` gives."""

    name = "kina.take_along_axis"
    x = operand_def()
    index = operand_def()
    axis = prop_def(IntAttr)
    assembly_format = f"$x `[` $index `]` `axis` $axis {SIGNATURE}"

    def __init__(self, x: SSAValue, index: SSAValue, axis: int):
        super().__init__([x, index], Tensor.of(x).with_shape(Tensor.of(index).shape), axis=axis)

    def expected_type(self) -> Tensor:
        x, axis = Tensor.of(self.x), self.axis.data
        index = _require_index(self.index, x)
        require_axis(x, axis)
        require_axis(index, axis)
        agree = with_size(index.shape, axis, x.shape[axis]) == x.shape
        require(agree, "the index must have the sizes of the tensor on every other axis")
        return x.with_shape(index.shape)
