"""Runs a region of scalar ops on whole tiles."""

import math
from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, i1, i64
from xdsl.ir import Block, Operation, SSAValue

from kina.codegen.math import FUNCTIONS
from kina.dialects.builder import INDEX
from kina.dialects.plan.scalars import arithmetic, yielded
from kina.targets.cuda.shifts import SHIFTS, within_width
from kina.targets.cuda.tile.approximations import (
    STRICT,
    AllowedError,
    approximations,
    float_constant,
)
from kina.targets.cuda.tile.builder import TileBuilder, element_of

Gather = Callable[[int, Sequence[SSAValue]], SSAValue]
"""Reads the table that is the argument with this number."""


def _chosen(condition: SSAValue, on_true: SSAValue, on_false: SSAValue) -> SSAValue | None:
    match condition.owner:
        case arith.ConstantOp(value=IntegerAttr() as truth):
            return on_true if truth.value.data else on_false
        case _:
            return None


def _exact_inverse(divisor: SSAValue) -> float | None:
    """That of a constant power of two."""
    fraction, exponent = math.frexp(number := float_constant(divisor) or 0)
    return 1 / number if abs(fraction) == 0.5 and abs(exponent) < 14 else None


def _exactly(b: TileBuilder, op: Operation, xs: Sequence[SSAValue]) -> SSAValue:
    type = i64 if op.results[0].type == INDEX else op.results[0].type
    match op:
        case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number):
            return b.constant(number.value.data, type)
        case arith.CmpfOp():
            return b.compare(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data], *xs)
        case arith.CmpiOp():
            return b.compare(arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data], *xs)
        case arith.SelectOp() if (chosen := _chosen(*xs)) is not None:
            return chosen
        case arith.SelectOp():
            return b.select(*xs)
        case arith.DivfOp() if (inverse := _exact_inverse(xs[1])) is not None:
            return b("mulf", xs[0], inverse)
        case arith.IndexCastOp() if op.input.type == INDEX:
            return b.opaque(b.resize(xs[0], type))
        case arith.IndexCastOp():
            return b.resize(xs[0], type)
        case _ if op.name in FUNCTIONS:
            return FUNCTIONS[op.name].emit(b, b.broadcast_all(xs))
        case _ if op.name in SHIFTS:
            return b(op.name, xs[0], within_width(b, op, xs[1]))
        case _ if type != element_of(xs[0]):
            return b.convert(op.name.removeprefix("arith."), xs[0], type)
        case _:
            return b(op.name, *xs)


def evaluate(
    b: TileBuilder,
    body: Block,
    arguments: Sequence[SSAValue],
    gather: Gather | None = None,
    results: Sequence[SSAValue] | None = None,
    assumed: Mapping[SSAValue, bool] | None = None,
    allowed_error: AllowedError = STRICT,
) -> list[SSAValue]:
    """What `body` yields, or else those of its values that are `results`. An index is an `i64`.

    `assumed` are conditions on tiles whose truth is known. The builder makes each only once, so
    they are recognised in whichever region they come up.
    """
    values = dict[SSAValue, SSAValue](zip(body.args, arguments, strict=False))
    rough = approximations(body, allowed_error)
    for op in arithmetic(body):
        if isinstance(op, memref.LoadOp):
            assert gather is not None
            value = gather(body.args.index(op.memref), [values[index] for index in op.indices])
        else:
            xs = [values[operand] for operand in op.operands]
            value = rough[op](b, *xs) if op in rough else _exactly(b, op, xs)
        if assumed and value in assumed:
            value = b.constant(assumed[value], i1)
        values[op.results[0]] = value
    return [values[value] for value in (yielded(body) if results is None else results)]
