"""Index checks: dropping those that cannot fail, and running the others early."""

from collections import defaultdict

from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.transforms.editing import FREE_OPS, VIEWS, copy_op, insert_operands, may_print
from kina.transforms.terms import Term, Terms


def is_below(index: SSAValue, limit: int) -> bool:
    """Whether every element of `index` is known to be in `[0, limit)`."""
    values = k.Tensor.of(index).dtype.integers
    if k.Tensor.of(index).size == 0 or (values.start == 0 and values.stop <= limit):
        return True
    maker = index.owner
    while isinstance(maker, VIEWS):
        maker = maker.x.owner
    match maker:
        case k.LiteralOp():
            return all(0 <= number < limit for number in maker.elements.numbers)
        case k.IotaOp():
            return maker.type.shape[maker.axis.data] <= min(limit, maker.type.dtype.integers.stop)
        case k.ArgsortOp():
            return k.Tensor.of(maker.x).shape[maker.axis.data] <= limit
        case k.CheckIndexOp():
            return maker.limit.data <= limit
        case _:
            return False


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
            views.append(view)
            row = view.x
        emit = Terms(loop, op.location, rewriter)
        if (rows := _all_rows(row, loop, emit)) is None:
            return
        emit.insert(check := k.CheckIndexOp(rows.value, op.limit.data))
        insert_operands(loop, len(loop.operands), [check.result])
        body = loop.body.block
        copies: dict[SSAValue, SSAValue] = {row: body.insert_arg(row.type, len(body.args))}
        rewriter.replace(op, [copy_op(view, copies) for view in views[::-1]], [copies[op.index]])


def _all_rows(row: SSAValue, loop: k.ScanOp, emit: Terms) -> Term | None:
    """Each iteration's `row`, stacked, if it is an item of `loop` or a fixed part of one."""
    if isinstance(row, BlockArgument):
        is_item = row.block is loop.body.block and row.index >= loop.carried.data
        return emit.term(loop.operands[row.index]) if is_item else None
    part = row.owner
    if not isinstance(part, k.SliceOp) or (start := k.number_of(part.start)) is None:
        return None
    whole, axis = _all_rows(part.x, loop, emit), part.axis.data
    return whole and whole.slice(axis + 1, int(start), part.type.shape[axis])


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
