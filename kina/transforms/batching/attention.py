"""The batching rule of attention and of its gradient: the rows are one more axis of heads."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.transforms.batching.batcher import Batcher


def batch_attention(op: k.ScoredOp, b: Batcher) -> Sequence[SSAValue]:
    def shared_if_possible(values: Sequence[SSAValue]) -> list[SSAValue]:
        # A gradient is one for each row, and rows that are masked out must add nothing to one.
        if isinstance(op, k.AttentionOp) and b.mask is None and not any(map(b.is_batched, values)):
            return [b.copy(x).reshape((1, *k.Tensor.of(x).shape)).value for x in values]
        return [b.batched(x).value for x in values]

    saved = op.operands[3 : len(op.operands) - len(op.inputs)]
    operands = [b.batched(op.q).value, *shared_if_possible([op.k, op.v])]
    operands += [x for operand in (*saved, *op.inputs) for x in shared_if_possible([operand])]
    batched = op.create(
        operands=operands,
        result_types=[b.type(result).ir for result in op.results],
        properties=dict(op.properties),
        regions=[region.clone() for region in op.regions],
    )
    b.emit.insert(batched)
    return batched.results
