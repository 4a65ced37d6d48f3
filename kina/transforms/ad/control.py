"""Reverse mode through loops and branches.

The backward region is first written as if it could see the values of the forward one. Then
`residuals.connect` replaces each such value by a saved or recomputed copy.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad import residuals
from kina.transforms.ad.cotangents import Cotangents, wide
from kina.transforms.editing import block_of, insert_operands, insert_results, terminator
from kina.transforms.terms import Term, Terms


class Sweep(Protocol):
    emit: Terms
    active: set[SSAValue]

    def block(self, block: Block, cotangents: Cotangents) -> None: ...


def _new_block(emit: Terms) -> Block:
    end = k.YieldOp()
    end.location = emit.location
    return Block([end])


def _append_argument(block: Block, tensor: k.Tensor) -> SSAValue:
    return block.insert_arg(tensor.ir, len(block.args))


def reverse_scan(op: k.ScanOp, sweep: Sweep, outer: Cotangents) -> None:
    """A second loop runs the other way.

    It carries the cotangents of the carry and of the captured values, reads those of the stacks,
    and stacks those of the items.
    """
    emit, forward, carried = sweep.emit, op.body.block, op.carried.data
    backward, inner = _new_block(emit), Cotangents(emit, sweep.active)
    ends, iterations = list(k.yielded(forward)), op.length.data
    carries = [p for p in range(carried) if forward.args[p] in sweep.active]
    initial = [outer.take_or_zeros(op.results[p]).value for p in carries]
    stacks = [(ends[p], outer.take(op.results[p])) for p in range(carried, len(ends))]
    items: list[SSAValue] = []

    def row_of(stack: SSAValue) -> SSAValue:
        items.append(stack)
        tensor = k.Tensor.of(stack)
        return _append_argument(backward, tensor.with_shape(tensor.shape[1:]))

    with emit.at(terminator(backward)):
        for p in carries:
            inner.add(ends[p], emit.term(_append_argument(backward, k.Tensor.of(ends[p]))))
        for end, stack in stacks:
            if stack is not None and end in sweep.active:
                number = stack.number
                row = emit.term(row_of(stack.value)) if number is None else number
                inner.add(end, emit.term(end).like(row))
        sweep.block(forward, inner)
        next_carry = [inner.take_or_zeros(forward.args[p]).value for p in carries]
        read = [p for p in range(carried, len(forward.args)) if forward.args[p] in inner]
        rows = [inner.take_or_zeros(forward.args[p]).value for p in read]
        products = {value: pair for value in inner if (pair := _take_thin_product(inner, value))}
        factors = [factor.value for pair in products.values() for factor in pair]
        captures = list(inner)
        for index, value in enumerate(captures, len(carries)):
            total = backward.insert_arg(wide(k.Tensor.of(value), iterations).ir, index)
            inner.add(value, emit.term(total))
            next_carry.append(inner.take_wide(value, iterations).value)
    terminator(backward).operands = [*next_carry, *rows, *factors]
    initial += [outer.take_wide(value, iterations).value for value in captures]

    stack_of = dict[SSAValue, SSAValue](zip(ends[carried:], op.results[carried:], strict=True))
    stack_of.update(zip(forward.args[carried:], op.items, strict=True))

    def load(values: Sequence[SSAValue]) -> list[SSAValue]:
        new = [value for value in values if value not in stack_of]
        insert_operands(terminator(forward), len(op.results), new)
        types = (k.stacked(value, iterations).ir for value in new)
        stack_of.update(zip(new, insert_results(op, len(op.results), types), strict=True))
        return [row_of(stack_of[value]) for value in values]

    residuals.connect(forward, backward, stack_of, load)
    loop = k.ScanOp(initial, items, backward, iterations, reverse=op.reverse is None)
    emit.insert(loop)
    receivers = [*(op.operands[p] for p in carries), *captures, *(op.operands[p] for p in read)]
    results = map(emit.term, loop.results)
    for value in receivers:
        outer.add(value, next(results))
    for value in products:
        left, right = (_as_matrix(next(results)) for _ in range(2))
        outer.add(value, left.transpose() @ right)


def _take_thin_product(cotangents: Cotangents, value: SSAValue) -> tuple[Term, Term] | None:
    """The `a` and `b` of a cotangent that is just `transpose(a) @ b`, if they are smaller than it.

    A recurrent weight gets such a product on each iteration. Stacked, they are one deep product
    after the loop, which is several times faster than adding up thin ones.
    """
    total = cotangents.only_part(value)
    if total is None or not isinstance(product := total.value.owner, k.MatmulOp):
        return None
    left, right = map(total.emit.term, product.operands)
    if total.type.rank != 2 or left.type.size + right.type.size > total.type.size:
        return None
    cotangents.take(value)
    return left.transpose(), right


def _as_matrix(stack: Term) -> Term:
    iterations, rows, columns = stack.type.shape
    return stack.reshape((iterations * rows, columns))


def reverse_if(op: k.IfOp, sweep: Sweep, outer: Cotangents) -> None:
    """A second branch on the same condition adds to the cotangents of the captured values."""
    emit = sweep.emit
    seeds = [outer.take(result) for result in op.results]
    branches = [
        (region.block, _new_block(emit), Cotangents(emit, sweep.active)) for region in op.regions
    ]
    for forward, backward, inner in branches:
        with emit.at(terminator(backward)):
            for end, seed in zip(k.yielded(forward), seeds, strict=True):
                if seed is not None:
                    inner.add(end, seed)
            sweep.block(forward, inner)

    captures = list(dict.fromkeys(value for _, _, inner in branches for value in inner))
    earlier = [(value, outer.take_wide(value)) for value in captures if value in outer]
    for forward, backward, inner in branches:
        with emit.at(terminator(backward)):
            for value, total in earlier:
                inner.add(value, total)
            terminator(backward).operands = [inner.take_wide(value).value for value in captures]
        results = dict[SSAValue, SSAValue](zip(k.yielded(forward), op.results, strict=True))
        residuals.connect(forward, backward, results, partial(_as_results, op, results, emit))

    branch = k.IfOp(op.condition, branches[0][1], branches[1][1])
    emit.insert(branch)
    for value, result in zip(captures, branch.results, strict=True):
        outer.add(value, emit.term(result))


def _as_results(
    op: k.IfOp, results: dict[SSAValue, SSAValue], emit: Terms, values: Sequence[SSAValue]
) -> list[SSAValue]:
    """Results of `op` that hold `values` of one branch. The other fills new ones with zeros."""
    new = [value for value in values if value not in results]
    for region in op.regions:
        with emit.at(end := terminator(region.block)):
            ends = [v if block_of(v) is region.block else emit.term(v).like(0).value for v in new]
        insert_operands(end, len(op.results), ends)
    added = insert_results(op, len(op.results), (value.type for value in new))
    results.update(zip(new, added, strict=True))
    return [results[value] for value in values]
