"""The arguments of `kina_multiply`, in `support/launch.c`."""

from xdsl.dialects.builtin import FunctionType, SymbolRefAttr
from xdsl.ir import SSAValue

from kina.codegen.host_calls import Frame, unknown
from kina.codegen.symbols import POINTER
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan.scalars import is_identity

_GEMM = FunctionType.from_lists([POINTER, POINTER], [])


def product_arguments(frame: Frame, e: Builder, op: plan.ContractOp) -> tuple[SSAValue, SSAValue]:
    """The table of the product, and the GEMM for its type."""
    if op.ranks.data[1:] != (1, 1, 1) or not all(is_identity(r.block) for r in op.regions):
        raise unknown(op)
    a, b, c = op.views
    if c.strides[-1] > 1:  # the transposed product has the contiguous rows that a GEMM writes
        swap = [*range(len(c.shape) - 2), -1, -2]
        a, b, c = b.permuted(swap), a.permuted(swap), c.permuted(swap)
    *batch, m, n = c.shape
    table = [m, n, a.shape[-1], len(batch), *batch]
    for view in (a, b, c):
        *batch_strides, row, column = view.strides
        table += [*frame.place(e, view), row, column if view.shape[-1] > 1 else 1, *batch_strides]
    gemm = SymbolRefAttr(frame.symbols.declare(f"kina_gemm_{op.accumulator}", _GEMM.inputs.data))
    return frame.symbols.table(e, table), e.value("func.constant", [], _GEMM, value=gemm)
