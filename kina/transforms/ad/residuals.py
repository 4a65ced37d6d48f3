"""What the forward pass of a region saves for its backward pass, and what that one recomputes.

A value that the back end writes to memory anyway is saved: a carry, a matmul's result or operand,
a reduction's result, a nested loop's. Views and cheap elementwise work are redone from those, as
long as that saves no more memory than keeping them would.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.editing import FREE_OPS, VIEWS, block_of, copy_op, operands_within

_CHEAP = (*FREE_OPS, k.ElementwiseOp, k.GatherOp, k.CheckIndexOp)
_COSTLY = (k.PowOp, k.RemOp)
_LONGEST_CHAIN = 16
"""The most elementwise ops in a row that are redone."""
_MOST_ORIGINS = 8
"""The most saved values that one value is redone from."""
_SMALL = 8
"""A value this many times smaller than the largest is not worth redoing."""
_WIDEST_SOURCE = 4
"""A slice is redone from a source up to this many times larger, as its siblings need that too."""


def connect(
    forward: Block,
    backward: Block,
    at_hand: Collection[SSAValue],
    load: Callable[[Sequence[SSAValue]], Sequence[SSAValue]],
) -> None:
    """Rid `backward` of the values of `forward`.

    `load` saves values and gives their copies in `backward`. Those `at_hand` cost it nothing.
    """

    def inputs(op: Operation) -> list[SSAValue]:
        return [value for value in operands_within(op) if block_of(value) is forward]

    uses = [(op, values) for op in backward.ops if (values := inputs(op))]
    recipes = _plan(forward, {value for _, values in uses for value in values}, at_hand)
    saved: list[SSAValue] = []
    redone: list[tuple[Operation, Operation]] = []
    seen: set[SSAValue] = set()
    for user, values in uses:
        pending = values[::-1]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            if (op := recipes.get(value)) is None:
                saved.append(value)
            elif missing := [operand for operand in inputs(op) if operand not in seen]:
                pending += [value, *missing]
                continue
            else:
                redone.append((op, user))
            seen.add(value)

    copies = dict(zip(saved, load(saved), strict=True))
    # Each value is redone just before its first user, with which it can then fuse.
    for op, user in redone:
        backward.insert_op_before(copy_op(op, copies), user)
    for user, _ in uses:
        for op in user.walk():
            op.operands = [copies.get(operand, operand) for operand in op.operands]


def _bytes(values: Iterable[SSAValue]) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in map(k.Tensor.of, values))


def _matmul_operands(block: Block) -> set[SSAValue]:
    """The values in memory that the matmuls of `block` read."""
    found: set[SSAValue] = set()
    for op in block.ops:
        for value in op.operands if isinstance(op, k.MatmulOp) else ():
            while isinstance(view := value.owner, VIEWS) and not _needs_copy(view):
                value = view.x
            found.add(value)
    return found


def _needs_copy(view: Operation) -> bool:
    return isinstance(view, k.ReshapeOp) and isinstance(view.x.owner, k.TransposeOp)


def _plan(
    block: Block, needed: set[SSAValue], at_hand: Collection[SSAValue]
) -> dict[SSAValue, Operation]:
    """The values of `block` to redo, each with its op. Any other is saved if it is asked for."""
    in_memory = _matmul_operands(block)
    small = max((k.Tensor.of(value).size for value in needed), default=0) // _SMALL
    # For each value, those that must be saved to have it, and the ops in a row that lead there.
    origins: dict[SSAValue, set[SSAValue]] = {v: {v} for v in block.args if v not in at_hand}
    chain: dict[SSAValue, int] = {}
    saved = {v for v in needed if v in in_memory or not isinstance(v.owner, _CHEAP)}
    redone: dict[SSAValue, Operation] = {}

    def should_redo(op: Operation, value: SSAValue, sources: set[SSAValue], length: int) -> bool:
        if not isinstance(op, _CHEAP) or isinstance(op, _COSTLY) or length > _LONGEST_CHAIN:
            return False
        if not sources:
            return True
        if value in in_memory or len(sources) > _MOST_ORIGINS:
            return False
        if isinstance(op, k.ElementwiseOp) and k.Tensor.of(value).size <= small:
            return False
        extra, own = _bytes(sources - saved), _bytes([value])
        if isinstance(op, k.SliceOp | k.GatherOp):
            return extra <= own * _WIDEST_SOURCE
        return isinstance(op, VIEWS) or value not in needed or extra <= own + own // _SMALL

    for op in block.ops:
        sources = set[SSAValue]().union(*(origins.get(operand, ()) for operand in op.operands))
        length = max((chain.get(operand, 0) for operand in op.operands), default=0)
        length += isinstance(op, k.ElementwiseOp)
        for value in op.results:
            if value in at_hand and not isinstance(op, FREE_OPS):
                continue
            if should_redo(op, value, sources, length):
                redone[value], origins[value], chain[value] = op, sources, length
            elif value not in at_hand:
                origins[value] = {value}
            if value in needed:
                saved.update(origins.get(value, ()))
    return redone
