"""Makes a scatter into a large table cost what its updates do, and not what the table does.

The rows that are named are gathered, worked on, and written back one after another. That loop is
cheap only where the host runs it, which is why these patterns are the CPU's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement, Tensor
from kina.symbolic import at_most, typical
from kina.transforms.editing import (
    apply_patterns,
    insert_operands,
    insert_results,
    may_be_long,
    terminator,
)
from kina.transforms.terms import Term, Terms, where

_LEAST_ROWS_PER_UPDATE = 8
_LEAST_TABLE = 4096
"""Elements. A smaller table is as quickly done whole."""
_FEW_UPDATES = 64
"""What a run-time number of updates to a table of a fixed height is taken to be."""


def _is_sparse(op: k.ScatterAddOp | k.GatherOp) -> bool:
    table, count = Tensor.of(op.table), Tensor.of(op.index).size
    # Taking a dense scatter for a sparse one costs a constant factor, and the reverse any factor.
    height, updates = table.shape[0], typical(count)
    if isinstance(height, int) and not isinstance(count, int):
        updates = min(updates, _FEW_UPDATES)
    is_tall = typical(height) >= _LEAST_ROWS_PER_UPDATE * updates
    is_large = typical(table.size) >= _LEAST_TABLE and is_tall
    return is_large and count != 0 and table.placement is Placement.HOST


def _gather(table: Term, indices: Term) -> Term:
    return table.emit(k.GatherOp(table.value, indices.value))


def _set_rows(table: Term, indices: Term, rows: Term) -> Term:
    """`table`, with each of `rows` in the place that `indices` names. The last one stays."""
    count, *row = rows.type.shape
    return table.update_slices(indices, rows.reshape((count, 1, *row)))


class _Updates(NamedTuple):
    """Those of one scatter, as a list."""

    indices: Term
    rows: Term
    groups: Term
    """For each update, a position in the list that all updates of its row agree on."""

    @staticmethod
    def of(op: k.ScatterAddOp, emit: Terms) -> "_Updates":
        count, (height, *row) = Tensor.of(op.index).size, op.type.shape
        indices, rows = emit.term(op.index).reshape((count,)), emit.term(op.updates)
        numbers = Tensor(k.index_dtype(count), (count,))
        positions = emit(k.IotaOp(numbers, 0))
        if at_most(count * count, height):
            square = (count, count)
            same = indices.broadcast(square).equals(indices.spread([1], square))
            groups = emit(k.MinOp(where(same, positions.broadcast(square), count).value, [1]))
        else:
            blank = emit.full(numbers.with_shape([height]), 0)
            groups = _gather(_set_rows(blank, indices, positions), indices)
        return _Updates(indices, rows.reshape((count, *row)), groups)

    def added_to(self, start: Term) -> Term:
        """For each update, its row of `start` plus all the updates of the same row, in order."""
        sums = start.emit(k.ScatterAddOp(start.value, self.groups.value, self.rows.value))
        return _gather(sums, self.groups)


def _uniform(value: SSAValue) -> SSAValue | float | None:
    """The one element of which `value` is a broadcast."""
    if isinstance(maker := value.owner, k.BroadcastOp) and Tensor.of(maker.x).size == 1:
        return maker.x
    return k.number_of(value)


def _unscaled(value: SSAValue) -> tuple[SSAValue, list[k.UniformOp]]:
    """What `value` is a multiple of, and the ops that scale it and serve nothing else."""
    scalings: list[k.UniformOp] = []
    while value.has_one_use() and isinstance(op := value.owner, k.MulOp | k.DivOp | k.NegOp):
        varying = [operand for operand in op.operands if _uniform(operand) is None]
        if len(varying) != 1:
            break
        scalings.insert(0, op)
        (value,) = varying
    return value, scalings


def _sparse_source(value: SSAValue) -> tuple[k.ScatterAddOp, list[k.UniformOp]] | None:
    """The scatter into zeros that `value` is a multiple of, and the ops that scale it."""
    source, scalings = _unscaled(value)
    if source.has_one_use() and isinstance(op := source.owner, k.ScatterAddOp) and _is_sparse(op):
        return (op, scalings) if k.number_of(op.table) == 0 else None
    return None


def _scaled(x: Term, scalings: Sequence[k.UniformOp]) -> Term:
    """`scalings` again, on a value of another shape."""

    def operand(old: SSAValue) -> Term:
        factor = _uniform(old)
        if isinstance(factor, SSAValue):
            return x.emit.term(factor).reshape(()).broadcast(x.type.shape)
        return x if factor is None else x.like(factor)

    for op in scalings:
        first, *rest = map(operand, op.operands)
        x = first.apply(type(op), *rest)
    return x


def _known_change(zero: float, scalings: Sequence[k.UniformOp]) -> float | None:
    """What the scalings make of a zero, if they are by numbers that leave it a zero."""
    for op in scalings:
        factors = [number for number in map(_uniform, op.operands) if number is not None]
        if isinstance(op, k.DivOp) and _uniform(op.lhs) is not None:
            return None
        for factor in factors or [-1]:
            if isinstance(factor, SSAValue) or not 0 < abs(factor) < math.inf:
                return None
            zero *= math.copysign(1, factor)
    return zero


def _is_zero_of_sign(x: Term, sign: int) -> Term:
    """The reciprocal tells the two zeros apart."""
    if not x.type.dtype.is_float:
        return x.equals(0)
    return x.equals(0).apply(k.AndOp, x.like(1).apply(k.DivOp, x).equals(sign * math.inf))


def _unless(condition: Term, table: Term, op: k.AddOp | k.SubOp, change: Term) -> Term:
    emit = table.emit
    branches = [emit.new_block(), emit.new_block()]
    terminator(branches[0]).operands = [table.value]
    with emit.at(terminator(branches[1])):
        emit.anchor.operands = [table.apply(type(op), change.broadcast(table.type.shape)).value]
    emit.insert(branch := k.IfOp(condition.value, *branches))
    return emit.term(branch.results[0])


def _loop_that_carries(table: SSAValue, op: Operation) -> k.ScanOp | None:
    """The loop in which `op` alone takes `table` from one iteration to the next."""
    loop = op.parent_op()
    if not isinstance(loop, k.ScanOp) or table not in loop.body.block.args[: loop.carried.data]:
        return None
    following = k.yielded(loop.body.block)[cast(BlockArgument, table).index]
    return loop if following is op.results[0] else None


def _carry_a_flag(loop: k.ScanOp, emit: Terms) -> Term:
    """A new first carry, which starts as false. The body must yield it."""
    flag = Tensor(DType.Bool, ())
    with emit.at(loop):
        insert_operands(loop, 0, [emit.full(flag, 0).value])
    insert_results(loop, 0, [flag.ir])
    loop.carried = k.IntAttr(loop.carried.data + 1)
    return emit.term(loop.body.block.insert_arg(flag.ir, 0))


def _other_rows(
    op: k.AddOp | k.SubOp, table: Term, rows: Term, change: Term, known: float | None
) -> Term:
    """`table` with a change of rank 0 in every element, which mostly leaves it as it is.

    Adding -0.0 or subtracting 0.0 does. The other zero turns -0.0 into 0.0, so a loop keeps track
    of whether its table has any: only the new `rows` can bring one back.
    """
    emit, sign = table.emit, 1 if isinstance(op, k.SubOp) else -1
    if known is not None and (math.copysign(1, known) == sign or not table.type.dtype.is_float):
        return table
    is_neutral = _is_zero_of_sign(change, sign)
    if not table.type.dtype.is_float or (loop := _loop_that_carries(table.value, op)) is None:
        if known is not None:
            return table.apply(type(op), change.broadcast(table.type.shape))
        return _unless(is_neutral, table, op, change)
    is_clean = _carry_a_flag(loop, emit)
    brought_back = _is_zero_of_sign(rows, -1).cast(DType.I32).sum(range(rows.type.rank))
    is_cleaned = is_clean.apply(k.OrOp, is_neutral.apply(k.NotOp))
    stays_clean = is_cleaned.apply(k.AndOp, brought_back.equals(0))
    insert_operands(terminator(loop.body.block), 0, [stays_clean.value])
    is_harmless = is_neutral.apply(k.OrOp, is_clean.apply(k.AndOp, change.equals(0)))
    return _unless(is_harmless, table, op, change)


class ApplySparseChange(RewritePattern):
    """`table ± scale * scatter_add(zeros, ...)`, as a step with a gather's gradient is.

    Repeated rows are summed first, and the arithmetic is as written. The other rows are skipped if
    what a zero becomes leaves their bits alone, which a scale may decide only at run time.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.AddOp | k.SubOp):
            return
        old, found = op.lhs, _sparse_source(op.rhs)
        if found is None and isinstance(op, k.AddOp):
            old, found = op.rhs, _sparse_source(op.lhs)
        if found is None:
            return
        emit, (scatter, scalings) = Terms(op, op.location), found
        table, updates, zero = (
            emit.term(old),
            _Updates.of(scatter, emit),
            k.number_of(scatter.table),
        )
        assert zero is not None
        change = _scaled(updates.added_to(updates.rows.like(zero)), scalings)
        rows = _gather(table, updates.indices).apply(type(op), change)
        rest = _scaled(emit.full(op.type.with_shape(()), zero), scalings)
        others = _other_rows(op, table, rows, rest, _known_change(zero, scalings))
        rewriter.replace(op, [], [_set_rows(others, updates.indices, rows).value])
        for unused in (*reversed(scalings), scatter):
            rewriter.erase(unused)


