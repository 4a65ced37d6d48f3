"""The batching rule of each op."""

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.symbolic import Size, less, product, typical
from kina.transforms.batching import control
from kina.transforms.batching.attention import batch_attention
from kina.transforms.batching.batcher import Batcher, Rule
from kina.transforms.terms import Term, where

_LEAST_SAVING = 8
_SHORTEST_WRITE = 4
"""Elements. Writing fewer takes no less time."""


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
    if not b.is_batched(op.lhs):
        return _times_shared(b, rhs.transpose(), lhs.transpose()).transpose()
    return lhs @ rhs


def _times_shared(b: Batcher, lhs: Term, rhs: Term) -> Term:
    """The matrices of all rows are stacked into one, so that `rhs` is read once."""
    _, *batch, m, inner = lhs.type.shape
    stacked = b.isolated(lhs).move_axis(0, len(batch)).reshape((*batch, b.size * m, inner))
    products = (stacked @ rhs).reshape((*batch, b.size, m, rhs.type.shape[-1]))
    return b.isolated(products.move_axis(len(batch), 0))


def _check_index(op: k.CheckIndexOp, b: Batcher) -> Term:
    check = k.CheckIndexOp(b.masked(b.copy(op.index)).value, op.limit.data)
    b.emit.insert(check)
    return b.emit.term(check.result)


def _flattened(table: Term, index: Term) -> tuple[Term, Term]:
    """The tables of all rows as one, and each row's index into that."""
    tables, length, *row = table.type.shape
    index = index.cast(k.index_dtype(tables * length))
    starts = index.emit(k.IotaOp(index.type, 0)) * length
    return table.reshape((tables * length, *row)), starts + index


def _read_rows(b: Batcher, table: Term, is_batched: bool, index: Term) -> Term:
    if is_batched:
        table, index = _flattened(table, index)
    rows = b.emit(k.GatherOp(table.value, index.value))
    return rows if is_batched else b.isolated(rows)


def _gather(op: k.GatherOp, b: Batcher) -> Term:
    table = b.copy(op.table)
    if b.is_batched(op.index):
        return _read_rows(b, table, b.is_batched(op.table), b.copy(op.index))
    if k.Tensor.of(op.index).rank == 0:
        return table.slice(1, b.copy(op.index).value, 1).reshape(b.shape(op.result))
    return _read_rows(b, table, True, b.batched(op.index))


def _scatter_add(op: k.ScatterAddOp, b: Batcher) -> Term:
    table, index = _flattened(b.batched(op.table), b.batched(op.index))
    total = b.emit(k.ScatterAddOp(table.value, index.value, b.batched(op.updates).value))
    return total.reshape(b.shape(op.result))


def _read_along(b: Batcher, x: Term, is_batched: bool, axis: int, index: Term) -> Term:
    """For each row, the positions of `x` along `axis` that its row of `index` lists."""
    table = x.move_axis(axis + is_batched, is_batched)
    return _read_rows(b, table, is_batched, index).move_axis(1, axis + 1)


def _count_from(first: Term, count: Size) -> Term:
    """For each row, `count` consecutive integers."""
    start = first.spread([1], (*first.type.shape, count))
    return start + first.emit(k.IotaOp(start.type, 1))


def _slice(op: k.SliceOp, b: Batcher) -> Term:
    axis, x, start = op.axis.data, b.copy(op.x), b.copy(op.start)
    size = op.type.shape[axis]
    if not b.is_batched(op.start):
        return x.slice(axis + 1, start.value, size)
    return _read_along(b, x, b.is_batched(op.x), axis, _count_from(start.cast(k.DType.I64), size))


def _writes_little_in_a_loop(op: k.UpdateSliceOp) -> bool:
    """Then a pass over the whole tensor is most of a step's time, and of what its gradient saves.

    Only the host runs a loop of small writes cheaply.
    """
    shapes = op.type.shape, k.Tensor.of(op.update).shape
    whole, written = (typical(product(shape[op.axis.data :])) for shape in shapes)
    loop = op.parent_op()
    while loop is not None and not isinstance(loop, k.ScanOp | k.WhileOp):
        loop = loop.parent_op()
    is_little = whole >= _LEAST_SAVING * max(written, _SHORTEST_WRITE)
    return is_little and loop is not None and op.type.placement is k.Placement.HOST


def _update_each_row(x: Term, axis: int, start: Term, update: Term) -> Term:
    """With the axes up to `axis` as one, the update is a slice for each position before `axis`."""
    outer, (length, *inner) = x.type.shape[:axis], x.type.shape[axis:]
    count = product(outer)
    starts = start.cast(k.DType.I64).spread(range(1, axis), outer).reshape((count,))
    starts += x.emit(k.IotaOp(starts.type, 0)) * length
    slices = update.reshape((count, *update.type.shape[axis:]))
    return x.reshape((count * length, *inner)).update_slices(starts, slices).reshape(x.type.shape)


def _update_slice(op: k.UpdateSliceOp, b: Batcher) -> Term:
    axis, x, start = op.axis.data, b.batched(op.x), b.copy(op.start)
    size = k.Tensor.of(op.update).shape[axis]
    if not b.is_batched(op.start):
        return x.update_slice(axis + 1, start.value, b.batched(op.update))
    if size == 0:
        return x
    if not less(0, size) or _writes_little_in_a_loop(op):  # an empty update has nothing to read
        return _update_each_row(x, axis + 1, start, b.batched(op.update))
    offsets = _count_from(-start.cast(k.DType.I64), op.type.shape[axis])
    nearest = offsets.apply(k.MaximumOp, 0).apply(k.MinimumOp, size - 1)
    moved = _read_along(b, b.copy(op.update), b.is_batched(op.update), axis, nearest)
    others = [other for other in range(1, x.type.rank) if other != axis + 1]
    return where(offsets.equals(nearest).spread(others, x.type.shape), moved, x)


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
    k.CheckIndexOp: _check_index,
    k.GatherOp: _gather,
    k.ScatterAddOp: _scatter_add,
    k.SliceOp: _slice,
    k.UpdateSliceOp: _update_slice,
    k.ScanOp: control.batch_scan,
    k.IfOp: control.batch_if,
    k.WhileOp: control.batch_while,
    k.CheckpointOp: control.batch_checkpoint,
    k.CustomJvpOp: control.batch_custom,
    k.CustomVjpOp: control.batch_custom,
}
