"""The plan's ops for the composites of attention and of its gradient."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Region

from kina.dialects import plan
from kina.dialects.plan import View
from kina.transforms.editing import terminator
from kina.transforms.plan.bufferize.buffers import Buffers
from kina.transforms.to_linalg.marks import Composite


def _regions(call: func.CallOp, composite: Composite) -> list[Region]:
    regions = [function.body.clone() for function in composite.regions(call)]
    for block in (region.block for region in regions):
        end = terminator(block)
        block.add_op(plan.YieldOp(*end.operands))
        block.erase_op(end)
    return regions


def _like_scores(views: Sequence[View], q: View, k: View) -> list[View]:
    shape = (*q.shape[:-1], k.shape[-2])
    return [view.with_axes(zip(shape, view.strides, strict=True)) for view in views]


def attention(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    q, k, v, *inputs = buffers.operands_of(call)
    results = [buffers.like(result) for result in call.results]
    groups = q, k, v, _like_scores(inputs, q, k), *results
    op = buffers.emit(plan.AttentionOp.on(*groups, regions=_regions(call, composite)))
    op.properties |= composite.flags("zero_if_masked")
    return results


def gradient(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    q, k, v, result, peak, total, cotangent, *inputs = buffers.operands_of(call)
    dq, dk, dv, *others = gradients = [buffers.like(result) for result in call.results]
    reads = q, k, v, result, peak, total, cotangent, _like_scores(inputs, q, k)
    writes = dq, dk, dv, _like_scores(others, q, k)
    buffers.emit(plan.AttentionGradientOp.on(*reads, *writes, regions=_regions(call, composite)))
    return gradients
