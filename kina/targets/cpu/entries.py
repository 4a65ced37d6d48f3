"""Ways to call an outlined kernel, which takes memrefs, with bare addresses."""

from collections.abc import Sequence
from functools import cache

from xdsl.dialects import llvm
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    FunctionType,
    MemRefType,
    SymbolRefAttr,
    UnrealizedConversionCastOp,
    i64,
)
from xdsl.ir import Attribute, SSAValue

from kina.codegen.symbols import POINTER, Symbols, element_address, load
from kina.dialects.builder import INDEX, Builder, define

ENTRY = FunctionType.from_lists([POINTER, INDEX, INDEX], [])
_SIZES = llvm.LLVMArrayType(1, i64)
_DESCRIPTOR = llvm.LLVMStructType.from_type_list([POINTER, POINTER, i64, _SIZES, _SIZES])


@cache
def argument_type(element: Attribute) -> Attribute:
    """A kernel gets a position as a number, and anything else as memory from there on."""
    return INDEX if element == INDEX else MemRefType(element, [DYNAMIC_INDEX])


def operand_types(symbols: Symbols, kernel: str) -> Sequence[Attribute]:
    """Those before the kernel's two sizes."""
    return symbols.functions[kernel].function_type.inputs.data[:-2]


def as_memref(e: Builder, address: SSAValue, type: Attribute) -> SSAValue:
    blank = e.add(llvm.ZeroOp(result_types=[_DESCRIPTOR])).res
    descriptor = e.add(llvm.InsertValueOp(DenseArrayBase.from_list(i64, [1]), blank, address)).res
    return e.add(UnrealizedConversionCastOp.get([descriptor], [type])).results[0]


def _operand(e: Builder, address: SSAValue, type: Attribute) -> SSAValue:
    if type == INDEX:
        return e.convert("index_cast", load(e, address, i64), INDEX)
    return load(e, address) if type == POINTER else as_memref(e, load(e, address), type)


def entry(symbols: Symbols, e: Builder, kernel: str) -> SSAValue:
    """A pointer to a function that calls `kernel` with the addresses in an array."""

    def unpack(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
        addresses, *sizes = arguments
        types = enumerate(operand_types(symbols, kernel))
        operands = [_operand(e, element_address(e, addresses, n), type) for n, type in types]
        e.call(kernel, [*operands, *sizes])
        return []

    if (name := f"{kernel}_entry") not in symbols.functions:
        symbols.add(define(name, ENTRY.inputs.data, unpack))
    return e.value("func.constant", [], ENTRY, value=SymbolRefAttr(name))
