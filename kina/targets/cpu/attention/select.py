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
"""With longer queries or values the scores are the small part, and plain products do better."""


def has_kernel(op: k.ScoredOp) -> bool:
    widths = (k.Tensor.of(x).shape[-1] for x in (op.k, op.v))
    countable = max(op.score_type.shape[-2:]) in k.DType.I32.integers
    return op.score_type.dtype is k.DType.F32 and countable and max(widths) <= _LONGEST_ROW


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
