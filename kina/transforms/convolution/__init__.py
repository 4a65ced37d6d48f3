"""kina-transpose-convolutions: a convolution's input gradient becomes convolutions.

A convolution is a product that reads `kina.windows`. Its input gradient comes out of
differentiation as a product as large as all the windows, and then `kina.overlap_add`. The same
sums are products that read windows of the cotangent, and those store nothing but their result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from kina.dialects import kina as k
from kina.symbolic import fixed, maximum, typical
from kina.transforms.convolution.labels import Label, leaves, matrix_product, summed_product
from kina.transforms.convolution.match import Operand, Overlap, TransposedConvolution, match
from kina.transforms.decompose.phases import MOST_GROUPS, Phases, phases
from kina.transforms.labelled import Labelled
from kina.transforms.simplify import SimplifyPass
from kina.transforms.terms import Term, Terms

_MOST_WORK = 4
"""The new products also multiply the zeros around the cotangent: up to this many times the work."""


class _Axis(NamedTuple):
    """An overlap, whose positions are `[steps, phases]`."""

    overlap: Overlap
    groups: list[Phases]
    steps: Label
    margin: int
    """How many zeros go before the first window."""

    @staticmethod
    def of(overlap: Overlap) -> "_Axis | None":
        length = overlap.positions.size
        groups = phases(overlap.first, length, overlap.taps.size, overlap.stride, overlap.dilation)
        if groups is None:
            return None
        margin = max([0, *(-group.windows[0] for group in groups if group.taps)])
        return _Axis(
            overlap, groups, Label((length + overlap.stride - 1) // overlap.stride), margin
        )


def _is_worthwhile(axes: Sequence[_Axis]) -> bool:
    windows = math.prod(typical(axis.overlap.count.size * axis.overlap.taps.size) for axis in axes)
    work = math.prod(typical(axis.steps.size * axis.overlap.taps.size) for axis in axes)
    return (
        windows > math.prod(typical(axis.overlap.positions.size) for axis in axes)
        and work <= _MOST_WORK * windows
        and math.prod(len(axis.groups) for axis in axes) <= MOST_GROUPS
    )


class _Rewriter:
    def __init__(self, found: TransposedConvolution, axes: Sequence[_Axis]):
        self._found, self._axes = found, axes
        self._emit = Terms(found.last, found.last.location)
        signal, filter = (k.Tensor.of(each.value) for each in (found.signal, found.filter))
        images = signal.size + found.last.type.size
        self._is_mirrored = isinstance(images, int) and images < typical(filter.size)
        """Whether the signal and the result are flipped, in place of a filter that is larger."""

    def result(self) -> Term:
        found = self._found
        signal = self._labelled(found.signal, [overlap.count for overlap in found.overlaps])
        filter = self._labelled(found.filter, [overlap.taps for overlap in found.overlaps])
        for axis in self._axes:
            signal = _padded(signal, axis)
        positions = {overlap.positions for overlap in found.overlaps}
        kept = [
            leaf
            for labels in found.axes
            for label in labels
            for leaf in ([label] if label in positions else leaves([label]))
        ]
        return self._convolve(signal, filter, kept, self._axes).reshape(found.last.type.shape)

    def _labelled(self, operand: Operand, windowed: Sequence[Label]) -> Labelled:
        unit_axes = [label for label in windowed if label.size == 1]
        return Labelled.of(self._emit.term(operand.value), [*unit_axes, *leaves(operand.labels)])

    def _convolve(
        self, signal: Labelled, filter: Labelled, kept: list[Label], axes: Sequence[_Axis]
    ) -> Term:
        """The tensor with the axes `kept`, from a product for each group of phases of `axes`."""
        if not axes:
            is_matmul = isinstance(self._found.product, k.MatmulOp)
            product = (matrix_product if is_matmul else summed_product)(signal, filter, kept)
            return product.arranged([[label] for label in kept])
        axis, *others = axes
        at, parts = kept.index(axis.overlap.positions), list[Term]()
        for group in axis.groups:
            phase, taps = Label(group.width), Label(len(group.taps))
            labels = [*kept[:at], axis.steps, phase, *kept[at + 1 :]]
            if group.taps:
                is_mirrored = self._is_mirrored and len(group.taps) > 1
                windows = _windows(signal, axis, group, taps, is_mirrored)
                weights = _taps(filter, axis, group, taps, phase, is_mirrored)
                part = self._convolve(windows, weights, labels, others)
                parts.append(part.flip(at) if is_mirrored else part)
            else:
                zeros = signal.term.type.with_shape([label.size for label in labels])
                parts.append(self._emit.full(zeros, 0))
        joined = self._emit.concat(parts, at + 1)
        return joined.merge_axes(at).slice(at, 0, axis.overlap.positions.size)


def _padded(signal: Labelled, axis: _Axis) -> Labelled:
    """The signal with zeros for the windows that the edges lack. Its label keeps the old size."""
    count = axis.overlap.count
    lasts = [group.windows[-1] for group in axis.groups if group.taps]
    reach = max(lasts) + axis.steps.size if lasts else 0
    padded = signal.term.pad(signal.axis(count), axis.margin, maximum(reach - count.size, 0))
    return signal._replace(term=padded)


def _windows(
    signal: Labelled, axis: _Axis, group: Phases, taps: Label, is_mirrored: bool
) -> Labelled:
    count, start = axis.overlap.count, axis.margin + group.windows[0]
    sizes, steps = (axis.steps.size, taps.size), (1, group.windows.step)
    term, at = signal.term, signal.axis(count)
    if is_mirrored:
        stop = start + axis.steps.size + (taps.size - 1) * group.windows.step
        term, start = term.flip(at), fixed(term.type.shape[at] - stop)
    windows = term.windows(at, start, sizes, steps)
    return signal.relabelled(windows, count, axis.steps, taps)


def _taps(
    filter: Labelled, axis: _Axis, group: Phases, taps: Label, phase: Label, is_mirrored: bool
) -> Labelled:
    at, sizes = filter.axis(axis.overlap.taps), (taps.size, phase.size)
    chosen = filter.term.windows(at, group.taps[0], sizes, (group.taps.step, 1))
    return filter.relabelled(
        chosen if is_mirrored else chosen.flip(at), axis.overlap.taps, taps, phase
    )


def _rewrite(product: k.MatmulOp | k.MulOp) -> bool:
    """Gives whether it did. The old ops are left unused."""
    if not product.type.size or not (found := match(product)):
        return False
    axes = [axis for overlap in found.overlaps if (axis := _Axis.of(overlap))]
    if len(axes) < len(found.overlaps) or not _is_worthwhile(axes):
        return False
    found.last.result.replace_all_uses_with(_Rewriter(found, axes).result().value)
    return True


class TransposeConvolutionsPass(ModulePass):
    """Turn a product that is overlap-added into products that read windows."""

    name = "kina-transpose-convolutions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        products = [each for each in op.walk() if isinstance(each, k.MatmulOp | k.MulOp)]
        if sum(map(_rewrite, products)):
            SimplifyPass().apply(ctx, op)
