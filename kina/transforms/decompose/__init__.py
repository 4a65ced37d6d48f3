"""Patterns that restate an op in simpler ones, so that fewer need a lowering."""

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.transforms.decompose.axes import EXPAND_OVERLAP_ADD, WidenAlongAxis
from kina.transforms.editing import LONGEST_F32_SUM
from kina.transforms.simplify.views import FoldEmpty


class Expansion:
    """Inserts `kina` ops in place of one, with its source location."""

    def __init__(self, op: Operation, rewriter: PatternRewriter):
        self._op, self._rewriter = op, rewriter

    def __call__(self, new: k.TensorOp) -> SSAValue:
        new.location = self._op.location
        return self._rewriter.insert(new).results[0]

    def finish(self, last: k.TensorOp) -> None:
        self._rewriter.replace(self._op, [], [self(last)])


class ExpandArgmax(RewritePattern):
    """The least position at which an element is NaN or equals the maximum."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.ArgmaxOp):
            return
        emit, x, axis = Expansion(op, rewriter), op.x, op.axis.data
        shape, positions = Tensor.of(x).shape, Tensor.of(x).with_dtype(DType.I32)
        largest = emit(k.ReshapeOp(emit(k.MaxOp(x, [axis])), positions.with_size(axis, 1).shape))
        is_largest = emit(k.EqOp(x, emit(k.BroadcastOp(largest, shape))))
        found = emit(k.OrOp(is_largest, emit(k.NeOp(x, x))))
        never = emit(k.FullOp(positions, DType.I32.integers[-1]))
        emit.finish(k.MinOp(emit(k.WhereOp(found, emit(k.IotaOp(positions, axis)), never)), [axis]))


class AccumulateHalvesInF32(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        sums = isinstance(op, k.ReduceOp | k.MatmulOp | k.ScatterAddOp)
        if not sums or not op.type.dtype.is_half:
            return
        emit = Expansion(op, rewriter)
        wide = [emit(k.CastOp(x, DType.F32)) for x in op.operands if Tensor.of(x).dtype.is_half]
        if isinstance(op, k.ReduceOp):
            result = emit(type(op)(wide[0], op.axes.data))
        elif isinstance(op, k.ScatterAddOp):
            result = emit(k.ScatterAddOp(wide[0], op.index, wide[1]))
        else:
            result = emit(k.MatmulOp(*wide))
        emit.finish(k.CastOp(result, op.type.dtype))


class AccumulateLongScattersInF64(RewritePattern):
    """Updates are added one after another, so very many to one row would stall in F32."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.ScatterAddOp) or op.type.dtype is not DType.F32:
            return
        if Tensor.of(op.index).size > LONGEST_F32_SUM:
            emit = Expansion(op, rewriter)
            table, updates = (emit(k.CastOp(x, DType.F64)) for x in (op.table, op.updates))
            emit.finish(k.CastOp(emit(k.ScatterAddOp(table, op.index, updates)), DType.F32))


class ExpandSmallPowers(RewritePattern):
    """Squares and cubes as products, which are within an ulp or so and need no logarithm."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.PowOp) or op.type.dtype.is_half:
            return
        emit, x, power = Expansion(op, rewriter), op.lhs, k.number_of(op.rhs)
        if power == 1:
            rewriter.replace(op, [], [x])
        elif power == 2:
            emit.finish(k.MulOp(x, x))
        elif power == 3:
            emit.finish(k.MulOp(emit(k.MulOp(x, x)), x))


DECOMPOSITIONS = (
    FoldEmpty(),
    ExpandArgmax(),
    AccumulateHalvesInF32(),
    AccumulateLongScattersInF64(),
    ExpandSmallPowers(),
    WidenAlongAxis(),
    EXPAND_OVERLAP_ADD,
)
