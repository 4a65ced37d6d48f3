"""Finds a transposed convolution: a product whose result is overlap-added."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.convolution.labels import Label, leaves, regrouped
from kina.transforms.editing import inverse_permutation


@dataclass
class Operand:
    """An operand of the product, with labels for its elements in row-major order."""

    value: SSAValue
    labels: list[Label]

    @staticmethod
    def as_stored(value: SSAValue, labels: list[Label]) -> "Operand":
        """`labels` has one for each axis. Padding and flipping are cheapest behind a transpose."""
        if isinstance(view := value.owner, k.TransposeOp):
            return Operand(view.x, [labels[axis] for axis in inverse_permutation(view)])
        return Operand(value, labels)

    def has(self, label: Label) -> bool:
        return label in leaves(self.labels)


@dataclass
class Overlap:
    """One axis along which windows are added up."""

    count: Label
    taps: Label
    stride: int
    dilation: int
    positions: Label
    first: int = 0
    """Where `positions` start on the whole axis, if the result is sliced."""


@dataclass
class TransposedConvolution:
    """`last` gives the product of two operands, overlap-added, with `axes` for its own."""

    product: k.MatmulOp | k.MulOp
    signal: Operand
    """The operand that has the windows' counts."""
    filter: Operand
    """The operand that has their taps."""
    axes: list[list[Label]]
    last: k.TensorOp
    overlaps: list[Overlap] = field(default_factory=list[Overlap])

    def follow(self, op: Operation) -> bool:
        """Take in `op`, the one user of `last`, if it can be."""
        match op:
            case k.TransposeOp():
                axes = [self.axes[axis] for axis in op.permutation.data]
            case k.ReshapeOp():
                axes = self._reshaped(op.type.shape)
            case k.OverlapAddOp():
                axes = self._overlapped(op)
            case k.SliceOp():
                axes = self._sliced(op)
            case _:
                return False
        if axes is not None:
            self.axes, self.last = axes, op
        return axes is not None

    def _reshaped(self, shape: k.Shape) -> list[list[Label]] | None:
        if self.overlaps:  # it might split an axis of positions
            return None
        return regrouped([label for axis in self.axes for label in axis], shape)

    def _overlapped(self, op: k.OverlapAddOp) -> list[list[Label]] | None:
        axis = op.axis.data
        counts, taps = leaves(self.axes[axis]), leaves(self.axes[axis + 1])
        if len(counts) > 1 or len(taps) > 1:
            return None
        if not self.overlaps and not self._fits(counts, taps):
            self.signal, self.filter = self.filter, self.signal
        if not self._fits(counts, taps):
            return None
        count, tap = (labels[0] if labels else Label(1) for labels in (counts, taps))
        positions = Label(op.type.shape[axis])
        self.overlaps.append(Overlap(count, tap, op.stride.data, op.dilation.data, positions))
        return [*self.axes[:axis], [positions], *self.axes[axis + 2 :]]

    def _fits(self, counts: Sequence[Label], taps: Sequence[Label]) -> bool:
        rules = (counts, self.signal, self.filter), (taps, self.filter, self.signal)
        return all(own.has(x) and not other.has(x) for labels, own, other in rules for x in labels)

    def _sliced(self, op: k.SliceOp) -> list[list[Label]] | None:
        start, labels = k.number_of(op.start), self.axes[op.axis.data]
        for overlap in self.overlaps:
            if labels == [overlap.positions] and start is not None:
                overlap.first += int(start)
                overlap.positions.size = op.type.shape[op.axis.data]
                return self.axes
        return None


def match(product: k.MatmulOp | k.MulOp) -> TransposedConvolution | None:
    labels = [Label(size) for size in product.type.shape]
    if isinstance(product, k.MatmulOp):
        *batch, rows, columns = labels
        inner = Label(k.Tensor.of(product.lhs).shape[-1])
        a = Operand.as_stored(product.lhs, [*batch, rows, inner])
        b = Operand.as_stored(product.rhs, [*batch, inner, columns])
    else:
        a, b = _unbroadcast(product.lhs, labels), _unbroadcast(product.rhs, labels)
        if not all(a.has(label) or b.has(label) for label in leaves(labels)):
            return None
    found = TransposedConvolution(product, a, b, [[label] for label in labels], product)
    while (user := found.last.result.get_user_of_unique_use()) and found.follow(user):
        pass
    return found if found.overlaps else None


def _unbroadcast(value: SSAValue, labels: Sequence[Label]) -> Operand:
    source = value.owner.x if isinstance(value.owner, k.BroadcastOp) else value
    shape = k.Tensor.of(source).shape
    trailing = labels[len(labels) - len(shape) :]
    return Operand(
        source, [label for label, size in zip(trailing, shape, strict=True) if size != 1]
    )
