"""Lowers BF16 to its bits, for code that LLVM compiles.

LLVM would round by calling a function that older C libraries lack, or by an instruction that
flushes subnormals.
"""

from functools import cache
from typing import cast

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import (
    FloatAttr,
    FunctionType,
    MemRefType,
    ModuleOp,
    bf16,
    f32,
    i16,
    i32,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import Rewriter

from kina.dialects.builder import Builder, element_type, like
from kina.dialects.kina.module import is_public


def widen(e: Builder, bits: SSAValue) -> SSAValue:
    return e.convert("bitcast", e("shli", e.convert("extui", bits, i32), 16), f32)


def narrow(e: Builder, x: SSAValue) -> SSAValue:
    """To nearest, and ties to even."""
    bits = e.convert("bitcast", x, i32)
    half_unit = e("addi", e("andi", e("shrui", bits, 16), 1), 0x7FFF)
    rounded = e("shrui", e("addi", bits, half_unit), 16)
    return e.convert("trunci", e.select(e.compare("uno", x, x), 0x7FC0, rounded), i16)


@cache
def _as_bits(type: Attribute) -> Attribute:
    if isinstance(type, MemRefType):
        old = cast(MemRefType, type)
        return MemRefType(_as_bits(old.element_type), old.shape, old.layout, old.memory_space)
    if isinstance(type, FunctionType):
        inputs, outputs = (
            [_as_bits(each) for each in types] for types in (type.inputs, type.outputs)
        )
        return FunctionType.from_lists(inputs, outputs)
    return like(type, i16) if element_type(type) == bf16 else type


class ConvertByBits(RewritePattern):
    """Replaces an op that knows what a BF16 means. Its operands are bits already."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        e, is_made = Builder(rewriter.insert), element_type(op.results[0].type) == bf16
        if op.name == "arith.extf" and element_type(op.operands[0].type) == i16:
            rewriter.replace(op, [], [widen(e, op.operands[0])])
        elif op.name == "arith.truncf" and is_made:
            rewriter.replace(op, [], [narrow(e, op.operands[0])])
        elif op.name == "arith.bitcast" and (is_made or op.operand_types == op.result_types):
            rewriter.replace(op, [], op.operands)
        elif isinstance(op, arith.ConstantOp) and is_made:
            bits = bf16.pack([cast(FloatAttr, op.value).value.data])
            rewriter.replace(op, [], [e.constant(int.from_bytes(bits, "little"), i16)])


def _retype(value: SSAValue) -> None:
    if (type := _as_bits(value.type)) != value.type:
        Rewriter.replace_value_with_new_type(value, type)


def lower_bf16(kernels: Operation) -> None:
    """Everywhere in a function, or in a module of functions."""
    pattern = ConvertByBits()
    for op in list(kernels.walk()):
        if op.name in ("arith.extf", "arith.truncf", "arith.bitcast", "arith.constant"):
            pattern.match_and_rewrite(op, PatternRewriter(op))
            continue
        for name in {"function_type", "type"} & op.properties.keys():
            op.properties[name] = _as_bits(op.properties[name])
        blocks = (block for region in op.regions for block in region.blocks)
        for value in (*op.results, *(argument for block in blocks for argument in block.args)):
            _retype(value)


class LowerBF16Pass(ModulePass):
    """In outlined kernels, keep BF16 as 16 bits and convert it by integer arithmetic."""

    name = "kina-lower-bf16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernels in op.ops:
            is_outlined = isinstance(kernels, func.FuncOp) and not is_public(kernels)
            if is_outlined or kernels.name == "gpu.module":
                lower_bf16(kernels)
