"""Tensors whose axes have labels, by which they are rearranged."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kina.symbolic import Size, product
from kina.transforms.terms import Term


class Axis(Protocol):
    @property
    def size(self) -> Size: ...


class Labelled(NamedTuple):
    term: Term
    labels: Sequence[Axis]

    @staticmethod
    def of(term: Term, labels: Sequence[Axis]) -> "Labelled":
        return Labelled(term.reshape(tuple(label.size for label in labels)), labels)

    def axis(self, label: Axis) -> int:
        return self.labels.index(label)

    def relabelled(self, term: Term, old: Axis, *new: Axis) -> "Labelled":
        """`term`, which has the axes of this tensor, but `new` in place of `old`."""
        axis = self.axis(old)
        return Labelled(term, [*self.labels[:axis], *new, *self.labels[axis + 1 :]])

    def arranged(self, groups: Sequence[Sequence[Axis]]) -> Term:
        """The tensor with one axis for each group. A label that it lacks counts as size 1."""
        own = [[label for label in group if label in self.labels] for group in groups]
        order = [self.axis(label) for group in own for label in group]
        moved = self.term if order == sorted(order) else self.term.transpose(order)
        return moved.reshape(tuple(product(label.size for label in group) for group in own))
