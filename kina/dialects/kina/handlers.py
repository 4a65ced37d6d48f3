"""Calls that ask for a derivative."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException

from kina.dialects.kina.base import IntsAttr, require, require_types, types_of
from kina.dialects.kina.constants import number_of
from kina.dialects.kina.types import Types


def _signature(function: FuncOp) -> tuple[Types, Types]:
    return types_of(function.function_type.inputs), types_of(function.function_type.outputs)


class HandleOp(IRDLOperation, ABC):
    """Calls `callee`, and differentiates it in the floating arguments at the positions `wrt`.

    The results are those of the callee, then the derivatives. A seed that is a `kina.full` of 0 is
    dropped, unless `computed` lists its position because it only became one by folding.
    """

    callee = prop_def(SymbolRefAttr)
    wrt = prop_def(IntsAttr)
    computed = opt_prop_def(IntsAttr)
    arguments = var_operand_def()
    seeds = var_operand_def()
    outputs = var_result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "$callee `(` $arguments `)` `wrt` $wrt `seeds` `(` $seeds `:` type($seeds) `)` "
        "(`computed` $computed^)? attr-dict `:` functional-type($arguments, results)"
    )

    def __init__(
        self,
        callee: FuncOp,
        arguments: Sequence[SSAValue],
        wrt: Sequence[int],
        seeds: Sequence[SSAValue],
    ):
        _, results = self.infer(*_signature(callee), wrt)
        super().__init__(
            operands=[arguments, seeds],
            result_types=[[tensor.ir for tensor in results]],
            properties={"callee": SymbolRefAttr(callee.sym_name), "wrt": IntsAttr(tuple(wrt))},
        )

    @staticmethod
    @abstractmethod
    def seeds_and_derivatives(inputs: Types, outputs: Types) -> tuple[Types, Types]:
        """Which of the varying inputs and the floating outputs are given, and which are asked."""

    @classmethod
    def infer(cls, inputs: Types, outputs: Types, wrt: Sequence[int]) -> tuple[Types, Types]:
        """The types of the seeds and of the results, from those of the callee."""
        floating = [tensor for tensor in outputs if tensor.dtype.is_float]
        seeds, derivatives = cls.seeds_and_derivatives([inputs[i] for i in wrt], floating)
        return seeds, [*outputs, *derivatives]

    def drops_seed(self, position: int) -> bool:
        is_computed = self.computed is not None and position in self.computed.data
        return number_of(self.seeds[position]) == 0 and not is_computed

    @property
    def function(self) -> FuncOp:
        callee = SymbolTable.lookup_symbol(self, self.callee)
        if not isinstance(callee, FuncOp):
            raise VerifyException(f"{self.callee} is not a function")
        return callee

    def verify_(self) -> None:
        (inputs, outputs), wrt = _signature(self.function), self.wrt.data
        require_types("arguments", self.arguments, inputs)
        require(list(wrt) == sorted(set(wrt)), "the positions must increase")
        for position in wrt:
            require(0 <= position < len(self.arguments), f"there is no argument {position}")
            require(inputs[position].dtype.is_float, f"argument {position} is not floating")
        seeds, results = self.infer(inputs, outputs, wrt)
        require_types("seeds", self.seeds.types, seeds)
        require_types("results", self.results, results)


@irdl_op_definition
class HandleReverseOp(HandleOp):
    """Reverse mode: a seed for each floating result gives a gradient for each of `wrt`.

    A seed that is dropped keeps its result out of the gradient, even a NaN one.
    """

    name = "kina.handle_reverse"

    @staticmethod
    def seeds_and_derivatives(inputs: Types, outputs: Types) -> tuple[Types, Types]:
        return outputs, inputs


@irdl_op_definition
class HandleForwardOp(HandleOp):
    """Forward mode: a seed for each of `wrt` gives a tangent for each floating result."""

    name = "kina.handle_forward"

    @staticmethod
    def seeds_and_derivatives(inputs: Types, outputs: Types) -> tuple[Types, Types]:
        return inputs, outputs
