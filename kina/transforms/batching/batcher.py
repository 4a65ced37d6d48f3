"""Copies a block, with a leading axis on each batched value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from kina.dialects import kina as k
from kina.symbolic import Size
from kina.transforms.editing import copy_op, operands_within
from kina.transforms.terms import Term, Terms, where

Rule = Callable[[Any, "Batcher"], Term | Sequence[SSAValue]]
"""Emits an op that has a batched operand for all rows at once, and gives its results."""


@dataclass
class Batcher:
    """Rules are given the values of the original block, and ask this for their copies."""

    rules: Mapping[type[Operation], Rule]
    emit: Terms
    size: Size
    """The number of rows."""
    batched_values: set[SSAValue]
    differentiated: bool
    """Whether a handler has yet to differentiate what is emitted."""
    copies: dict[SSAValue, SSAValue] = field(default_factory=dict[SSAValue, SSAValue])
    mask: Term | None = None
    """Which rows reach this code, unless all do. At least one does, if the code has an effect."""
    isolates: bool = True
    """Whether the other rows must be kept out of reverse derivatives."""

    def block(self, block: Block, arguments: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """Emit the ops of `block`, and give the original values that it yields."""
        self.copies.update(zip(block.args, arguments, strict=True))
        for op in list(block.ops)[:-1]:
            with self.emit.at(self.emit.anchor, op.location):
                self._op(op)
        return k.yielded(block)

    def _op(self, op: Operation) -> None:
        if self.batched_values.isdisjoint([*op.results, *operands_within(op)]):
            self.emit.insert(copy_op(op, self.copies))
            return
        if type(op) not in self.rules:
            raise PassFailedException(f"{op.name} has no batching rule")
        results = self.rules[type(op)](op, self)
        values = [results.value] if isinstance(results, Term) else results
        self.copies.update(zip(op.results, values, strict=True))

    def is_batched(self, value: SSAValue) -> bool:
        return value in self.batched_values

    def copy(self, value: SSAValue) -> Term:
        """`value` as it now is: with a leading axis if it is batched, and as before if not."""
        return self.emit.term(self.copies.get(value, value))

    def batched(self, value: SSAValue) -> Term:
        """`value` with a leading axis, which a shared value is broadcast along."""
        term = self.copy(value)
        if self.is_batched(value):
            return term
        return self.isolated(term.broadcast(self.shape(value)))

    def matching(self, value: SSAValue, model: SSAValue) -> SSAValue:
        """`value`, with a leading axis if `model` has one."""
        return (self.batched(value) if self.is_batched(model) else self.copy(value)).value

    def shape(self, value: SSAValue) -> k.Shape:
        return (self.size, *k.Tensor.of(value).shape)

    def type(self, value: SSAValue) -> k.Tensor:
        """The type of the copy of `value`."""
        tensor = k.Tensor.of(value)
        return tensor.stacked(self.size) if self.is_batched(value) else tensor

    def masked(self, term: Term) -> Term:
        """A batched term, with zeros in the rows that do not reach this code."""
        return term if self.mask is None else select(self.mask, term, term.like(0))

    def isolated(self, term: Term) -> Term:
        """A batched term whose masked rows pass no cotangent on, not even a NaN."""
        needs_mask = self.isolates and term.type.dtype.is_float and term.number is None
        return self.masked(term) if needs_mask else term

    def under(self, mask: Term, isolates: bool = True) -> "Batcher":
        """A batcher for code that only the rows of `mask` reach."""
        isolates = isolates and self.isolates
        return replace(self, copies=dict(self.copies), mask=mask, isolates=isolates)


def select(mask: Term, on_true: Term, on_false: Term) -> Term:
    """Whole rows of one term or the other."""
    _, shape, placement = on_true.type
    if mask.type.placement is not placement:
        mask = mask.emit(k.ToOp(mask.value, placement))
    return where(mask.spread(range(1, len(shape)), shape), on_true, on_false)
