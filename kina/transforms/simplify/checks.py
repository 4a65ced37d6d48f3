"""Index checks: dropping those that cannot fail, and running the others early."""

from collections import defaultdict

from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.symbolic import Size, at_most, less, typical
from kina.transforms.editing import FREE_OPS, VIEWS, block_of, copy_op, insert_operands, may_print
from kina.transforms.terms import Term, Terms

_ON_ROWS = (k.ElementwiseOp, k.ReshapeOp)
_DEEPEST_INDEX = 6
"""The most ops in a row that are taken out of a loop for the sake of a check."""
_MOST_COMPUTED_INDICES = 1 << 20
"""They are stored for all iterations at once."""


def is_below(index: SSAValue, limit: Size) -> bool:
    """Whether every element of `index` is known to be in `[0, limit)`."""
    values = k.Tensor.of(index).dtype.integers
    if k.Tensor.of(index).size == 0 or (values.start == 0 and at_most(values.stop, limit)):
        return True
    maker = index.owner
    while isinstance(maker, VIEWS):
        maker = maker.x.owner
    match maker:
        case k.LiteralOp():
            return all(n >= 0 and less(int(n), limit) for n in maker.elements.numbers)
        case k.SizeOp():
            size = maker.size.data
            return at_most(0, size) and less(size, limit) and _holds(maker.type.dtype, size + 1)
        case k.IotaOp():
            count = maker.type.shape[maker.axis.data]
            return at_most(count, limit) and _holds(maker.type.dtype, count)
        case k.ArgsortOp():
            return at_most(k.Tensor.of(maker.x).shape[maker.axis.data], limit)
        case k.CheckIndexOp():
            return at_most(maker.limit.data, limit)
        case _:
            return False


def _holds(dtype: k.DType, count: Size) -> bool:
    """Whether no position below `count` wraps. Every size is an I64."""
    return dtype is k.DType.I64 or at_most(count, dtype.integers.stop)


class DropProvenCheck(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.CheckIndexOp, rewriter: PatternRewriter, /) -> None:
        if is_below(op.index, op.limit.data):
            rewriter.replace(op, [], [op.index])


class CheckRowsBeforeLoop(RewritePattern):
    """A check of each iteration's row is one check of all rows, before any carry is updated."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.CheckIndexOp, rewriter: PatternRewriter, /) -> None:
        loop, row = op.parent_op(), op.index
        if not isinstance(loop, k.ScanOp) or k.Tensor.of(row).size == 0 or may_print(loop):
            return
        views: list[k.TensorOp] = []  # these keep every element, so they can follow the check
        while isinstance(view := row.owner, k.ReshapeOp | k.TransposeOp | k.BroadcastOp):
            if isinstance(view, k.BroadcastOp) and not less(0, view.type.size):
                return  # a broadcast to no elements would check none
            views.append(view)
            row = view.x
        if block_of(row) is not loop.body.block or not _is_known_ahead(row, loop, _DEEPEST_INDEX):
            return
        emit = Terms(loop, op.location, rewriter)
        rows = _all_rows(row, loop, emit)
        emit.insert(check := k.CheckIndexOp(rows.value, op.limit.data))
        insert_operands(loop, len(loop.operands), [check.result])
        body = loop.body.block
        copies: dict[SSAValue, SSAValue] = {row: body.insert_arg(row.type, len(body.args))}
        rewriter.replace(op, [copy_op(view, copies) for view in views[::-1]], [copies[op.index]])


def _is_known_ahead(row: SSAValue, loop: k.ScanOp, depth: int) -> bool:
    """Whether `row` needs no carry of `loop`: only parts of its items, and integer arithmetic."""
    op = row.owner
    if block_of(row) is not loop.body.block or isinstance(op, k.FullOp | k.SizeOp):
        return True
    if isinstance(row, BlockArgument):
        return row.index >= loop.carried.data
    tensor = k.Tensor.of(row)
    is_part = isinstance(op, k.SliceOp) and k.size_in(op.start) is not None
    is_small = typical(tensor.size * loop.length.data) <= _MOST_COMPUTED_INDICES
    if depth and (is_part or (isinstance(op, _ON_ROWS) and is_small and not tensor.dtype.is_float)):
        assert isinstance(op, Operation)
        return all(_is_known_ahead(x, loop, depth - 1) for x in op.operands)
    return False


def _all_rows(row: SSAValue, loop: k.ScanOp, emit: Terms) -> Term:
    """Each iteration's `row`, stacked."""
    op, stack = row.owner, k.Tensor.of(row).stacked(loop.length.data)
    if isinstance(op, k.FullOp | k.SizeOp):
        return emit(op.rebuilt((), tensor=stack))
    if block_of(row) is not loop.body.block:
        return emit.term(row).broadcast(stack.shape)
    if isinstance(row, BlockArgument):
        return emit.term(loop.operands[row.index])
    if isinstance(op, k.SliceOp):
        axis, start = op.axis.data, k.size_in(op.start) or 0
        return _all_rows(op.x, loop, emit).slice(axis + 1, start, op.type.shape[axis])
    if isinstance(op, k.ReshapeOp):
        return _all_rows(op.x, loop, emit).reshape(stack.shape)
    assert isinstance(op, k.ElementwiseOp)
    operands = [_all_rows(x, loop, emit).value for x in op.operands]
    return emit(op.create(operands=operands, result_types=[stack.ir]))


PATTERNS = (DropProvenCheck(), CheckRowsBeforeLoop())

_CHEAP = (k.ElementwiseOp, k.ConcatOp, k.GatherOp, k.TakeAlongAxisOp, *FREE_OPS)


def _is_cheap_integer_work(op: Operation) -> bool:
    return isinstance(op, _CHEAP) and not op.type.dtype.is_float


def move_checks_early(block: Block) -> None:
    """Put each check, and the cheap work that feeds it, right after the last op that it needs."""
    ops = list(block.ops)
    movable: set[Operation] = set()
    feeding: set[Operation | Block] = set()
    for op in reversed(ops):
        for region in op.regions:
            move_checks_early(region.block)
        if isinstance(op, k.CheckIndexOp) or (op in feeding and _is_cheap_integer_work(op)):
            movable.add(op)
            feeding.update(operand.owner for operand in op.operands)
    if not movable:
        return

    # The first position at which the results of each op exist, counted in the old order.
    ready: dict[Operation | Block, int] = {}
    arrivals = defaultdict[int, list[Operation]](list)
    after_print = 0  # what was printed before a failure is what explains it
    for position, op in enumerate(ops):
        if op in movable:
            ready[op] = max([after_print, *(ready.get(x.owner, 0) for x in op.operands)])
            arrivals[ready[op]].append(op)
            op.detach()
        else:
            ready[op] = position + 1
            after_print = position + 1 if may_print(op) else after_print
    for position, group in arrivals.items():
        if position:
            block.insert_ops_after(group, ops[position - 1])
        else:
            block.insert_ops_before(group, next(iter(block.ops)))
