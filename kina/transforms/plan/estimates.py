"""Rough counts of arithmetic and of memory traffic."""

from xdsl.ir import Block

from kina.dialects import plan
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import arithmetic
from kina.symbolic import Size, product

COST_OF_MATH = 16
"""The operations that a function such as `exp` counts for."""


def operations_of(body: Block) -> int:
    """For one element."""
    ops = (op for op in arithmetic(body) if op.operands)
    return sum(COST_OF_MATH if op.dialect_name() == "math" else 1 for op in ops)


def operations(nest: NestOp) -> Size:
    return (operations_of(nest.body.block) + nest.reduces) * product(nest.shape)


def bytes_of(view: View) -> Size:
    """The bytes of the distinct elements of `view`."""
    return 0 if plan.is_positions(view.buffer) else view.footprint * plan.itemsize(view.buffer)
