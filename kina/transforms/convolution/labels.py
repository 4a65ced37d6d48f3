"""Tensors whose axes have labels, so that a product can be followed through its views."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kina.transforms.terms import Term


@dataclass(eq=False)
class Label:
    """An axis. A reshape may split it into `parts`, in every tensor that has it."""

    size: int
    parts: list["Label"] = field(default_factory=list["Label"])


def leaves(labels: Iterable[Label]) -> list[Label]:
    """The axes as they are now split, leaving out those of size 1."""
    return [
        leaf
        for label in labels
        if label.size > 1
        for leaf in (leaves(label.parts) if label.parts else [label])
    ]


def regrouped(labels: Sequence[Label], shape: Sequence[int]) -> list[list[Label]] | None:
    """The labels of each axis after a reshape. None if one would have to be split unevenly."""
    pending, groups = leaves(labels)[::-1], list[list[Label]]()
    for size in shape:
        groups.append([])
        while size > 1:
            label = pending.pop()
            if size % label.size:
                if label.size % size:
                    return None
                label.parts = [Label(size), Label(label.size // size)]
                label, rest = label.parts
                pending.append(rest)
            groups[-1].append(label)
            size //= label.size
    return groups


class Labelled(NamedTuple):
    """A tensor with a label for each axis."""

    term: Term
    labels: list[Label]

    @staticmethod
    def of(term: Term, labels: Sequence[Label]) -> "Labelled":
        return Labelled(term.reshape(tuple(label.size for label in labels)), list(labels))

    def axis(self, label: Label) -> int:
        return self.labels.index(label)

    def relabelled(self, term: Term, old: Label, *new: Label) -> "Labelled":
        """`term`, which has the axes of this tensor, but `new` in place of `old`."""
        axis = self.axis(old)
        return Labelled(term, [*self.labels[:axis], *new, *self.labels[axis + 1 :]])

    def arranged(self, groups: Sequence[Sequence[Label]]) -> Term:
        """The tensor with one axis for each group. A label that it lacks counts as size 1."""
        own = [[label for label in group if label in self.labels] for group in groups]
        order = [self.axis(label) for group in own for label in group]
        moved = self.term if order == sorted(order) else self.term.transpose(order)
        return moved.reshape(tuple(math.prod(label.size for label in group) for group in own))


def matrix_product(a: Labelled, b: Labelled, kept: Sequence[Label]) -> Labelled:
    """The product of two tensors, summed over the labels that are not `kept`."""
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in kept if label not in a.labels]
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    singly = [[label] for label in batch]
    product = a.arranged([*singly, rows, inner]) @ b.arranged([*singly, inner, columns])
    return Labelled.of(product, [*batch, *rows, *columns])


def summed_product(a: Labelled, b: Labelled, kept: Sequence[Label]) -> Labelled:
    """The same as `matrix_product`, as a sum of elementwise products."""
    inner = [label for label in a.labels if label not in kept]
    labels = [*kept[:-1], *inner, kept[-1]]
    singly, shape = [[label] for label in labels], tuple(label.size for label in labels)
    terms = a.arranged(singly).broadcast(shape) * b.arranged(singly).broadcast(shape)
    return Labelled(terms.sum([labels.index(label) for label in inner]), list(kept))
