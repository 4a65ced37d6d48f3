"""The batching rules of the ops that read or write at an index.

Where each row has its own tensor and its own index, there are two forms. The *flat* one joins the
tensors into one table. Its gradient costs only what is read or written, but the table must be
dense, and a mapped loop's item is not: its rows lie a whole stack apart. The other form keeps the
axes, and works on a tensor wherever it lies.
"""

from collections.abc import Callable

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.symbolic import Size, less, product, typical
from kina.transforms.batching.batcher import Batcher
from kina.transforms.editing import terminator
from kina.transforms.terms import Term, where

_LEAST_SAVING = 8
_SHORTEST_WRITE = 4
"""Elements. Writing fewer takes no less time."""
_LEAST_ROW_BYTES = {k.Placement.HOST: 1 << 10, k.Placement.DEVICE: 1 << 21}
"""A pass over a smaller row, among all the others, is quicker than a step or a launch for it."""


def batch_check_index(op: k.CheckIndexOp, b: Batcher) -> Term:
    check = k.CheckIndexOp(b.masked(b.copy(op.index)).value, op.limit.data)
    b.emit.insert(check)
    return b.emit.term(check.result)


def _flattened(table: Term, index: Term) -> tuple[Term, Term]:
    """The tables of all rows as one, and each row's index into that."""
    tables, length, *row = table.type.shape
    index = index.cast(k.index_dtype(tables * length))
    starts = index.emit(k.IotaOp(index.type, 0)) * length
    return table.reshape((tables * length, *row)), starts + index


def _lies_in_another(value: SSAValue) -> bool:
    """Whether it is a part or a transpose of a tensor, or an update of one, and so not dense."""
    while isinstance(owner := value.owner, k.ReshapeOp | k.UpdateSliceOp | k.ScatterAddOp):
        value = owner.operands[0]
    match owner:
        case Block() if isinstance(loop := owner.parent_op(), k.ScanOp):
            return owner.args.index(value) >= loop.carried.data
        case Block() if isinstance(rows := owner.parent_op(), k.MapOp):
            return _lies_in_another(rows.items[owner.args.index(value)])
        case k.GatherOp():
            return k.Tensor.of(owner.index).rank == 0
        case _:
            return isinstance(owner, k.SliceOp | k.TransposeOp)


def _read_along(b: Batcher, x: SSAValue, axis: int, index: Term) -> Term:
    """For each row, the positions of `x` along `axis` that its row of `index` lists."""
    table = b.copy(x)
    if not b.is_batched(x):
        rows = b.isolated(b.emit(k.GatherOp(table.move_axis(axis, 0).value, index.value)))
        return rows.move_axis(1, axis + 1)
    count = index.type.shape[1]
    shape = table.type.with_size(axis + 1, count).shape
    if not b.differentiated and (axis or _lies_in_another(x)):
        others = [other for other in range(1, len(shape)) if other != axis + 1]
        return b.emit(k.TakeAlongAxisOp(table.value, index.spread(others, shape).value, axis + 1))
    # Each position before `axis` is a table of its own, since moving that axis would copy them all.
    tables = product(shape[: axis + 1])
    index = index.spread(range(1, axis + 1), shape[: axis + 2]).reshape((tables, count))
    table, index = _flattened(table.reshape((tables, *table.type.shape[axis + 1 :])), index)
    return b.emit(k.GatherOp(table.value, index.value)).reshape(shape)


def batch_gather(op: k.GatherOp, b: Batcher) -> Term:
    table, indices = b.copy(op.table), k.Tensor.of(op.index)
    if not b.is_batched(op.table):
        return b.isolated(b.emit(k.GatherOp(table.value, b.copy(op.index).value)))
    if not b.is_batched(op.index) and indices.rank == 0:
        return table.slice(1, b.copy(op.index).value, 1).reshape(b.shape(op.result))
    if b.differentiated or not _lies_in_another(op.table):
        return b.emit(k.GatherOp(*(x.value for x in _flattened(table, b.batched(op.index)))))
    index = b.batched(op.index).reshape((b.size, indices.size))
    return _read_along(b, op.table, 0, index).reshape(b.shape(op.result))


def _count_from(first: Term, count: Size) -> Term:
    """For each row, `count` consecutive integers."""
    start = first.spread([1], (*first.type.shape, count))
    return start + first.emit(k.IotaOp(start.type, 1))


def batch_slice(op: k.SliceOp, b: Batcher) -> Term:
    axis, start = op.axis.data, b.copy(op.start)
    size = op.type.shape[axis]
    if not b.is_batched(op.start):
        return b.copy(op.x).slice(axis + 1, start.value, size)
    return _read_along(b, op.x, axis, _count_from(start.cast(k.DType.I64), size))


