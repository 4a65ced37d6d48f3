"""Runs a region of scalar ops on whole tiles."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, bf16, f16, f32, i1, i64
from xdsl.ir import Block, Operation, SSAValue

from kina.codegen.math import FUNCTIONS
from kina.dialects.builder import INDEX
from kina.dialects.plan.scalars import arithmetic, yielded
from kina.targets.cuda.shifts import SHIFTS, within_width
from kina.targets.cuda.tile.builder import TileBuilder, element_of

HALF_TYPES = (f16, bf16)
LOG2_E = 1.4426950408889634

Gather = Callable[[int, Sequence[SSAValue]], SSAValue]
"""Reads the table that is the argument with this number."""

_SMOOTH_OPS = {f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "negf", "select")}


def _approximable(body: Block) -> set[Operation]:
    """Each `exp` that only feeds roundings to a half type, and each division by what that gives.

    The language allows those a relative error of 2^-16. Any other division stays exact.
    """
    only_rounded: set[Operation] = set()
    ops = arithmetic(body)
    for op in reversed(ops):
        users = [use.operation for use in op.results[0].uses]
        if op.results[0].type == f32 and all(
            (user.name == "arith.truncf" and user.results[0].type in HALF_TYPES)
            or (user in only_rounded and user.name in _SMOOTH_OPS)
            for user in users
        ):
            only_rounded.add(op)
    inexact: set[SSAValue] = set()
    for op in (op for op in ops if op in only_rounded):
        if op.name == "math.exp" or not inexact.isdisjoint(op.operands):
            inexact.add(op.results[0])
    divisions = (op for op in only_rounded if op.name == "arith.divf" and op.operands[1] in inexact)
    return {*divisions, *(op for op in only_rounded if op.name == "math.exp")}


def _approximately(b: TileBuilder, name: str, xs: Sequence[SSAValue]) -> SSAValue:
    if name == "math.exp":
        return b.instruction("ex2.approx.f32", b("mulf", xs[0], LOG2_E))
    return b.divide_roughly(*xs)


def _exactly(b: TileBuilder, op: Operation, xs: Sequence[SSAValue]) -> SSAValue:
    type = i64 if op.results[0].type == INDEX else op.results[0].type
    match op:
        case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number):
            return b.constant(number.value.data, type)
        case arith.CmpfOp():
            return b.compare(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data], *xs)
        case arith.CmpiOp():
            return b.compare(arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data], *xs)
        case arith.SelectOp():
            return b.select(*xs)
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
) -> list[SSAValue]:
    """What `body` yields, or else those of its values that are `results`. An index is an `i64`.

    `assumed` are conditions on tiles whose truth is known. The builder makes each only once, so
    they are recognised in whichever region they come up.
    """
    values = dict[SSAValue, SSAValue](zip(body.args, arguments, strict=False))
    rough = _approximable(body)
    for op in arithmetic(body):
        if isinstance(op, memref.LoadOp):
            assert gather is not None
            value = gather(body.args.index(op.memref), [values[index] for index in op.indices])
        else:
            xs = [values[operand] for operand in op.operands]
            value = _approximately(b, op.name, xs) if op in rough else _exactly(b, op, xs)
        if assumed and value in assumed:
            value = b.constant(assumed[value], i1)
        values[op.results[0]] = value
    return [values[value] for value in (yielded(body) if results is None else results)]
