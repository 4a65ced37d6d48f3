"""Rough counts of arithmetic and of memory traffic."""

import math

from xdsl.ir import Block

from kina.dialects import plan
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import arithmetic

COST_OF_MATH = 16
"""The operations that a function such as `exp` counts for."""


def operations_of(body: Block) -> int:
    """For one element."""
    ops = (op for op in arithmetic(body) if op.operands)
    return sum(COST_OF_MATH if op.dialect_name() == "math" else 1 for op in ops)


def operations(nest: NestOp) -> int:
    return (operations_of(nest.body.block) + nest.reduces) * math.prod(nest.shape)


def bytes_of(view: View) -> int:
    """The bytes of the distinct elements of `view`."""
    return 0 if plan.is_positions(view.buffer) else view.footprint * plan.itemsize(view.buffer)
