"""The cotangents that a reverse sweep has gathered, with their masks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.symbolic import Size
from kina.transforms.ad.masks import Masked, leave_gaps, union
from kina.transforms.ad.sums import Part, Rows, Sum, wide
from kina.transforms.terms import Term, Terms


class Seed(NamedTuple):
    """The whole cotangent of an op's result, for a sweep over the op's region."""

    term: Term
    mask: Term | None


class Cotangents:
    """The cotangents that one block has gathered so far. A value without one has zero."""

    def __init__(self, emit: Terms, active: set[SSAValue]):
        self._emit = emit
        self._active = active
        self._sums: dict[SSAValue, Sum] = {}
        self._parts: dict[SSAValue, list[Masked]] = {}

    def __iter__(self) -> Iterator[SSAValue]:
        return iter(list(self._sums))

    def __contains__(self, value: SSAValue) -> bool:
        return value in self._sums

    def add(self, value: SSAValue, part: Part, mask: Part | None = None, terms: Size = 1) -> None:
        """`part` is 0 outside `mask`, and is itself a sum of that many `terms`."""
        if value in self._active and not (isinstance(part, Term) and part.number == 0):
            if value not in self._sums:
                self._sums[value], self._parts[value] = Sum(), []
            self._sums[value].add(part, terms)
            self._parts[value].append((part, mask))

    def add_seeds(self, values: Sequence[SSAValue], seeds: Sequence[Seed | None]) -> None:
        for value, seed in zip(values, seeds, strict=True):
            if seed is not None:
                self.add(value, *seed)

    def is_masked(self, value: SSAValue) -> bool:
        return value in self._sums and leave_gaps(self._parts[value])

    def mask(self, value: SSAValue) -> Term | None:
        """The mask of the cotangent of `value`, if it has one. Ask before taking the cotangent."""
        return self.mask_or_constant(value) if self.is_masked(value) else None

    def mask_or_constant(self, value: SSAValue, earlier: Term | None = None) -> Term:
        """The same, joined to the count `earlier`. Without a mask, it covers all or nothing."""
        own = k.Tensor.of(value)
        if self.is_masked(value):
            return union(self._parts[value], own, self._emit, earlier)
        return self._emit.full(own.with_dtype(k.DType.Bool), value in self._sums)

    def terms(self, value: SSAValue) -> Size:
        """The most terms that adding this cotangent to a running total takes in a row."""
        parts = self._sums.get(value, Sum())
        return parts.longest_part + parts.sparse_terms(k.Tensor.of(value))

    def dense_terms(self, value: SSAValue) -> Size:
        """How many terms there are in what `take_dense` gives."""
        return self._sums.get(value, Sum()).dense_terms

    def only_part(self, value: SSAValue) -> Term | None:
        """The cotangent of `value`, unless some of it is sparse."""
        parts = self._sums[value]
        return None if parts.windows or parts.rows else parts.dense

    def take_or_zeros(self, value: SSAValue, tensor: k.Tensor | None = None) -> Term:
        """Remove the cotangent of `value`, and give it in the type `tensor` or else its own."""
        own = k.Tensor.of(value)
        if value not in self._sums:
            return self._emit.full(tensor or own, 0)
        total = self._sums.pop(value).total(own, self._emit, is_final=tensor is None)
        return total.cast((tensor or own).dtype)

    def take_dense(self, values: Iterable[SSAValue]) -> dict[SSAValue, Term]:
        """Remove the dense parts of these cotangents, for a region to add its own parts to.

        Sparse parts and masks stay, and are added to what the region gives.
        """
        taken: dict[SSAValue, Term] = {}
        for value in values:
            if (parts := self._sums.get(value)) and parts.dense:
                taken[value], parts.dense = parts.dense, None
        return taken

    def take_rows(self, value: SSAValue) -> list[Masked]:
        """Remove the cotangent of `value`, if it is only that of gathers. Otherwise give none."""
        if not all(isinstance(x, Rows | None) for masked in self._parts[value] for x in masked):
            return []
        del self._sums[value]
        return self._parts[value]

    def take(self, value: SSAValue) -> Term | None:
        return self.take_or_zeros(value) if value in self._sums else None

    def take_seed(self, value: SSAValue) -> Seed | None:
        mask = self.mask(value)
        return Seed(term, mask) if (term := self.take(value)) else None

    def take_unrounded(self, value: SSAValue) -> Term:
        """Remove the cotangent of `value`, in whichever dtype its parts were summed."""
        own = k.Tensor.of(value)
        if value not in self._sums:
            return self._emit.full(own, 0)
        return self._sums.pop(value).total(own, self._emit)

    def take_wide(self, value: SSAValue, terms: Size = 2) -> Term:
        """Remove the cotangent of `value`, as a sum that more will be added to."""
        return self.take_or_zeros(value, wide(k.Tensor.of(value), terms))
