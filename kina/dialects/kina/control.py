"""Loops, branches and the destructuring `let`. Regions may use the values around them."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from kina.dialects.kina.base import (
    SIGNATURE,
    InferredOp,
    IntAttr,
    SizeAttr,
    require,
    require_at_most,
    require_types,
    types_of,
)
from kina.dialects.kina.types import DType, Tensor, Types
from kina.symbolic import Size


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends a region."""

    name = "kina.yield"
    traits = traits_def(IsTerminator(), Pure())


def yielded(block: Block) -> Sequence[SSAValue]:
    """The values that `block` ends with."""
    if not isinstance(block.last_op, YieldOp):
        raise VerifyException("a region must end with kina.yield")
    return block.last_op.operands


class RegionOp(InferredOp, ABC):
    """An op that runs regions. Unless it says otherwise, it gives what the first one yields."""

    outputs = var_result_def()
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, operands: Sequence[SSAValue], blocks: Sequence[Block], **parameters: Any):
        results = self.infer(types_of(operands), types_of(yielded(blocks[0])), **parameters)
        self._initialize(operands, results, parameters, [Region(block) for block in blocks])

    @classmethod
    def of(cls, operands: Sequence[SSAValue], blocks: Sequence[Block], **parameters: Any) -> Self:
        """Builds any such op in the same way, whatever its own constructor takes."""
        op = cls.__new__(cls)
        RegionOp.__init__(op, operands, blocks, **parameters)
        return op

    @classmethod
    def infer(cls, operands: Types, first_yields: Types, **parameters: Any) -> Types:
        return first_yields

    def verify_(self) -> None:
        first_yields = types_of(yielded(self.regions[0].block))
        inferred = self.infer(types_of(self.operands), first_yields, **self.parameters())
        require_types("results", self.results, inferred)


@irdl_op_definition
class ScanOp(RegionOp):
    """A loop of `length` iterations. A fold is a scan that stacks nothing.

    The first `carried` operands start the carry, and the rest are read one row at a time. The
    body takes the carry and those rows. It yields the next carry, and then values to stack. The
    results are the last carry and the stacks. With `reverse`, rows are read and stacked last first.
    """

    name = "kina.scan"
    inputs = var_operand_def()
    length = prop_def(SizeAttr)
    carried = prop_def(IntAttr)
    reverse = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    assembly_format = (
        "`(` $inputs `)` `length` $length `carried` $carried (`reverse` $reverse^)? "
        f"{SIGNATURE} $body"
    )

    def __init__(
        self,
        initial: Sequence[SSAValue],
        items: Sequence[SSAValue],
        body: Block,
        length: Size,
        reverse: bool = False,
    ):
        operands, carried = [*initial, *items], len(initial)
        super().__init__(operands, [body], length=length, carried=carried, reverse=reverse)

    @classmethod
    def infer(cls, operands: Types, first_yields: Types, **parameters: Any) -> Types:
        carried, length = parameters["carried"], parameters["length"]
        return [*operands[:carried], *(row.stacked(length) for row in first_yields[carried:])]

    @property
    def initial(self) -> Sequence[SSAValue]:
        return self.operands[: self.carried.data]

    @property
    def items(self) -> Sequence[SSAValue]:
        return self.operands[self.carried.data :]

    def verify_(self) -> None:
        carried, length, block = self.carried.data, self.length.data, self.body.block
        require_at_most(0, length, "the length must not be negative")
        require(0 <= carried <= len(self.operands), "carries more values than it has operands")
        stacks = (row.stacked(length) for row in types_of(block.args[carried:]))
        require_types("operands", self.operands, [*block.args[:carried], *stacks])
        require_types("a next carry", yielded(block)[:carried], block.args[:carried])
        super().verify_()


def _require_condition(value: SSAValue) -> None:
    require(Tensor.of(value)[:2] == (DType.Bool, ()), "the condition must be a Bool of rank 0")


@irdl_op_definition
class WhileOp(RegionOp):
    """A loop that applies `body` to the carry for as long as `condition` yields true for it.

    The operands start the carry, both regions take it, and the results are the last one.
    """

    name = "kina.while"
    inputs = var_operand_def()
    condition = region_def("single_block")
    body = region_def("single_block")
    assembly_format = f"`(` $inputs `)` {SIGNATURE} $condition `do` $body"

    def __init__(self, initial: Sequence[SSAValue], condition: Block, body: Block):
        super().__init__(initial, [condition, body])

    @classmethod
    def infer(cls, operands: Types, first_yields: Types, **parameters: Any) -> Types:
        return operands

    def verify_(self) -> None:
        for region in self.regions:
            require_types("arguments", region.block.arg_types, self.operand_types)
        require(len(yielded(self.condition.block)) == 1, "the condition must be one value")
        _require_condition(yielded(self.condition.block)[0])
        require_types("a next carry", yielded(self.body.block), self.operands)
        super().verify_()


@irdl_op_definition
class IfOp(RegionOp):
    """Runs one of two regions, as a rank-0 Bool chooses."""

    name = "kina.if"
    condition = operand_def()
    on_true = region_def("single_block")
    on_false = region_def("single_block")
    assembly_format = f"$condition {SIGNATURE} $on_true `else` $on_false"

    def __init__(self, condition: SSAValue, on_true: Block, on_false: Block):
        super().__init__([condition], [on_true, on_false])

    def verify_(self) -> None:
        _require_condition(self.condition)
        for region in self.regions:
            require(not region.block.args, "a branch takes no arguments")
            require_types("yielded values", yielded(region.block), self.results)


@irdl_op_definition
class DestructureOp(IRDLOperation):
    """A destructuring `let`: each result is the operand in its position, under a new name."""

    name = "kina.destructure"
    components = var_operand_def()
    names = var_result_def()
    traits = traits_def(Pure())
    assembly_format = f"$components {SIGNATURE}"

    def __init__(self, components: Sequence[SSAValue]):
        super().__init__(operands=[components], result_types=[[c.type for c in components]])

    def verify_(self) -> None:
        require_types("results", self.result_types, self.operand_types)
