"""What the forward pass of a region saves for its backward pass, and what that one recomputes.

A value that the back end writes to memory anyway is saved: a carry, a matmul's result or operand,
a reduction's result, a nested loop's. Views and elementwise work are recomputed from those, as long
as that saves no more memory than keeping them would. A widened or dequantised value is never saved.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from kina.dialects import kina as k
from kina.symbolic import typical
from kina.transforms.editing import (
    CHEAP_OPS,
    FREE_OPS,
    VIEWS,
    block_of,
    bytes_of,
    copy_op,
    insert_operands,
    insert_results,
    operands_within,
    terminator,
)
from kina.transforms.terms import Terms

Load = Callable[[Sequence[SSAValue]], Sequence[SSAValue]]
"""Saves values of the forward block, and gives their copies in the backward one."""

_RECOMPUTABLE = (*CHEAP_OPS, k.ElementwiseOp, k.GatherOp, k.CheckIndexOp)
_COSTLY = (k.PowOp, k.RemOp)
_LONGEST_CHAIN = 16
"""The most elementwise ops in a row that are recomputed."""
_MOST_ORIGINS = 8
"""The most saved values that one value is recomputed from."""
_SMALL = 8
"""A value this many times smaller than the largest is not worth recomputing."""
_WIDEST_SOURCE = 4
"""A slice is recomputed from a source up to this many times larger, as its siblings need it too."""


def connect(
    forward: Block, backward: Block, load: Load, restored: Mapping[SSAValue, SSAValue]
) -> None:
    """Replace each value of `forward` that `backward` uses by a saved or recomputed copy.

    `restored` has the copies that `backward` makes itself.
    """
    uses = _uses(forward, backward)
    needed, recomputed = _schedule(forward, uses, _Planner(forward, uses, restored).plan())
    saved = [value for value in needed if value not in restored]
    copies = dict(zip(saved, load(saved), strict=True)) | dict(restored)
    for op, user in recomputed:
        backward.insert_op_before(copy_op(op, copies), user)
    for user in uses:
        for op in user.walk():
            op.operands = [copies.get(operand, operand) for operand in op.operands]


def to_save(forward: Block, backward: Block) -> list[SSAValue]:
    """The values that `connect` would have to store, if none were restored."""
    uses, available = _uses(forward, backward), _seen_outside(forward)
    needed, _ = _schedule(forward, uses, _Planner(forward, uses, ()).plan())
    return [value for value in needed if value not in available]


def ingredients(values: Iterable[SSAValue]) -> set[SSAValue]:
    """`values`, and all that they could be recomputed from."""
    found, pending = set[SSAValue](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.owner.operands if isinstance(value.owner, _RECOMPUTABLE) else ()
    return found


def as_results(block: Block, values: Sequence[SSAValue], emit: Terms) -> list[SSAValue]:
    """Have the op around `block` give `values`. A loop stacks them, and another branch gives 0."""
    op, outside = block.parent_op(), _seen_outside(block)
    assert op is not None
    new = [value for value in values if value not in outside]
    for each in (region.block for region in op.regions):
        with emit.at(end := terminator(each)):
            ends = new if each is block else [emit.zeros(value) for value in new]
        insert_operands(end, len(op.results), ends)
    tensors = k.types_of(new)
    types = ((x.stacked(op.length.data) if isinstance(op, k.ScanOp) else x).ir for x in tensors)
    outside.update(zip(new, insert_results(op, len(op.results), types), strict=True))
    return [outside[value] for value in values]


def _seen_outside(block: Block) -> dict[SSAValue, SSAValue]:
    """For the values of `block` that cost nothing to save, the result or stack that has them."""
    op = block.parent_op()
    assert op is not None
    carried = op.carried.data if isinstance(op, k.ScanOp) else 0
    given = dict[SSAValue, SSAValue](
        zip(k.yielded(block)[carried:], op.results[carried:], strict=True)
    )
    if isinstance(op, k.ScanOp):
        given.update(zip(block.args[carried:], op.items, strict=True))
    return given


def _uses(forward: Block, backward: Block) -> dict[Operation, list[SSAValue]]:
    return {op: values for op in backward.ops if (values := _inputs(op, forward))}


def _inputs(op: Operation, block: Block) -> list[SSAValue]:
    """The values of `block` that `op` uses."""
    return [value for value in operands_within(op) if block_of(value) is block]


def _schedule(
    forward: Block, uses: dict[Operation, list[SSAValue]], recipes: dict[SSAValue, Operation]
) -> tuple[list[SSAValue], list[tuple[Operation, Operation]]]:
    """The values to save, and the ops to recompute, each with the backward op that it precedes.

    A value is recomputed just before its first user, with which it can then fuse.
    """
    saved: list[SSAValue] = []
    recomputed: list[tuple[Operation, Operation]] = []
    done: set[SSAValue] = set()
    for user, values in uses.items():
        pending = values[::-1]
        while pending:
            value = pending.pop()
            if value in done:
                continue
            if value not in recipes:
                saved.append(value)
            elif missing := [x for x in _inputs(recipes[value], forward) if x not in done]:
                pending += [value, *missing]
                continue
            else:
                recomputed.append((recipes[value], user))
            done.add(value)
    return saved, recomputed


class _Cost(NamedTuple):
    """What it takes to have a value in the backward pass."""

    origins: frozenset[SSAValue] = frozenset()
    """The values that must be saved."""
    chain: int = 0
    """The most elementwise ops in a row that lead from those to it."""
    is_restored: bool = False
    """Whether it is made from a value that the backward pass restores, so as not to save it."""


class _Planner:
    """Decides, from the first op of a block to the last, which values are recomputed."""

    def __init__(
        self, block: Block, uses: dict[Operation, list[SSAValue]], restored: Collection[SSAValue]
    ):
        needed = {value for values in uses.values() for value in values}
        available = {*_seen_outside(block), *restored}
        self._block, self._needed, self._available = block, needed, available
        self._in_memory = _matmul_operands(block)
        self._small = max((_elements(value) for value in needed), default=0) // _SMALL
        self._costs: dict[SSAValue, _Cost] = {
            v: _Cost(frozenset({v})) for v in block.args if v not in available
        } | dict.fromkeys(restored, _Cost(is_restored=True))
        # The values that are saved whatever is decided from here on.
        self._saved = {
            v for v in needed if v in self._in_memory or not isinstance(v.owner, _RECOMPUTABLE)
        }

    def plan(self) -> dict[SSAValue, Operation]:
        """The values to recompute, each with its op. Any other is saved if it is asked for."""
        recipes: dict[SSAValue, Operation] = {}
        for op in self._block.ops:
            cost = self._cost_of_recomputing(op)
            for value in op.results:
                if value in self._available and not isinstance(op, FREE_OPS):
                    continue
                if self._should_recompute(op, value, cost):
                    recipes[value], self._costs[value] = op, cost
                elif value not in self._available:
                    self._costs[value] = _Cost(frozenset({value}))
                if value in self._needed and value in self._costs:
                    self._saved.update(self._costs[value].origins)
        return recipes

    def _cost_of_recomputing(self, op: Operation) -> _Cost:
        costs = [self._costs[operand] for operand in op.operands if operand in self._costs]
        return _Cost(
            frozenset(origin for cost in costs for origin in cost.origins),
            max((cost.chain for cost in costs), default=0) + isinstance(op, k.ElementwiseOp),
            any(cost.is_restored for cost in costs),
        )

    def _should_recompute(self, op: Operation, value: SSAValue, cost: _Cost) -> bool:
        if not isinstance(op, _RECOMPUTABLE) or isinstance(op, _COSTLY):
            return False
        if cost.chain > _LONGEST_CHAIN or len(cost.origins) > _MOST_ORIGINS:
            return False
        own = bytes_of([value])
        is_part = isinstance(op, k.SliceOp | k.GatherOp)
        if (
            is_part
            and self._is_state(op.operands[0])
            and bytes_of(op.operands[:1]) > own * _WIDEST_SOURCE
        ):
            return False
        if not cost.origins or (isinstance(op, CHEAP_OPS) and bytes_of(cost.origins) < own):
            return True
        if cost.is_restored and bytes_of(cost.origins) * _SMALL <= own:
            return True
        if value in self._in_memory or isinstance(op, k.ConcatOp):
            return False
        if isinstance(op, k.ElementwiseOp) and _elements(value) <= self._small:
            return False
        extra = bytes_of(cost.origins - self._saved)
        if is_part:
            return extra <= own * _WIDEST_SOURCE
        return isinstance(op, VIEWS) or value not in self._needed or extra <= own + own // _SMALL

    def _is_state(self, value: SSAValue) -> bool:
        """Whether a branch has `value` from a loop around it, which would have to stack it all."""
        while isinstance(view := value.owner, k.ReshapeOp | k.TransposeOp):
            value = view.x
        home = block_of(value)
        if home is None or home is self._block or not isinstance(self._block.parent_op(), k.IfOp):
            return False
        if isinstance(value, BlockArgument):
            return (
                isinstance(loop := home.parent_op(), k.ScanOp) and value.index < loop.carried.data
            )
        return home.parent_op() is not None and not isinstance(value.owner, CHEAP_OPS)


def _elements(value: SSAValue) -> int:
    return typical(k.Tensor.of(value).size)


def _matmul_operands(block: Block) -> set[SSAValue]:
    """The values in memory that the products of `block` read."""
    found: set[SSAValue] = set()
    for op in block.ops:
        for value in op.operands if isinstance(op, k.MatmulOp | k.ScoredOp) else ():
            while isinstance(view := value.owner, VIEWS) and not _needs_copy(view):
                value = view.x
            found.add(value)
    return found


def _needs_copy(view: Operation) -> bool:
    """A product reads windows in place, however they are arranged."""
    if not isinstance(view, k.ReshapeOp) or not isinstance(moved := view.x.owner, k.TransposeOp):
        return False
    source = moved.x.owner
    while isinstance(source, k.ReshapeOp):
        source = source.x.owner
    return not isinstance(source, k.WindowsOp)
