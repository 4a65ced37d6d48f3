"""Masks, which keep what a `where` did not select out of a gradient.

The cotangent of such an element is 0, but 0 times an infinite or NaN derivative is NaN. So a
cotangent that comes from a `where` has a mask: a Bool or a count for each element, which is 0 if
nothing selected depends on that element. Masks go backward beside their cotangents, through
elementwise ops and views, and each product with a derivative is set to 0 outside the mask. A mask
that meets no such product is dead code.

A cotangent that merely equals 0 is no mask: `pow(sqrt(x), 2)` at 0 must give NaN, and not 0.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.symbolic import less
from kina.transforms.ad.linear import TRANSPOSES
from kina.transforms.ad.sums import Part, Rows, Sum, Window
from kina.transforms.editing import sources, values_within
from kina.transforms.terms import Term, Terms, where

COUNT = k.DType.F32
"""The dtype of a mask that is summed. A count may stall, but never comes back to 0."""

_REPEATING = (k.BroadcastOp, k.WindowsOp, k.GatherOp, k.TakeAlongAxisOp)
"""Views that may show an element many times, so that their transposes are sums."""
_VIEWS = (
    *(*_REPEATING, k.ReshapeOp, k.TransposeOp, k.SliceOp, k.FlipOp, k.ToOp),
    *(k.UpdateSliceOp, k.ScatterAddOp),
)
_PASS_MASKS = (
    *(*_VIEWS, k.ElementwiseOp, k.ConcatOp),
    *(Block, k.ScanOp, k.IfOp, k.CheckpointOp, k.CustomOp),
)
_KEEP_ZERO = (k.NegOp, k.AddOp, k.SubOp, k.MaximumOp, k.MinimumOp)
"""Ops whose rules make 0 of a cotangent of 0, whatever their operands."""


def _condition(mask: Term) -> Term:
    return mask if mask.type.dtype is k.DType.Bool else mask.apply(k.NeOp, 0)


def restrict(term: Term, mask: Term) -> Term:
    return term if term.number == 0 else where(_condition(mask), term, 0)


def through_elementwise(
    op: k.UniformOp | k.WhereOp, position: int, part: Term, mask: Term | None
) -> tuple[Term, Term | None]:
    """The part of a cotangent that an operand receives, and its mask, given that of the result."""
    if isinstance(op, k.WhereOp):
        chosen = part.emit.term(op.condition)
        chosen = chosen if position == 1 else chosen.apply(k.NotOp)
        return part, chosen.apply(k.AndOp, _condition(mask)) if mask else chosen
    return restrict(part, mask) if mask and not _keeps_zero(op, position) else part, mask


def _keeps_zero(op: k.UniformOp, position: int) -> bool:
    if isinstance(op, k.MulOp) or (isinstance(op, k.DivOp) and position == 0):
        factor = k.number_of(op.operands[1 - position])
        return factor is not None and 0 < abs(factor) < math.inf
    return isinstance(op, _KEEP_ZERO)


def through_linear(op: k.TensorOp, position: int, mask: Term | None) -> Part | None:
    """The mask of an operand's part, given that of the result."""
    if isinstance(op, k.CastOp):
        return mask
    if mask is None or not isinstance(op, _VIEWS):
        return None
    mask = mask.cast(COUNT) if isinstance(op, _REPEATING) else mask
    operand = k.Tensor.of(op.operands[position]).with_dtype(mask.type.dtype)
    part = TRANSPOSES[type(op)](op, position, operand, mask)
    return _condition(part) if isinstance(op, _REPEATING) and isinstance(part, Term) else part


def masked_carries(
    loop: k.ScanOp, ends: Iterable[SSAValue], active: Set[SSAValue]
) -> set[SSAValue]:
    """The carries whose cotangents may have a mask in some iteration, given the `ends` that do.

    A mask on any other carry would be right too, but would cover everything.
    """
    body = loop.body.block
    inside = active & set(values_within(loop))

    def behind(values: Iterable[SSAValue], stops: Callable[[SSAValue], bool]) -> set[SSAValue]:
        found, pending = set[SSAValue](), list(values)
        while pending:
            if (value := pending.pop()) in inside and value not in found:
                found.add(value)
                if isinstance(value.owner, _PASS_MASKS) and not stops(value):
                    pending += sources(value)
        return found

    def may_gain_mask(value: SSAValue) -> bool:
        return value.owner is body or isinstance(value.owner, k.WhereOp | k.IfOp | k.ScanOp)

    choices = (value for value in inside if isinstance(value.owner, k.WhereOp))
    read_whole = (
        operand
        for op in _always_run(body)
        if not isinstance(op, _PASS_MASKS) and not inside.isdisjoint(op.results)
        for operand in op.operands
    )
    return behind([*choices, *ends], lambda _: False) - behind(read_whole, may_gain_mask)


def _always_run(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        if isinstance(op, k.CheckpointOp) or (isinstance(op, k.ScanOp) and less(0, op.length.data)):
            yield from _always_run(op.body.block)


def _are_opposite(masks: list[Part | None]) -> bool:
    """Whether both choices of one `where` are among `masks`, which then cover everything."""
    values = {mask.value for mask in masks if isinstance(mask, Term)}
    return any(isinstance(value.owner, k.NotOp) and value.owner.x in values for value in values)


Masked = tuple[Part, Part | None]
"""A part of a cotangent, and its mask if it has one."""


def leave_gaps(parts: Sequence[Masked]) -> bool:
    """Whether the sum of `parts` has a mask."""
    masks = [mask for _, mask in parts]
    is_whole = any(mask is None and isinstance(part, Term) for part, mask in parts)
    return any(masks) and not is_whole and not _are_opposite(masks)


def union(parts: Sequence[Masked], tensor: k.Tensor, emit: Terms, earlier: Term | None) -> Term:
    """The mask of the sum of `parts`. `earlier` is a count, which sparse masks update in place."""
    dense = {earlier.value: earlier} if earlier else {}
    sparse: list[Window | Rows] = []
    for part, mask in parts:
        if isinstance(mask, Term):
            dense[mask.value] = mask
        elif mask:
            sparse.append(mask)
        elif not isinstance(part, Term):
            sparse.append(part._replace(term=emit.full(part.term.type.with_dtype(k.DType.Bool), 1)))
    dtypes = {term.type.dtype for term in (*dense.values(), *(mask.term for mask in sparse))}
    counts = COUNT in dtypes or any(isinstance(mask, Rows) for mask in sparse)
    dtype, total = COUNT if counts else k.DType.Bool, Sum()
    for term in dense.values():
        total.add(term.cast(dtype))
    for mask in sparse:
        total.add(mask._replace(term=mask.term.cast(dtype)))
    return total.total(tensor.with_dtype(dtype), emit).cast(dtype)
