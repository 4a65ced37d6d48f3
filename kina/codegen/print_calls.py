"""What `backend/support/print.c` is told about a `plan.print`."""

from kina.dialects import plan
from kina.dialects.kina import DType

_SIGNED, _UNSIGNED, _FLOAT, _BRAIN_FLOAT, _BOOLEAN = range(5)


def _kind(dtype: DType) -> int:
    if dtype.is_float:
        return _BRAIN_FLOAT if dtype is DType.BF16 else _FLOAT
    return _BOOLEAN if dtype is DType.Bool else _UNSIGNED if dtype.is_unsigned else _SIGNED


def describe_elements(op: plan.PrintOp) -> list[int]:
    """What follows the place of the data in a `print_table`."""
    view, itemsize = op.source, plan.itemsize(op.source.buffer)
    strides = (stride * itemsize for stride in view.strides)
    return [_kind(DType[op.dtype.data]), itemsize, len(view.shape), *view.shape, *strides]
