"""Which attention the CPU's kernels take, and in what form."""

from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Attribute, Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import NestOp, View
from kina.symbolic import at_most, is_fixed
from kina.transforms.editing import may_be_long, terminator
from kina.transforms.plan.rewriting import allocate, insert_after

_LONGEST_ROW = 1024
"""Of a key or a value, which bounds the scratch."""
_FEW_SCORES = 1 << 12
"""Up to this many, the count of steps is what matters."""
_CACHED_SCORES = 1 << 15
"""Up to this many, storing the scores is cheaper than working them out twice."""
_FEW_KEYS = 32


def has_kernel(op: k.ScoredOp) -> bool:
    """Whether the kernels can run `op`, and would beat its plain products."""
    scores, widths = op.score_type, [k.Tensor.of(x).shape[-1] for x in (op.k, op.v)]
    if scores.dtype is not k.DType.F32 or not is_fixed(widths) or max(widths) > _LONGEST_ROW:
        return False
    if at_most(scores.size, _FEW_SCORES):
        return True
    if at_most(scores.shape[-1], max(_FEW_KEYS, max(widths) // 2)):
        return False  # the scores are no larger than the queries, and tiles would be mostly padding
    _, _, key_position, *_ = op.scores.block.args
    masks = (x for x in map(k.Tensor.of, op.inputs) if x.dtype is k.DType.Bool)
    has_whole_mask = any(mask.shape[-2:] == scores.shape[-2:] for mask in masks)
    may_skip = key_position.first_use is not None or has_whole_mask
    shares_keys = k.Tensor.of(op.k).shape[:-2] != scores.shape[:-2]
    return may_skip or shares_keys or not at_most(scores.size, _CACHED_SCORES)


class WidenGradients(RewritePattern):
    """Many tiles add to each gradient, so one whose type is too narrow is rounded afterwards."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.AttentionGradientOp) or op.placement is not k.Placement.HOST:
            return
        op.dq, op.dk, op.dv = (_summed_in(f32, op, view) for view in (op.dq, op.dk, op.dv))
        gradients, end = op.input_gradients, terminator(op.pullback.block)
        e = Builder.before(end)
        for n, view in enumerate(gradients):
            if any(not stride and may_be_long(size) for size, stride in view.axes):
                gradients[n] = _summed_in(f64, op, view)
                end.operands[1 + n] = e.convert("extf", end.operands[1 + n], f64)
        op.input_gradients = gradients


def _summed_in(wide: Attribute, op: Operation, gradient: View) -> View:
    """An axis whose stride is 0 is summed over."""
    if (element := plan.element_of(gradient.buffer)) == wide:
        return gradient
    stored = gradient.with_axes((size if stride else 1, stride) for size, stride in gradient.axes)
    sums, body = allocate(op, wide, stored.shape, gradient), Block(arg_types=[wide])
    body.add_op(plan.YieldOp(Builder.at_end(body).convert("truncf", body.args[0], element)))
    nest = NestOp.of([sums.squeezed()], [stored.squeezed()], body)
    insert_after(op, plan.KernelOp([nest], 0))
    return sums.with_axes(zip(gradient.shape, sums.strides, strict=True))
