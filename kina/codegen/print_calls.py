"""What `backend/support/print.c` is told about a `plan.print`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.kina import DType
from kina.symbolic import Size


class Kind(IntEnum):
    SIGNED, UNSIGNED, FLOAT, BRAIN_FLOAT, BOOLEAN = range(5)


class PrintTable(NamedTuple):
    start: Place
    kind: Kind
    itemsize: int
    sizes: Sequence[Size]
    strides: Sequence[Size]
    shows_shape: bool
    """Whether the sizes go between the two parts of the label."""


def _kind(dtype: DType) -> Kind:
    if dtype.is_float:
        return Kind.BRAIN_FLOAT if dtype is DType.BF16 else Kind.FLOAT
    if dtype is DType.Bool:
        return Kind.BOOLEAN
    return Kind.UNSIGNED if dtype.is_unsigned else Kind.SIGNED


def print_table(op: plan.PrintOp, start: Place, shows_shape: bool) -> PrintTable:
    view, kind = op.source, _kind(DType[op.dtype.data])
    return PrintTable(
        start, kind, plan.itemsize(view.buffer), view.shape, view.strides, shows_shape
    )
