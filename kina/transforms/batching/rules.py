"""The batching rule of each op."""

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.symbolic import typical
from kina.transforms.batching import control, indexing
from kina.transforms.batching.attention import batch_attention
from kina.transforms.batching.batcher import Batcher, Rule
from kina.transforms.terms import Term


def _on_every_row(op: k.TensorOp, b: Batcher) -> Term:
    """The same op on batched operands, with any axis that it names one further on."""
    parameters = op.parameters()
    if "axis" in parameters:
        parameters["axis"] += 1
    if "axes" in parameters:
        parameters["axes"] = [axis + 1 for axis in parameters["axes"]]
    return b.emit(op.rebuilt([b.batched(operand).value for operand in op.operands], **parameters))


def _broadcast(op: k.BroadcastOp, b: Batcher) -> Term:
    x = k.Tensor.of(op.x)
    padded = (b.size, *[1] * (op.type.rank - x.rank), *x.shape)
    return b.copy(op.x).reshape(padded).broadcast(b.shape(op.result))


def _transpose(op: k.TransposeOp, b: Batcher) -> Term:
    return b.copy(op.x).transpose([0, *(axis + 1 for axis in op.permutation.data)])


def _matmul(op: k.MatmulOp, b: Batcher) -> Term:
    lhs, rhs = b.copy(op.lhs), b.copy(op.rhs)
    if not b.is_batched(op.rhs):
        return _times_shared(b, lhs, rhs)
    m, n = op.type.shape[-2:]
    # Stacking right operands transposes them, which only a larger left one repays.
    if not b.is_batched(op.lhs) and typical(m) >= typical(n):
        return _times_shared(b, rhs.transpose(), lhs.transpose()).transpose()
    return b.batched(op.lhs) @ rhs


def _times_shared(b: Batcher, lhs: Term, rhs: Term) -> Term:
    """The matrices of all rows are stacked into one, so that `rhs` is read once."""
    _, *batch, m, inner = lhs.type.shape
    stacked = b.isolated(lhs).move_axis(0, len(batch)).reshape((*batch, b.size * m, inner))
    products = (stacked @ rhs).reshape((*batch, b.size, m, rhs.type.shape[-1]))
    return b.isolated(products.move_axis(len(batch), 0))


_ELEMENTWISE = [op for op in k.Kina.operations if issubclass(op, k.ElementwiseOp)]
_ALONG_AXES = [
    *(k.SumOp, k.MaxOp, k.MinOp, k.ArgmaxOp, k.ConcatOp, k.TakeAlongAxisOp),
    *(op for op in k.Kina.operations if issubclass(op, k.AxisOp)),
]

RULES: dict[type[Operation], Rule] = {
    **dict.fromkeys((*_ELEMENTWISE, k.ToOp, *_ALONG_AXES), _on_every_row),
    k.BroadcastOp: _broadcast,
    k.ReshapeOp: lambda op, b: b.copy(op.x).reshape(b.shape(op.result)),
    k.TransposeOp: _transpose,
    k.MatmulOp: _matmul,
    k.AttentionOp: batch_attention,
    k.AttentionGradientOp: batch_attention,
    k.CheckIndexOp: indexing.batch_check_index,
    k.GatherOp: indexing.batch_gather,
    k.ScatterAddOp: indexing.batch_scatter_add,
    k.SliceOp: indexing.batch_slice,
    k.UpdateSliceOp: indexing.batch_update_slice,
    k.ScanOp: control.batch_scan,
    k.IfOp: control.batch_if,
    k.WhileOp: control.batch_while,
    k.CheckpointOp: control.batch_checkpoint,
    k.CustomJvpOp: control.batch_custom,
    k.CustomVjpOp: control.batch_custom,
}
