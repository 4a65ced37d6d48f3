"""Ops that say how a region is to be batched or differentiated. `kina-reverse-ad` expands them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, StringAttr, UnitAttr
from xdsl.ir import Block, SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, region_def, var_operand_def

from kina.dialects.kina.base import (
    SIGNATURE,
    SizeAttr,
    require,
    require_at_most,
    require_types,
    types_of,
)
from kina.dialects.kina.control import RegionOp, yielded
from kina.dialects.kina.types import Tensor, Types


def _floating(values: Sequence[SSAValue]) -> list[SSAValue]:
    return [value for value in values if Tensor.of(value).dtype.is_float]


@irdl_op_definition
class MapOp(RegionOp):
    """Runs its body on each of the `length` rows of its operands, and stacks what that yields.

    It means the same as a `kina.scan` with no carry, and is expanded to ops on whole tensors.
    """

    name = "kina.map"
    items = var_operand_def()
    length = prop_def(SizeAttr)
    body = region_def("single_block")
    assembly_format = f"`(` $items `)` `length` $length {SIGNATURE} $body"

    @classmethod
    def infer(cls, operands: Types, first_yields: Types, **parameters: Any) -> Types:
        return [row.stacked(parameters["length"]) for row in first_yields]

    def verify_(self) -> None:
        require_at_most(0, self.length.data, "the length must not be negative")
        stacks = [row.stacked(self.length.data) for row in types_of(self.body.block.args)]
        require_types("operands", self.operands, stacks)
        super().verify_()


@irdl_op_definition
class CheckpointOp(RegionOp):
    """Runs its body. Its reverse derivative keeps only the values that the body captures.

    That derivative is a checkpoint marked `recomputes`, which holds a copy of the body and its
    backward pass. It stays until the lowering, so that the copy is not merged with the original.
    """

    name = "kina.checkpoint"
    recomputes = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    assembly_format = "(`recomputes` $recomputes^)? attr-dict `:` `(` type($outputs) `)` $body"

    def __init__(self, body: Block, recomputes: bool = False):
        super().__init__([], [body], recomputes=recomputes)

    def verify_(self) -> None:
        require(not self.body.block.args, "the body takes no arguments")
        super().verify_()


class CustomOp(RegionOp, ABC):
    """Runs `body` on the operands, and is differentiated by `rule`.

    The last operands are what the function captured, and `captured` has their names. They must
    have no derivative. The rule takes the op's results and then seeds, and yields derivatives.
    """

    inputs = var_operand_def()
    captured = prop_def(ArrayAttr[StringAttr])
    body = region_def("single_block")
    rule = region_def("single_block")
    assembly_format = f"`(` $inputs `)` `captured` $captured {SIGNATURE} $body `rule` $rule"

    @property
    def arguments(self) -> Sequence[SSAValue]:
        return self.operands[: len(self.operands) - len(self.captured)]

    @property
    @abstractmethod
    def seeded(self) -> Sequence[SSAValue]:
        """The values that the rule is given a seed for."""

    @property
    @abstractmethod
    def derived(self) -> Sequence[SSAValue]:
        """The values that the rule yields a derivative for."""

    def verify_(self) -> None:
        body, rule = self.body.block, self.rule.block
        require(len(self.captured) <= len(self.operands), "names more values than it has operands")
        require_types("operands", self.operand_types, body.arg_types)
        super().verify_()
        used = _floating([operand for op in self.body.walk() for operand in op.operands])
        is_closed = all(self.body.is_ancestor(operand.owner) for operand in used)
        require(is_closed, "a floating value that the body uses must be an operand")
        require_types("rule arguments", rule.arg_types, [*self.results, *self.seeded])
        require_types("derivatives", yielded(rule), self.derived)


@irdl_op_definition
class CustomJvpOp(CustomOp):
    """From a tangent for each floating argument, the rule gives one for each floating result."""

    name = "kina.custom_jvp"

    @property
    def seeded(self) -> Sequence[SSAValue]:
        return _floating(self.arguments)

    @property
    def derived(self) -> Sequence[SSAValue]:
        return _floating(self.results)


@irdl_op_definition
class CustomVjpOp(CustomOp):
    """From a cotangent for each floating result, the rule gives one for each floating argument."""

    name = "kina.custom_vjp"

    @property
    def seeded(self) -> Sequence[SSAValue]:
        return _floating(self.results)

    @property
    def derived(self) -> Sequence[SSAValue]:
        return _floating(self.arguments)
