"""The matrix product: its inner loops, in MLIR's vector dialect, and how to build its C.

`select.py` and `calls.py` lower a `plan.contract` to a call of `contract.c`. That calls `gemm.c`,
which cuts the product into calls of the loops that `gemm_kernels.h` declares, or for scaled bytes
`bytes.c`, which has loops of its own.
"""

from collections.abc import Iterable

from kina.backend.native import CObject
from kina.codegen.printing import to_text
from kina.targets.cpu.description import Processor
from kina.targets.cpu.gemm import byte_formats, chunks, dots, packing, tiles
from kina.targets.cpu.gemm.notation import KernelBuilder
from kina.targets.cpu.gemm.tiling import PAIRED, Tiling

TO_LLVM = (
    "builtin.module(convert-scf-to-cf,convert-vector-to-llvm,convert-arith-to-llvm,"
    "convert-math-to-llvm,convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts)"
)
"""The `mlir-opt` pipeline that takes the kernels to the LLVM dialect."""

BYTES = "bytes"
"""The kind of product that `bytes.c` runs. Every other kind is a variant of `gemm.c`."""

EXTENSION_FLAGS = {"bf16": ("-mattr=+avx512bf16",)}
"""LLVM's flags for the variants that `gemm.c` calls only once it has checked the processor."""

_BYTE_DOT_FLAGS = {"avx512f": "-mavx512vnni", "neon": "-march=armv8.2-a+dotprod"}


def kernel_variants(kinds: Iterable[str]) -> list[str]:
    """The variants whose kernels these kinds of product call or fall back on."""
    own = {"f32" if kind == BYTES else kind for kind in kinds}
    return sorted(own | {PAIRED[variant] for variant in own if variant in PAIRED})


def kernels_mlir(target: Processor, variant: str) -> str:
    e = KernelBuilder(Tiling(variant, target))
    tiles.emit(e)
    dots.emit(e)
    packing.emit(e)
    return to_text(e.module)


def c_objects(target: Processor, kinds: Iterable[str]) -> list[CObject]:
    """What to compile for these kinds of product."""
    kinds = set(kinds)
    objects = [
        CObject(f"gemm_{variant}", "gemm", _variant_flags(Tiling(variant, target)))
        for variant in kernel_variants(kinds)
    ]
    if BYTES in kinds:
        flags = _variant_flags(Tiling("f32", target))
        for feature in target.features & _BYTE_DOT_FLAGS.keys():
            extended = (*flags, "-DKINA_WITH_BYTE_DOTS", _BYTE_DOT_FLAGS[feature])
            objects.append(CObject("bytes_with_dots", "bytes", extended))
            flags = (*flags, "-DKINA_MAY_HAVE_BYTE_DOTS")
        objects.append(CObject("bytes", "bytes", flags))
    return objects + [CObject.of("contract")] * bool(kinds)


def _variant_flags(tiling: Tiling) -> tuple[str, ...]:
    flags = [f"-DKINA_GEMM_ELEMENT={tiling.variant}"]
    flags += [f"-DKINA_GEMM_READS_{half.upper()}" for half in tiling.halves]
    if tiling.variant in PAIRED:
        flags.append(f"-DKINA_GEMM_UNPAIRED=kina_gemm_{PAIRED[tiling.variant]}")
    return tuple(flags)


def c_defines(target: Processor) -> dict[str, int | str]:
    """What the support code must know of the kernels, whatever their variant."""
    tiling = Tiling("f32", target)
    return {
        "KINA_GEMM_CHUNK_BYTES": chunks.CHUNK_BYTES,
        "KINA_GEMM_CHUNK_LINES": chunks.CHUNK_LINES,
        "KINA_GEMM_STREAMED_LINES": chunks.STREAMED_LINES,
        "KINA_GEMM_STRIP_ROWS": chunks.STRIP_ROWS,
        "KINA_GEMM_SUMS_PITCH": chunks.SUMS_PITCH,
        "KINA_GEMM_VECTOR_BYTES": target.vector_bytes,
        "KINA_GEMM_VECTOR_REGISTERS": target.vector_registers,
        "KINA_GEMM_TILE_ROWS": tiling.rows,
        "KINA_GEMM_TILE_VECTORS": tiling.vectors,
        "KINA_GEMM_TILE_UNROLL": tiles.UNROLL,
        "KINA_GEMM_LEAST_PREFETCHING_ROWS": tiles.LEAST_PREFETCHING_ROWS,
        "KINA_GEMM_MICRO_PANEL_PITCH": tiling.micro_panel_pitch,
        "KINA_GEMM_TILE_MEMBERS": tiles.c_members(),
        "KINA_GEMM_DOT_GROUP": dots.GROUP,
        "KINA_GEMM_DOT_HEIGHT": dots.height(tiling),
        "KINA_GEMM_DOT_ROWS": dots.MOST_ROWS,
        "KINA_GEMM_BYTE_BLOCK": byte_formats.BLOCK,
    }
