"""Patterns that restate an op in simpler ones, so that fewer need a lowering."""

from typing import cast

from xdsl.ir import Block, BlockArgument, SSAValue

from kina.dialects import kina as k
from kina.dialects.kina import DType
from kina.symbolic import less
from kina.transforms.decompose.axes import EXPAND_OVERLAP_ADD, WIDEN_ALONG_AXIS
from kina.transforms.decompose.lines import positions
from kina.transforms.decompose.restate import Restate
from kina.transforms.editing import may_be_long
from kina.transforms.simplify.views import FoldEmpty
from kina.transforms.terms import Term, where


def _argmax(op: k.ArgmaxOp, x: Term) -> Term:
    """The least position at which an element is NaN or equals the maximum."""
    axes = [op.axis.data]
    largest = x.emit(k.MaxOp(x.value, axes)).spread(axes, x.type.shape)
    found = x.equals(largest).apply(k.OrOp, x.apply(k.NeOp, x))
    candidates = where(found, positions(x, op.axis.data), DType.I32.integers[-1])
    return x.emit(k.MinOp(candidates.value, axes))


def _accumulated_in(dtype: DType, op: k.ReduceOp | k.MatmulOp | k.ScatterAddOp, x: Term) -> Term:
    wide = x.cast(dtype).value
    if isinstance(op, k.ReduceOp):
        result = type(op)(wide, op.axes.data)
    elif isinstance(op, k.ScatterAddOp):
        result = k.ScatterAddOp(wide, op.index, x.emit.term(op.updates).cast(dtype).value)
    else:
        result = k.MatmulOp(wide, x.emit.term(op.rhs).cast(dtype).value)
    return x.emit(result).cast(op.type.dtype)


def _halves_in_f32(op: k.ReduceOp | k.MatmulOp | k.ScatterAddOp, x: Term) -> Term | None:
    return _accumulated_in(DType.F32, op, x) if op.type.dtype.is_half else None


def _long_scatter_in_f64(op: k.ScatterAddOp, x: Term) -> Term | None:
    """Updates are added one after another, so very many to one row would stall in F32."""
    if op.type.dtype is not DType.F32:
        return None
    count = k.Tensor.of(op.index).size
    # A table with no more rows than updates is widened at no greater cost than they are.
    is_crowded = count != 1 and not less(count, op.type.shape[0])
    is_long = may_be_long(count) or (is_crowded and _continues_a_long_sum(op.result))
    return _accumulated_in(DType.F64, op, x) if is_long else None


def _continues_a_long_sum(table: SSAValue) -> bool:
    """Whether the scatters that built `table`, in a row or in loops, add too many terms."""
    terms = 0
    while not may_be_long(terms):
        op = table.owner
        if isinstance(op, k.ScatterAddOp | k.ReshapeOp | k.CastOp):
            terms += k.Tensor.of(op.index).size if isinstance(op, k.ScatterAddOp) else 0
            table = op.operands[0]
            continue
        loop = op.parent_op() if isinstance(op, Block) else None
        position = cast(BlockArgument, table).index
        if not isinstance(loop, k.ScanOp) or position >= loop.carried.data:
            return isinstance(loop, k.WhileOp)
        terms, table = terms * loop.length.data, loop.operands[position]
    return True


def _small_power(op: k.PowOp, x: Term) -> Term | None:
    """Squares and cubes as products, which are within an ulp or so and need no logarithm."""
    if op.type.dtype.is_half or (power := k.number_of(op.rhs)) not in (1, 2, 3):
        return None
    return x if power == 1 else x * x if power == 2 else x * x * x


DECOMPOSITIONS = (
    FoldEmpty(),
    Restate(k.ArgmaxOp, _argmax),
    Restate(k.ReduceOp | k.MatmulOp | k.ScatterAddOp, _halves_in_f32),
    Restate(k.ScatterAddOp, _long_scatter_in_f64),
    Restate(k.PowOp, _small_power),
    WIDEN_ALONG_AXIS,
    EXPAND_OVERLAP_ADD,
)
