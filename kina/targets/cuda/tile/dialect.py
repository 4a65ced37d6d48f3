"""The ops of Triton's MLIR dialect that Kina writes. Triton's own verifier checks their types."""

from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    DenseArrayBase,
    DictionaryAttr,
    FunctionType,
    IntegerAttr,
    StringAttr,
    TensorType,
)
from xdsl.ir import Attribute, Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator

from kina.targets.cuda.description import triton_release


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    name = "tt.ptr"
    pointee: Attribute


@irdl_attr_definition
class DescriptorType(ParametrizedAttribute, TypeAttribute):
    """A matrix in global memory, which the TMA unit copies a tile at a time."""

    name = "tt.tensordesc"
    tile: TensorType[Attribute]

    def print_parameters(self, printer: Printer) -> None:
        text, release = str(self.tile), triton_release()
        is_wrapped = release is not None and release < (3, 8)
        printer.print_string(f"<{text}>" if is_wrapped else text.removeprefix("tensor"))


@irdl_op_definition
class FuncOp(IRDLOperation):
    """A kernel. Its attributes, which Triton ignores, say how it is compiled and launched."""

    name = "tt.func"
    sym_name = prop_def(StringAttr)
    function_type = prop_def(FunctionType)
    arg_attrs = prop_def(ArrayAttr[DictionaryAttr])
    blocks = attr_def(IntegerAttr, attr_name="kina.blocks")
    warps = attr_def(IntegerAttr, attr_name="kina.warps")
    stages = attr_def(IntegerAttr, attr_name="kina.stages")
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())


@irdl_op_definition
class ReturnOp(IRDLOperation):
    name = "tt.return"
    traits = traits_def(IsTerminator())


@irdl_op_definition
class ProgramIdOp(IRDLOperation):
    name = "tt.get_program_id"
    axis = prop_def(IntegerAttr)
    result = result_def()


@irdl_op_definition
class RangeOp(IRDLOperation):
    name = "tt.make_range"
    start = prop_def(IntegerAttr)
    end = prop_def(IntegerAttr)
    result = result_def()


class _UnaryOp(IRDLOperation):
    source = operand_def()
    result = result_def()


@irdl_op_definition
class SplatOp(_UnaryOp):
    name = "tt.splat"


@irdl_op_definition
class BroadcastOp(_UnaryOp):
    name = "tt.broadcast"


@irdl_op_definition
class ExpandDimsOp(_UnaryOp):
    name = "tt.expand_dims"
    axis = prop_def(IntegerAttr)


@irdl_op_definition
class ReshapeOp(_UnaryOp):
    name = "tt.reshape"


@irdl_op_definition
class TransposeOp(_UnaryOp):
    name = "tt.trans"
    order = prop_def(DenseArrayBase)


@irdl_op_definition
class SplitOp(IRDLOperation):
    """The two halves of a tile whose last axis has size 2."""

    name = "tt.split"
    source = operand_def()
    first = result_def()
    second = result_def()


@irdl_op_definition
class BitcastOp(_UnaryOp):
    name = "tt.bitcast"


@irdl_op_definition
class DivideOp(IRDLOperation):
    """Correctly rounded, as Triton's `arith.divf` of F32 is not."""

    name = "tt.precise_divf"
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()


@irdl_op_definition
class InlineAssemblyOp(IRDLOperation):
    """A PTX instruction on each element."""

    name = "tt.elementwise_inline_asm"
    asm_string = prop_def(StringAttr)
    constraints = prop_def(StringAttr)
    pure = prop_def(BoolAttr)
    packed_element = prop_def(IntegerAttr)
    arguments = var_operand_def()
    result = result_def()


@irdl_op_definition
class AddPointerOp(IRDLOperation):
    """The offset counts elements."""

    name = "tt.addptr"
    pointer = operand_def()
    offset = operand_def()
    result = result_def()


@irdl_op_definition
class LoadOp(IRDLOperation):
    name = "tt.load"
    pointer = operand_def()
    mask = opt_operand_def()
    other = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)


@irdl_op_definition
class StoreOp(IRDLOperation):
    name = "tt.store"
    pointer = operand_def()
    value = operand_def()
    mask = opt_operand_def()


@irdl_op_definition
class MakeDescriptorOp(IRDLOperation):
    name = "tt.make_tensor_descriptor"
    pointer = operand_def()
    sizes_and_strides = var_operand_def()
    result = result_def(DescriptorType)


@irdl_op_definition
class DescriptorLoadOp(IRDLOperation):
    """The tile whose first element is at `indices`. What lies beyond the matrix reads as 0."""

    name = "tt.descriptor_load"
    descriptor = operand_def(DescriptorType)
    indices = var_operand_def()
    result = result_def()


@irdl_op_definition
class DescriptorStoreOp(IRDLOperation):
    """What lies beyond the matrix is dropped."""

    name = "tt.descriptor_store"
    descriptor = operand_def(DescriptorType)
    value = operand_def()
    indices = var_operand_def()


@irdl_op_definition
class DotOp(IRDLOperation):
    """`lhs @ rhs + accumulator`."""

    name = "tt.dot"
    lhs = operand_def()
    rhs = operand_def()
    accumulator = operand_def()
    precision = prop_def(IntegerAttr, prop_name="inputPrecision")
    result = result_def()


@irdl_op_definition
class ReduceOp(IRDLOperation):
    name = "tt.reduce"
    axis = prop_def(IntegerAttr)
    sources = var_operand_def()
    totals = var_result_def()
    combine = region_def("single_block")


@irdl_op_definition
class ReduceReturnOp(IRDLOperation):
    name = "tt.reduce.return"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


@irdl_op_definition
class ScanOp(IRDLOperation):
    name = "tt.scan"
    axis = prop_def(IntegerAttr)
    reverse = prop_def(BoolAttr)
    sources = var_operand_def()
    totals = var_result_def()
    combine = region_def("single_block")


@irdl_op_definition
class ScanReturnOp(IRDLOperation):
    name = "tt.scan.return"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


Triton = Dialect(
    "tt",
    [
        *(FuncOp, ReturnOp, ProgramIdOp, RangeOp, SplatOp, BroadcastOp, ExpandDimsOp, ReshapeOp),
        *(TransposeOp, SplitOp, BitcastOp, DivideOp, InlineAssemblyOp, DotOp, ReduceOp),
        *(ReduceReturnOp, ScanOp, ScanReturnOp, AddPointerOp, LoadOp, StoreOp),
        *(MakeDescriptorOp, DescriptorLoadOp, DescriptorStoreOp),
    ],
    [PointerType, DescriptorType],
)
