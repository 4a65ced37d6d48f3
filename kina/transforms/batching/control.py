"""The batching rules of the ops with regions.

Where rows part ways, all rows run the code together under a mask. The rows outside the mask check
no index, keep no loop going, and are cut off from every reverse derivative.
"""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.batching.batcher import Batcher, select
from kina.transforms.editing import FREE_OPS, captures, terminator
from kina.transforms.terms import Term

Values = Sequence[SSAValue]


def _region(b: Batcher, block: Block, models: Values) -> Block:
    """A copy of `block`. Each value that it yields is batched if its model is."""
    new = b.emit.new_block([b.type(argument) for argument in block.args])
    with b.emit.at(end := terminator(new)):
        end.operands = _matching(b, b.block(block, new.args), models)
    return new


def _matching(b: Batcher, values: Values, models: Values) -> list[SSAValue]:
    return [b.matching(value, model) for value, model in zip(values, models, strict=True)]


def _insert(b: Batcher, op: Operation) -> Values:
    b.emit.insert(op)
    return op.results


def _any(mask: Term) -> SSAValue:
    count = mask.cast(k.DType.I32)
    return mask.emit(k.MaxOp(count.value, [0])).apply(k.NeOp, 0).value


def batch_scan(op: k.ScanOp, b: Batcher) -> Values:
    """The loop's axis stays in front, so the two leading axes of an item or a stack swap."""

    def swapped(old: SSAValue, new: SSAValue) -> SSAValue:
        return b.emit.term(new).move_axis(0, 1).value if b.is_batched(old) else new

    carried = op.carried.data
    initial = _matching(b, op.initial, op.results[:carried])
    items = [swapped(item, b.copy(item).value) for item in op.items]
    body = _region(b, op.body.block, op.results)
    results = _insert(b, k.ScanOp(initial, items, body, op.length.data, op.reverse is not None))
    return [*results[:carried], *map(swapped, op.results[carried:], results[carried:])]


def batch_if(op: k.IfOp, b: Batcher) -> Values:
    condition = b.copy(op.condition)
    if not b.is_batched(op.condition):
        on_true, on_false = (_region(b, region.block, op.results) for region in op.regions)
        return _insert(b, k.IfOp(condition.value, on_true, on_false))
    trues = _branch(b, op.on_true.block, b.masked(condition))
    falses = _branch(b, op.on_false.block, b.masked(condition.apply(k.NotOp)))
    return [select(condition, *pair).value for pair in zip(trues, falses, strict=True)]


def _branch(b: Batcher, block: Block, mask: Term) -> list[Term]:
    """What `block` yields for the rows of `mask`. It is skipped if there are none."""
    if all(_is_plain(b, op) for op in list(block.ops)[:-1]):  # unguarded, it fuses with the rest
        return _masked_block(b.under(mask), block)
    ends = b.emit.or_zeros(
        _any(mask), lambda: [end.value for end in _masked_block(b.under(mask), block)]
    )
    return [b.emit.term(end) for end in ends]


def _is_plain(b: Batcher, op: Operation) -> bool:
    """Whether `op` is cheap, and harmless when no row reaches it."""
    return isinstance(op, FREE_OPS) or (isinstance(op, k.ElementwiseOp) and b.is_batched(op.result))


def _masked_block(b: Batcher, block: Block) -> list[Term]:
    for value in filter(b.is_batched, captures(block)):
        b.copies[value] = b.isolated(b.copy(value)).value
    return [b.batched(end) for end in b.block(block, ())]


def batch_while(op: k.WhileOp, b: Batcher) -> Values:
    initial, (goes_on,) = _matching(b, op.inputs, op.results), k.yielded(op.condition.block)
    if not b.is_batched(goes_on):
        condition = _region(b, op.condition.block, [goes_on])
        return _insert(b, k.WhileOp(initial, condition, _region(b, op.body.block, op.results)))

    def running(carry: Values) -> Term:
        b.block(op.condition.block, carry)
        return b.masked(b.copy(goes_on))

    # The rows that are still running are carried too. The others keep their last carry.
    initial.append(running(initial).value)
    condition, body = (b.emit.new_block([k.Tensor.of(x) for x in initial]) for _ in range(2))
    with b.emit.at(end := terminator(condition)):
        end.operands = [_any(b.emit.term(condition.args[-1]))]
    with b.emit.at(end := terminator(body)):
        *carry, mask = map(b.emit.term, body.args)
        step = b.under(mask, isolates=False)  # no reverse derivative goes through this loop
        stepped = map(step.batched, step.block(op.body.block, body.args[:-1]))
        following = [select(mask, *pair).value for pair in zip(stepped, carry, strict=True)]
        end.operands = [*following, running(following).value]
    return _insert(b, k.WhileOp(initial, condition, body))[:-1]


def batch_checkpoint(op: k.CheckpointOp, b: Batcher) -> Values:
    body = _region(b, op.body.block, op.results)
    return _insert(b, k.CheckpointOp(body, op.recomputes is not None))


def batch_custom(op: k.CustomOp, b: Batcher) -> Values:
    """The function and its rule are batched alike. A shared argument's gradients are summed."""
    body, old = _region(b, op.body.block, op.results), op.rule.block
    rule = b.emit.new_block([b.type(argument) for argument in old.args])
    with b.emit.at(end := terminator(rule)):
        arguments = [
            b.isolated(b.emit.term(new)).value if b.is_batched(argument) else new
            for argument, new in zip(old.args, rule.args, strict=True)
        ]
        derivatives = zip(b.block(old, arguments), op.derived, strict=True)
        end.operands = [_derivative(b, *pair).value for pair in derivatives]
    operands = [b.copy(operand).value for operand in op.operands]
    return _insert(b, op.of(operands, [body, rule], **op.parameters()))


def _derivative(b: Batcher, derivative: SSAValue, of: SSAValue) -> Term:
    if b.is_batched(of):
        return b.batched(derivative)
    if k.number_of(derivative) == 0:
        return b.copy(derivative)
    return _sum_of_rows(b, derivative)


def _sum_of_rows(b: Batcher, value: SSAValue) -> Term:
    product = value.owner
    if isinstance(product, k.MatmulOp) and product.type.rank == 2:
        # A sum of products is one deeper product, and no row's own is ever stored.
        m, inner = k.Tensor.of(product.lhs).shape
        lhs, rhs = (b.isolated(b.batched(operand)) for operand in product.operands)
        rows = b.size * inner
        return lhs.move_axis(0, 1).reshape((m, rows)) @ rhs.reshape((rows, product.type.shape[1]))
    return b.isolated(b.batched(value)).sum([0])
