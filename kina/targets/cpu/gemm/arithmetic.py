"""Sums, products and conversions of vectors, in each variant of the matrix product."""

from xdsl.dialects import llvm
from xdsl.dialects.builtin import bf16, f16, f32, i16, i32
from xdsl.ir import Attribute, SSAValue

from kina.codegen import bf16 as bf16_bits
from kina.dialects.builder import vector_of
from kina.targets.cpu.gemm.notation import KernelBuilder

_DOT_BF16_PAIRS = "llvm.x86.avx512bf16.dpbf16ps.512"
_DOT_I16_PAIRS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}


def zeros(e: KernelBuilder, count: int) -> list[SSAValue]:
    return [e.constant(0, vector_of(e.tiling.element, e.tiling.lanes))] * count


def add(e: KernelBuilder, left: SSAValue, right: SSAValue) -> SSAValue:
    return e("addi" if e.tiling.element == i32 else "addf", left, right)


def widen(e: KernelBuilder, stored: SSAValue, dtype: str | None) -> SSAValue:
    """F32 from the bits of a half type. Any other dtype stays as it is."""
    if dtype == "f16":
        return e.convert("extf", e.convert("bitcast", stored, f16), f32)
    return bf16_bits.widen(e, stored) if dtype == "bf16" else stored


def narrow(e: KernelBuilder, x: SSAValue, dtype: str) -> SSAValue:
    if dtype == "f16":
        return e.convert("truncf", x, f16)
    return bf16_bits.narrow(e, x) if dtype == "bf16" else x


def multiply_add(e: KernelBuilder, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
    def pairs(half: Attribute) -> list[SSAValue]:
        type = vector_of(half, 2 * e.tiling.lanes)
        return [e.value("llvm.bitcast", [factor], type) for factor in (left, right)]

    def intrinsic(name: str, *operands: SSAValue) -> SSAValue:
        return e.add(llvm.CallIntrinsicOp(name, operands, [addend.type])).results[0]

    match e.tiling.variant:
        case "bf16":
            return intrinsic(_DOT_BF16_PAIRS, addend, *pairs(bf16))
        case "i16":
            product = intrinsic(_DOT_I16_PAIRS[e.tiling.target.vector_bytes], *pairs(i16))
        case "i32":
            product = e("muli", left, right)
        case _ if e.tiling.target.has_fma:
            return e("vector.fma", left, right, addend)
        case _:  # `vector.fma` would become calls of libm
            product = e("mulf", left, right)
    return add(e, product, addend)
