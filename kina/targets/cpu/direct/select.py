"""Which products run as direct convolutions."""

from collections.abc import Container
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr, f32, f64
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp
from kina.dialects.plan.scalars import is_identity
from kina.symbolic import at_most, fixed, is_fixed, less, typical
from kina.targets.cpu.direct.blocking import Registers
from kina.targets.cpu.direct.packing import CACHED_BYTES, pack_left_operand, pack_right_operand
from kina.targets.cpu.gemm.operands import Operand, result_matrix
from kina.targets.cpu.small.elements import has_bf16
from kina.targets.cpu.small.product_shapes import are_rows_contiguous, is_small_product
from kina.transforms.plan.estimates import bytes_of

_LEAST_ROWS, _LEAST_COLUMNS = 32, 4
_LEAST_POINTWISE_ROWS = 1024
"""With fewer, the result stays in cache for the epilogue of `gemm.c`."""
_LEAST_WORK = 1 << 18
"""Multiply-adds that repay the time to compile a kernel."""
_LEAST_GROUPS, _MOST_GROUP_WEIGHTS = 8, 1 << 10
"""`gemm.c` would take longer to start each such product than to do it, however few its rows."""
_MOST_DEPTH = 1 << 17
"""A longer sum is taken in parts, for accuracy and for threads."""


def _suits_the_kernel(op: ContractOp) -> bool:
    loops = op.loops
    batch, m, n, k = loops.sizes
    if op.accumulator not in (f32, f64) or not is_fixed((n, k)) or has_bf16(op.epilogue.block):
        return False
    if fixed(loops.columns[-1]) < _LEAST_COLUMNS or not 0 < fixed(k) <= _MOST_DEPTH:
        return False
    is_small = less(m, _LEAST_ROWS) or at_most(batch * m * n * k, _LEAST_WORK)
    has_narrow_groups = at_most(_LEAST_GROUPS, batch) and fixed(n * k) <= _MOST_GROUP_WEIGHTS
    if is_small and not (has_narrow_groups and len(loops.reduction) > 1):
        return False
    if not is_identity(op.lhs_body.block) or not are_rows_contiguous([*op.inputs, *op.outputs]):
        return False
    return all(plan.element_of(view.buffer) == op.accumulator for view in op.rhs)


def _has_windows(op: ContractOp) -> bool:
    """Or a padded result. `gemm.c` would copy either."""
    left, _ = Operand.both(op)
    return not left.plain() or not all(result_matrix(op, view) for view in op.outputs)


def _is_pointwise_layer(op: ContractOp, comes_packed: bool) -> bool:
    """Whether its weights can come packed, or it is tall and has an epilogue."""
    m = op.loops.sizes[1]
    if not at_most(_LEAST_ROWS, m) or op.lhs[0].strides[-1] != 1 or is_small_product(op):
        return False
    is_cached = typical(bytes_of(op.rhs[0])) <= CACHED_BYTES
    return comes_packed or (op.has_epilogue and is_cached and at_most(_LEAST_POINTWISE_ROWS, m))


@dataclass
class SelectDirectProduct(RewritePattern):
    """Marks a contraction `direct`, with a right operand whose rows the kernel can load."""

    registers: Registers
    bound: Container[SSAValue]

    def _comes_packed(self, op: ContractOp) -> bool:
        """Whether a handle can hold the weights as whole panels."""
        weights, columns = op.rhs[0].buffer, fixed(op.loops.columns[-1])
        is_own = weights in self.bound and weights.has_one_use() and is_identity(op.rhs_body.block)
        return is_own and columns % self.registers.panel_width(op) == 0

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is not Placement.HOST:
            return
        op.merge_loops()
        if _suits_the_kernel(op) and (
            _has_windows(op) or _is_pointwise_layer(op, self._comes_packed(op))
        ):
            op.direct = UnitAttr()
            pack_left_operand(op)
            pack_right_operand(op, self.registers)
