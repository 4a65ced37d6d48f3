"""Labels for axes, by which a product is followed through its views and made again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kina.dialects import reshaping
from kina.symbolic import Size
from kina.transforms.labelled import Labelled


@dataclass(eq=False)
class Label:
    """An axis. A reshape may split it into `parts`, in every tensor that has it."""

    size: Size
    parts: list["Label"] = field(default_factory=list["Label"])


def leaves(labels: Iterable[Label]) -> list[Label]:
    """The axes as they are now split, leaving out those of size 1."""
    return [
        leaf
        for label in labels
        if label.size != 1
        for leaf in (leaves(label.parts) if label.parts else [label])
    ]


def regrouped(labels: Sequence[Label], shape: Sequence[Size]) -> list[list[Label]] | None:
    """The labels of each axis after a reshape. None if one would have to be split unevenly."""
    old = leaves(labels)
    if (groups := reshaping.regrouped([label.size for label in old], shape)) is None:
        return None

    def part(label: Label, size: Size) -> Label:
        if size == label.size:
            return label
        label.parts.append(Label(size))
        return label.parts[-1]

    return [[part(old[axis], size) for axis, size, _ in group] for group in groups]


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
