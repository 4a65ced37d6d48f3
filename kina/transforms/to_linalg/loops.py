"""The lowering of the ops that become `scf` loops and branches."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.dialects.builder import INDEX
from kina.dialects.kina import Tensor
from kina.symbolic import Size
from kina.transforms.editing import inline_region, terminator
from kina.transforms.to_linalg import scalars
from kina.transforms.to_linalg.builder import LinalgBuilder, identity, lowered, window
from kina.transforms.to_linalg.marks import mark_shapes


def _row_of(type: Tensor) -> Tensor:
    return type.without([0])


def _for(b: LinalgBuilder, iterations: Size, initial: Sequence[SSAValue], body: Block) -> Operation:
    bounds = (b.index(each) for each in (0, iterations, 1))
    types = body.arg_types[1:]
    operands = [*(b.constant(n) if isinstance(n, int) else n for n in bounds), *initial]
    return b.add(scf.ForOp.create(operands=operands, result_types=types, regions=[Region(body)]))


def lower_scan(b: LinalgBuilder, op: k.ScanOp) -> Sequence[SSAValue]:
    """Stacks are carried too, and each iteration inserts its row."""
    carried, length, old = op.carried.data, op.length.data, op.body.block
    types = [Tensor.of(result) for result in op.results]
    stacks = [b.empty(type) for type in types[carried:]]
    if length == 0:
        return [*op.initial, *stacks]
    body = Block([end := scf.YieldOp()], arg_types=[INDEX, *map(lowered, types)])
    iteration, *state = body.args
    inner = b.inserting(lambda new: body.insert_op_before(new, end))
    row = inner("subi", b.index(length - 1), iteration) if op.reverse else iteration
    rows = [
        inner.extract(item, window(Tensor.of(item), 0, row, 1), _row_of(Tensor.of(item)))
        for item in op.items
    ]
    results = inline_region(old, end, [*state[:carried], *rows])
    filled = [
        inner.insert(value, stack, window(type, 0, row, 1), type)
        for value, stack, type in zip(
            results[carried:], state[carried:], types[carried:], strict=True
        )
    ]
    end.operands = [*results[:carried], *filled]
    return _for(b, length, [*op.initial, *stacks], body).results


def lower_if(b: LinalgBuilder, op: k.IfOp) -> Sequence[SSAValue]:
    type = Tensor.of(op.condition)
    condition = scalars.widen(b, b.element(op.condition, type), type.dtype)
    branches = [region.detach_block(0) for region in op.regions]
    for branch in branches:
        Rewriter.replace_op(terminator(branch), scf.YieldOp(*k.yielded(branch)))
    types = [lowered(Tensor.of(result)) for result in op.results]
    branch = b.add(scf.IfOp(condition, types, Region(branches[0]), Region(branches[1])))
    mark_shapes(branch, op.result_types)
    return branch.results


def lower_while(b: LinalgBuilder, op: k.WhileOp) -> Sequence[SSAValue]:
    types = [lowered(Tensor.of(result)) for result in op.results]
    before, after = blocks = [region.detach_block(0) for region in op.regions]
    (goes_on,) = k.yielded(before)
    # The regions are lowered first, so the condition may have either form of its type by now.
    on_device = Tensor(k.DType.Bool, (), k.Placement.DEVICE)
    is_on_device = goes_on.type in (on_device.ir, lowered(on_device))
    type = on_device if is_on_device else Tensor(k.DType.Bool, ())

    before.erase_op(terminator(before))
    test = b.inserting(before.add_op)
    condition = scalars.widen(test, test.element(goes_on, type), k.DType.Bool)
    test.add(scf.ConditionOp(condition, *before.args))
    Rewriter.replace_op(terminator(after), scf.YieldOp(*k.yielded(after)))
    for block in blocks:
        for argument, new_type in zip(block.args, types, strict=True):
            Rewriter.replace_value_with_new_type(argument, new_type)
    return b.add(scf.WhileOp(op.inputs, types, Region(before), Region(after))).results


def lower_scatter_add(b: LinalgBuilder, op: k.ScatterAddOp) -> Sequence[SSAValue]:
    """One row at a time and in order, which makes repeated indices add up the same on every run."""
    table, row = op.type, _row_of(op.type)
    if not (count := Tensor.of(op.index).size):
        return [op.table]
    index_type = Tensor.of(op.index).with_shape([count])
    updates_type = table.with_shape((count, *row.shape))
    indices, updates = b.reshape(op.index, index_type), b.reshape(op.updates, updates_type)

    body = Block(arg_types=[INDEX, lowered(table)])
    inner, (iteration, current) = b.inserting(body.add_op), body.args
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
