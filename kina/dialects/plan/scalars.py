"""Regions of scalar ops: the body of a nest, and the parts of a contraction."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import cast

from xdsl.dialects.builtin import IntegerType
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import IsTerminator

from kina.dialects.kina.base import require, require_types

STORE = "store"
REDUCTIONS = ("addf", "addi", "maximumf", "maxsi", "maxui", "minimumf", "minsi", "minui")
"""The `arith` ops that may combine the elements along an axis."""


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends a region of scalar ops."""

    name = "plan.yield"
    traits = traits_def(IsTerminator())


def yielded(body: Block) -> Sequence[SSAValue]:
    return cast(Operation, body.last_op).operands


def arithmetic(body: Block) -> list[Operation]:
    """The ops of `body`, but for its terminator."""
    return list(body.ops)[:-1]


def identity_body(type: Attribute) -> Block:
    body = Block(arg_types=[type])
    body.add_op(YieldOp(body.args[0]))
    return body


def is_identity(body: Block) -> bool:
    return len(body.args) == 1 and tuple(yielded(body)) == body.args


def evaluate(
    body: Block, arguments: Sequence[SSAValue], insert: Callable[[Operation], object]
) -> list[SSAValue]:
    """Calls `insert` with a copy of each op of `body` on `arguments`, and gives what it yields."""
    values = dict[SSAValue, SSAValue](zip(body.args, arguments, strict=True))
    for op in arithmetic(body):
        insert(op.clone_without_regions(values))
    return [values[value] for value in yielded(body)]


def replace_body(region: Region, body: Block) -> None:
    region.detach_block(region.block).drop_all_references()
    region.add_block(body)


def body_key(body: Block) -> Hashable:
    """Equal for bodies that do the same."""
    numbers: dict[SSAValue, int] = {value: n for n, value in enumerate(body.args)}
    key: list[Hashable] = []
    for op in body.ops:
        operands = tuple(numbers[operand] for operand in op.operands)
        key.append((op.name, operands, tuple(op.properties.values()), tuple(op.result_types)))
        numbers.update((result, len(numbers)) for result in op.results)
    return tuple(key)


def identity_of(combiner: str, type: Attribute) -> float:
    """The value that a reduction starts from."""
    half = 1 << (type.bitwidth - 1) if isinstance(type, IntegerType) else 0
    starts = {"maximumf": -math.inf, "minimumf": math.inf, "maxsi": -half, "minsi": half - 1}
    return (starts | {"minui": -1}).get(combiner, 0)


def verify_body(
    name: str, body: Block, arguments: Sequence[Attribute], results: Sequence[Attribute]
) -> None:
    require_types(f"arguments of {name}", body.arg_types, arguments)
    require(isinstance(body.last_op, YieldOp), f"{name} must end with plan.yield")
    require_types(f"results of {name}", [value.type for value in yielded(body)], results)
    known = set[SSAValue](body.args)
    for op in body.ops:
        require(known.issuperset(op.operands), f"{name} may use only its own values")
        known.update(op.results)
