"""Keeps the count of every 64-bit shift below 64.

LLVM takes `select(n < 64, x << n, 0)` for PTX's own shift, which gives 0 for a large count. But
that reads only the low 32 bits of the count, so `1 << 2^63` would give 1. Once the count is masked,
the comparison is of another value, and has to stay.
"""

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue

from kina.dialects.builder import Builder

SHIFTS = ("arith.shli", "arith.shrui", "arith.shrsi")


def within_width(e: Builder, shift: Operation, count: SSAValue) -> SSAValue:
    """`count`, which stands for that of `shift`, masked if need be."""
    is_constant = isinstance(shift.operands[1].owner, arith.ConstantOp)
    return count if is_constant or shift.results[0].type != i64 else e("andi", count, 63)