def _row_by_row(b: Batcher, op: k.TensorOp, write: Callable[..., Term]) -> Term:
    """A loop that carries the first operand, and replaces each row by `write` of its operands."""
    whole, *items = (b.batched(operand) for operand in op.operands)
    numbers = b.emit(k.IotaOp(k.Tensor(k.DType.I64, (b.size,), op.type.placement), 0))
    items.insert(0, numbers)
    body = b.emit.new_block([whole.type, *(item.type.without([0]) for item in items)])
    old, number, *operands = map(b.emit.term, body.args)
    with b.emit.at(end := terminator(body)):
        row = write(old.slice(0, number.value, 1).reshape(op.type.shape), *operands)
        end.operands = [old.update_slice(0, number.value, row.reshape((1, *op.type.shape))).value]
    b.emit.insert(loop := k.ScanOp([whole.value], [item.value for item in items], body, b.size))
    return b.emit.term(loop.results[0])


def _writes_little(op: k.UpdateSliceOp | k.ScatterAddOp, axis: int = 0) -> bool:
    """Counted from `axis` on."""
    shapes = op.type.shape, k.Tensor.of(op.operands[2]).shape
    whole, written = (typical(product(shape[axis:])) for shape in shapes)
    return whole >= _LEAST_SAVING * max(written, _SHORTEST_WRITE)


def _repays_a_loop(op: k.UpdateSliceOp | k.ScatterAddOp, b: Batcher) -> bool:
    is_large = typical(op.type.size) * op.type.dtype.itemsize >= _LEAST_ROW_BYTES[op.type.placement]
    return not b.differentiated and is_large and _writes_little(op)


def batch_scatter_add(op: k.ScatterAddOp, b: Batcher) -> Term:
    if _lies_in_another(op.table) and _repays_a_loop(op, b):
        return _row_by_row(b, op, lambda *xs: b.emit(k.ScatterAddOp(*(x.value for x in xs))))
    table, index = _flattened(b.batched(op.table), b.batched(op.index))
    total = b.emit(k.ScatterAddOp(table.value, index.value, b.batched(op.updates).value))
    return total.reshape(b.shape(op.result))


def _writes_little_in_a_loop(op: k.UpdateSliceOp) -> bool:
    """Then a pass over the whole tensor is most of a step's time, and of what its gradient saves.

    Only the host runs a loop of small writes cheaply.
    """
    loop = op.parent_op()
    while loop is not None and not isinstance(loop, k.ScanOp | k.WhileOp):
        loop = loop.parent_op()
    is_little = _writes_little(op, op.axis.data)
    return is_little and loop is not None and op.type.placement is k.Placement.HOST


def _update_flat(x: Term, axis: int, start: Term, update: Term) -> Term:
    """With the axes up to `axis` as one, the update is a slice for each position before `axis`."""
    outer, (length, *inner) = x.type.shape[:axis], x.type.shape[axis:]
    count = product(outer)
    starts = start.cast(k.DType.I64).spread(range(1, axis), outer).reshape((count,))
    starts += x.emit(k.IotaOp(starts.type, 0)) * length
    slices = update.reshape((count, *update.type.shape[axis:]))
    return x.reshape((count * length, *inner)).update_slices(starts, slices).reshape(x.type.shape)


def batch_update_slice(op: k.UpdateSliceOp, b: Batcher) -> Term:
    axis, start = op.axis.data, b.copy(op.start)
    size = k.Tensor.of(op.update).shape[axis]
    if b.is_batched(op.start) and size != 0 and _repays_a_loop(op, b):
        return _row_by_row(b, op, lambda *xs: xs[0].update_slice(axis, xs[1].value, xs[2]))
    x = b.batched(op.x)
    if not b.is_batched(op.start):
        return x.update_slice(axis + 1, start.value, b.batched(op.update))
    if size == 0:
        return x
    if not less(0, size) or _writes_little_in_a_loop(op):  # an empty update has nothing to read
        return _update_flat(x, axis + 1, start, b.batched(op.update))
    offsets = _count_from(-start.cast(k.DType.I64), op.type.shape[axis])
    nearest = offsets.apply(k.MaximumOp, 0).apply(k.MinimumOp, size - 1)
    moved = _read_along(b, op.update, axis, nearest)
    others = [other for other in range(1, x.type.rank) if other != axis + 1]
    return where(offsets.equals(nearest).spread(others, x.type.shape), moved, x)
