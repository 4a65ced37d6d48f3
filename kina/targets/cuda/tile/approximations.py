"""Where the hardware's `exp2` and reciprocal may stand in for Kina's own F32 math.

The language allows a relative error of 2^-16 in what is only rounded to a half type, and 4 ulp in
any other `exp`.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, bf16, f16, f32, i32
from xdsl.ir import Block, Operation, SSAValue, Use

from kina.dialects.plan.scalars import arithmetic
from kina.targets.cuda.tile.builder import TileBuilder

HALF_TYPES = (f16, bf16)
LOG2_E = 1.4426950408889634

_LOG2_E_IN_F32 = float.fromhex("0x1.715476p0")
_SMOOTH_OPS = {f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "negf", "select")}


class AllowedError(NamedTuple):
    """What becomes of the values that a region yields, by their numbers."""

    rounded: Collection[int] = ()
    """These are unused, or only feed roundings to a half type."""
    summed: Collection[int] = ()
    """These go into a sum, whose last bits differ from the host's anyway."""


STRICT = AllowedError()


def float_constant(value: SSAValue) -> float | None:
    """Its value, if it is a constant or a tile of one."""
    op = value.owner
    if isinstance(op, Operation) and op.name == "tt.splat":
        op = op.operands[0].owner
    is_float = isinstance(op, arith.ConstantOp) and isinstance(op.value, FloatAttr)
    return op.value.value.data if is_float else None  # pyright: ignore


def only_rounded(body: Block, rounded: Collection[int]) -> set[SSAValue]:
    """The F32 values of `body`, arguments included, that only feed roundings to a half type."""
    found: set[SSAValue] = set()

    def is_rounding(use: Use) -> bool:
        if (user := use.operation) is body.last_op:
            return use.index in rounded
        if user.name == "arith.truncf":
            return user.results[0].type in HALF_TYPES
        return user.name in _SMOOTH_OPS and user.results[0] in found

    for value in reversed([*body.args, *(op.results[0] for op in arithmetic(body))]):
        if value.type == f32 and all(map(is_rounding, value.uses)):
            found.add(value)
    return found


def _rough_exp(b: TileBuilder, x: SSAValue) -> SSAValue:
    """The square reaches the subnormals, which the instruction flushes."""
    root = b.instruction("ex2.approx.ftz.f32", b("mulf", x, LOG2_E / 2))
    return b("mulf", root, root)


def _close_exp(b: TileBuilder, x: SSAValue) -> SSAValue:
    """Within 3 ulp, as `2^n * exp2(x * log2(e) - n)` with a normal `2^n`."""
    rounder = 1.5 * 2**23 + 127  # leaves n, with the exponent's bias, in the low bits
    bounded = b("minimumf", b("maximumf", x, -126 * math.log(2)), 127 * math.log(2))
    shifted = b("math.fma", bounded, _LOG2_E_IN_F32, rounder)
    rest = b("math.fma", x, _LOG2_E_IN_F32, b("subf", rounder, shifted))
    rest = b("math.fma", x, LOG2_E - _LOG2_E_IN_F32, rest)
    power = b.convert("bitcast", b("shli", b.convert("bitcast", shifted, i32), 23), f32)
    return b("mulf", b.instruction("ex2.approx.ftz.f32", rest), power)


def _times_reciprocal(b: TileBuilder, x: SSAValue, y: SSAValue) -> SSAValue:
    return b("mulf", x, b.instruction("rcp.approx.ftz.f32", y))


def _is_between_one_and_two(value: SSAValue) -> bool:
    """Whether it is `1 + exp(-abs(x))`, as in a sigmoid, whose reciprocal needs no scaling."""
    if not isinstance(total := value.owner, arith.AddfOp):
        return False
    value, one = (total.rhs, total.lhs) if float_constant(total.lhs) else (total.lhs, total.rhs)
    for name in "math.exp", "arith.negf", "math.absf":
        if not isinstance(op := value.owner, Operation) or op.name != name:
            return False
        value = op.operands[0]
    return float_constant(one) == 1


def approximations(
    body: Block, allowed_error: AllowedError
) -> dict[Operation, Callable[..., SSAValue]]:
    """How to write some `exp`s, and each division by what a rough one gives. The rest is exact."""
    found: dict[Operation, Callable[..., SSAValue]] = {}
    rounded, inexact = only_rounded(body, allowed_error.rounded), set[SSAValue]()

    def is_loose(use: Use) -> bool:
        return use.operation is body.last_op and use.index in (
            *allowed_error.rounded,
            *allowed_error.summed,
        )

    for op in arithmetic(body):
        result, is_exp = op.results[0], op.name == "math.exp"
        if result in rounded:
            if is_exp or not inexact.isdisjoint(op.operands):
                inexact.add(result)
            if is_exp:
                found[op] = _rough_exp
            elif isinstance(op, arith.DivfOp) and op.rhs in inexact:
                is_tame = _is_between_one_and_two(op.rhs)
                found[op] = _times_reciprocal if is_tame else TileBuilder.divide_roughly
        elif is_exp and result.type == f32 and all(map(is_loose, result.uses)):
            found[op] = _close_exp
    return found
