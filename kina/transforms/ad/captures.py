"""Hands the cotangents of captured values from a backward branch or checkpoint to its block."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.symbolic import Size, maximum
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.terms import Term


class Captures:
    """What is left in `inners`, the cotangents of the regions of one op, after their sweeps."""

    def __init__(self, outer: Cotangents, inners: Sequence[Cotangents]):
        self._outer = outer
        values = dict.fromkeys(value for inner in inners for value in inner)
        self._terms = {x: reduce(maximum, (inner.terms(x) for inner in inners)) for x in values}
        self._masked = [x for x in values if any(inner.is_masked(x) for inner in inners)]
        self._earlier = outer.take_dense(values)

    def terms(self, value: SSAValue) -> Size:
        """How many terms there are in the cotangent that a region gives."""
        return self._outer.dense_terms(value) + self._terms[value]

    def outputs(self, inner: Cotangents, take: Callable[[SSAValue], Term]) -> list[SSAValue]:
        """What a region yields: the masks, and then the cotangents added to the earlier ones."""
        masks = [inner.mask_or_constant(value).cast(k.DType.Bool) for value in self._masked]
        for value, total in self._earlier.items():
            inner.add(value, total, terms=self._outer.dense_terms(value))
        return [term.value for term in (*masks, *map(take, self._terms))]

    def receive(self, results: Iterator[Term]) -> None:
        masks = {value: next(results) for value in self._masked}
        for (value, terms), result in zip(self._terms.items(), results, strict=True):
            self._outer.add(value, result, masks.get(value), terms)
