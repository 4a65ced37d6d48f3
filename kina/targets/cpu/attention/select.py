"""Which attention the CPU's kernels take, and in what form."""

from xdsl.dialects.builtin import f32
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import NestOp, View
from kina.transforms.plan.rewriting import allocate, insert_after

_LONGEST_ROW = 1024
"""Of a key or a value, which bounds the scratch."""
_FEW_SCORES = 1 << 12
"""Up to this many, the count of steps is what matters."""
_CACHED_SCORES = 1 << 20
"""Up to this many, storing the scores is cheaper than working them out twice."""
_FEW_KEYS = 32


def has_kernel(op: k.ScoredOp) -> bool:
    """Whether the kernels can run `op`, and would beat its plain products."""
    scores, width = op.score_type, max(k.Tensor.of(x).shape[-1] for x in (op.k, op.v))
    countable = max(scores.shape[-2:]) in k.DType.I32.integers
    if scores.dtype is not k.DType.F32 or not countable or width > _LONGEST_ROW:
        return False
    if scores.size <= _FEW_SCORES:
        return True
    if scores.shape[-1] <= max(_FEW_KEYS, width // 2):
        return False  # the scores are no larger than the queries, and tiles would be mostly padding
    _, _, key_position, *_ = op.scores.block.args
    masks = (x for x in map(k.Tensor.of, op.inputs) if x.dtype is k.DType.Bool)
    has_whole_mask = any(mask.shape[-2:] == scores.shape[-2:] for mask in masks)
    may_skip = key_position.first_use is not None or has_whole_mask
    shares_keys = k.Tensor.of(op.k).shape[:-2] != scores.shape[:-2]
    return may_skip or shares_keys or scores.size > _CACHED_SCORES


class SumGradientsInF32(RewritePattern):
    """Many tiles add to each gradient, so one of a half type is rounded afterwards."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, plan.AttentionGradientOp) and op.placement is k.Placement.HOST:
            op.dq, op.dk, op.dv = (_in_f32(op, view) for view in (op.dq, op.dk, op.dv))


def _in_f32(op: Operation, gradient: View) -> View:
    if (element := plan.element_of(gradient.buffer)) == f32:
        return gradient
    sums, body = allocate(op, f32, gradient.shape, gradient), Block(arg_types=[f32])
    body.add_op(plan.YieldOp(Builder.at_end(body).convert("truncf", body.args[0], element)))
    nest = NestOp.of([sums.squeezed()], [gradient.squeezed()], body)
    insert_after(op, plan.KernelOp([nest], 0))
    return sums
