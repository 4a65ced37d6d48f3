"""What attention and its gradient mean, in plain ops."""

import math
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.transforms.terms import Term, Terms, where


def _each_head(x: Term, scores: k.Tensor) -> Term:
    """`x` in the dtype of the scores, with a matrix for every head."""
    return x.cast(scores.dtype).broadcast((*scores.shape[:-2], *x.type.shape[-2:]))


def _across_keys(rows: Term, scores: k.Tensor) -> Term:
    return rows.spread([scores.rank - 1], scores.shape)


def score_arguments(op: k.ScoredOp, emit: Terms) -> list[Term]:
    """Those of the region `scores`, for all scores at once."""
    scores = op.score_type
    q, keys = (_each_head(emit.term(x), scores) for x in (op.q, op.k))
    counter = scores.with_dtype(k.position_dtype(scores.shape))
    positions = [emit(k.IotaOp(counter, scores.rank - back)) for back in (2, 1)]
    inputs = [emit.term(x).broadcast(scores.shape) for x in op.inputs]
    return [q @ keys.transpose(), *positions, *inputs]


def on_all_scores(region: Block, arguments: Sequence[Term]) -> list[Term]:
    """The ops of `region` on whole tensors."""
    emit, shape = arguments[0].emit, arguments[0].type.shape
    whole = dict[SSAValue, Term](zip(region.args, arguments, strict=True))
    for op in region.ops:
        if isinstance(op, k.FullOp):
            whole[op.result] = emit.full(op.type.with_shape(shape), op.number)
        elif isinstance(op, k.TensorOp):
            whole[op.result] = emit(op.rebuilt(whole[x].value for x in op.operands))
    return [whole[x] for x in k.yielded(region)]


def _exponentials(scores: Term, peak: Term) -> Term:
    return (scores - _across_keys(peak, scores.type)).apply(k.ExpOp)


def _weights(exponentials: Term, total: Term) -> Term:
    return exponentials * _across_keys(total.like(1) / total, exponentials.type)


def _attention(op: k.AttentionOp, emit: Terms) -> list[Term]:
    (scores,) = on_all_scores(op.scores.block, score_arguments(op, emit))
    keys = [scores.type.rank - 1]
    peak = emit(k.MaxOp(scores.value, keys)).apply(k.StopGradientOp)
    if op.zero_if_masked:
        peak = where(peak.equals(-math.inf), 0, peak)
    exponentials = _exponentials(scores, peak)
    total = exponentials.sum(keys)
    if op.zero_if_masked:
        total = where(total.equals(0), 1, total)
    weights = _weights(exponentials, total).cast(k.Tensor.of(op.result).dtype)
    return [weights @ _each_head(emit.term(op.v), weights.type), peak, total]


def _gradient(op: k.AttentionGradientOp, emit: Terms) -> list[Term]:
    wide = (_each_head(emit.term(x), op.score_type) for x in (*op.operands[:4], op.cotangent))
    q, keys, v, result, cotangent = wide
    arguments = score_arguments(op, emit)
    (scores,) = on_all_scores(op.scores.block, arguments)
    weights = _weights(_exponentials(scores, emit.term(op.peak)), emit.term(op.total))
    # The weighted mean of the weights' cotangents, which the result gives without a sum over keys.
    mean = _across_keys((cotangent * result).sum([result.type.rank - 1]), scores.type)
    of_scores = weights * (cotangent @ v.transpose() - mean)
    of_product, *of_inputs = on_all_scores(op.pullback.block, [*arguments, of_scores])
    parts = of_product @ keys, of_product.transpose() @ q, weights.transpose() @ cotangent
    pairs = zip((*parts, *of_inputs), op.results, strict=True)
    return [part.summed_to(k.Tensor.of(gradient)) for part, gradient in pairs]


def decomposition(op: k.ScoredOp, emit: Terms) -> list[SSAValue]:
    """Emits plain ops, and gives their values that equal the results of `op`."""
    if isinstance(op, k.AttentionOp):
        return [term.value for term in _attention(op, emit)]
    assert isinstance(op, k.AttentionGradientOp)
    return [term.value for term in _gradient(op, emit)]


class DecomposeAttention(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScoredOp, rewriter: PatternRewriter, /) -> None:
        rewriter.replace(op, [], decomposition(op, Terms(op, op.location)))
