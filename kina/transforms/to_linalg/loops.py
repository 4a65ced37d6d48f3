"""The lowering of the ops that become `scf` loops and branches."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue

from kina.dialects import kina as k
from kina.dialects.builder import INDEX
from kina.dialects.kina import Tensor
from kina.transforms.to_linalg import scalars
from kina.transforms.to_linalg.builder import LinalgBuilder, identity, lowered, window


def _row_of(type: Tensor) -> Tensor:
    return type.without([0])


def _for(b: LinalgBuilder, iterations: int, initial: Sequence[SSAValue], body: Block) -> Operation:
    start, stop, step = b.constant(0), b.constant(iterations), b.constant(1)
    types = body.arg_types[1:]
    operands = [start, stop, step, *initial]
    return b.add(scf.ForOp.create(operands=operands, result_types=types, regions=[Region(body)]))


def _take_ops(source: Block, target: Block) -> Sequence[SSAValue]:
    """Moves the ops of a region to the end of `target`, and gives the values that it yielded."""
    results = list(k.yielded(source))
    *ops, terminator = source.ops
    source.erase_op(terminator)
    for op in ops:
        op.detach()
        target.add_op(op)
    return results


def lower_scan(b: LinalgBuilder, op: k.ScanOp) -> Sequence[SSAValue]:
    """Stacks are carried too, and each iteration inserts its row."""
    carried, length, old = op.carried.data, op.length.data, op.body.block
    types = [Tensor.of(result) for result in op.results]
    stacks = [b.empty(type) for type in types[carried:]]
    if length == 0:
        return [*op.initial, *stacks]
    body = Block(arg_types=[INDEX, *map(lowered, types)])
    inner, (iteration, *state) = LinalgBuilder(op, body.add_op), body.args
    row = inner("subi", length - 1, iteration) if op.reverse else iteration
    rows = [
        inner.extract(item, window(Tensor.of(item), 0, row, 1), _row_of(Tensor.of(item)))
        for item in op.items
    ]
    for argument, value in zip(old.args, [*state[:carried], *rows], strict=True):
        argument.replace_all_uses_with(value)
    results = _take_ops(old, body)
    filled = [
        inner.insert(value, stack, window(type, 0, row, 1), type)
        for value, stack, type in zip(
            results[carried:], state[carried:], types[carried:], strict=True
        )
    ]
    inner.add(scf.YieldOp(*results[:carried], *filled))
    return _for(b, length, [*op.initial, *stacks], body).results


def lower_if(b: LinalgBuilder, op: k.IfOp) -> Sequence[SSAValue]:
    type = Tensor.of(op.condition)
    condition = scalars.widen(b, b.element(op.condition, type), type.dtype)
    branches = [Block(), Block()]
    for region, branch in zip(op.regions, branches, strict=True):
        branch.add_op(scf.YieldOp(*_take_ops(region.block, branch)))
    types = [lowered(Tensor.of(result)) for result in op.results]
    return b.add(scf.IfOp(condition, types, Region(branches[0]), Region(branches[1]))).results


def lower_scatter_add(b: LinalgBuilder, op: k.ScatterAddOp) -> Sequence[SSAValue]:
    """One row at a time and in order, which makes repeated indices add up the same on every run."""
    table, row = op.type, _row_of(op.type)
    if not (count := Tensor.of(op.index).size):
        return [op.table]
    index_type = Tensor.of(op.index).with_shape([count])
    updates_type = table.with_shape((count, *row.shape))
    indices, updates = b.reshape(op.index, index_type), b.reshape(op.updates, updates_type)

    body = Block(arg_types=[INDEX, lowered(table)])
    inner, (iteration, current) = LinalgBuilder(op, body.add_op), body.args
    index = scalars.as_index(
        inner, inner.element(indices, index_type, [iteration]), index_type.dtype
    )
    place = window(table, 0, index, 1)
    terms = [
        inner.extract(current, place, row),
        inner.extract(updates, window(updates_type, 0, iteration, 1), row),
    ]
    total = inner.map(
        row,
        [(term, row, identity(row.rank)) for term in terms],
        lambda e, xs: scalars.add(e, xs[0], xs[1]),
    )
    inner.add(scf.YieldOp(inner.insert(total, current, place, table)))
    return _for(b, count, [op.table], body).results