class GatherBeforeScaling(RewritePattern):
    """The derivative of such a step scales a whole table, and then takes a few rows of it."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.GatherOp) or not _is_sparse(op):
            return
        table, scalings = _unscaled(op.table)
        if scalings:
            emit = Terms(op, op.location)
            rows = _scaled(_gather(emit.term(table), emit.term(op.index)), scalings)
            rewriter.replace(op, [], [rows.value])
            for unused in reversed(scalings):
                rewriter.erase(unused)


class WidenOnlyNamedRows(RewritePattern):
    """A scatter that accumulates in a wider type would otherwise convert the whole table."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.ScatterAddOp) or not _is_sparse(op):
            return
        is_long = op.type.dtype is DType.F32 and may_be_long(Tensor.of(op.index).size)
        if is_long or op.type.dtype.is_half:
            emit = Terms(op, op.location)
            table, updates = emit.term(op.table), _Updates.of(op, emit)
            rows = updates.added_to(_gather(table, updates.indices))
            rewriter.replace(op, [], [_set_rows(table, updates.indices, rows).value])


class SparseUpdatesPass(ModulePass):
    """On the host, work on only the rows that a scatter into a large table names."""

    name = "kina-sparse-updates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for pattern in ApplySparseChange(), GatherBeforeScaling(), WidenOnlyNamedRows():
            apply_patterns(op.body, [pattern])
