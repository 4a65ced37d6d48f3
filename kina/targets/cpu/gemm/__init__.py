"""The matrix product's inner loops, in MLIR's vector dialect.

`support/gemm_kernels.h` declares them, and `support/gemm.c` cuts a product into calls of them.
"""

from kina.targets.cpu.description import Target
from kina.targets.cpu.gemm import dots, packing, tiles
from kina.targets.cpu.gemm.emitter import Emitter
from kina.targets.cpu.gemm.tiling import Tiling

__all__ = ["TO_LLVM", "c_defines", "kernels_mlir"]

TO_LLVM = (
    "builtin.module(convert-scf-to-cf,convert-vector-to-llvm,convert-arith-to-llvm,"
    "convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts)"
)
"""The `mlir-opt` pipeline that takes the kernels to the LLVM dialect."""

_SCRATCH_BYTES = 1 << 20


def kernels_mlir(target: Target, element: str) -> str:
    """The kernels for `element`, which is `f32` or `f64`."""
    emitter = Emitter(Tiling.of(target, element))
    tiles.emit(emitter)
    dots.emit(emitter)
    packing.emit(emitter)
    return emitter.text()


def c_defines(target: Target) -> dict[str, int]:
    """What the support code must know of the kernels, whatever their element type."""
    tiling = Tiling.of(target, "f32")
    return {
        "KINA_GEMM_SCRATCH": _SCRATCH_BYTES,
        "KINA_GEMM_VECTOR_BYTES": tiling.vector_bytes,
        "KINA_GEMM_TILE_ROWS": tiling.rows,
        "KINA_GEMM_TILE_VECTORS": tiling.vectors,
        "KINA_GEMM_TILE_UNROLL": tiles.UNROLL,
        "KINA_GEMM_SLIVER_PITCH": tiling.sliver_pitch,
        "KINA_GEMM_DOT_GROUP": dots.GROUP,
    }
