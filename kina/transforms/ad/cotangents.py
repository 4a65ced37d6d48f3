"""Sums of cotangents. Sparse parts wait until the sum is needed, so none is padded with zeros."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.transforms.editing import LONGEST_F32_SUM
from kina.transforms.terms import Term, Terms


def wide(tensor: k.Tensor, terms: int = 2) -> k.Tensor:
    """The type in which that many cotangents of `tensor` are summed."""
    if terms > LONGEST_F32_SUM:
        return tensor.with_dtype(k.DType.F64)
    return tensor.with_dtype(k.DType.F32) if tensor.dtype.is_half else tensor


def widen(term: Term) -> Term:
    return term.cast(wide(term.type).dtype)


def _add(total: Term, part: Term) -> Term:
    total, part = widen(total), widen(part)
    dtype = max(total.type.dtype, part.type.dtype, key=lambda dtype: dtype.itemsize)
    return total.cast(dtype) + part.cast(dtype)


class Window(NamedTuple):
    """The cotangent of a slice."""

    axis: int
    start: SSAValue
    term: Term


class Rows(NamedTuple):
    """The cotangent of a gather from the tensor, seen in the shape `table`."""

    table: k.Shape
    positions: SSAValue
    term: Term


Part = Term | Window | Rows


@dataclass
class _Sum:
    dense: Term | None = None
    windows: list[Window] = field(default_factory=list[Window])
    rows: list[Rows] = field(default_factory=list[Rows])

    def add(self, part: Part) -> None:
        if isinstance(part, Window):
            self.windows.append(part)
        elif isinstance(part, Rows):
            self.rows.append(part)
        else:
            self.dense = part if self.dense is None else _add(self.dense, part)

    def total(self, tensor: k.Tensor, emit: Terms, is_final: bool = False) -> Term:
        """The sum, in the dtype of `tensor` or a wider one. A final sum is about to be rounded."""
        # One last part is rounded as it is added, and the rest of a half type is left untouched.
        widens = not (is_final and self.dense and len(self.windows) + len(self.rows) == 1)
        loose: list[Window] = []
        for axis in sorted({window.axis for window in self.windows}):
            windows = [window for window in self.windows if window.axis == axis]
            if joined := _join(windows, tensor, allow_gaps=self.dense is None):
                self.add(joined)
            else:
                loose += windows
        if self.dense is None and loose:
            axis, start, term = loose.pop()
            self.dense = emit.full(tensor, 0).update_slice(axis, start, term)
        total = self.dense or emit.full(wide(tensor), 0)
        for axis, start, term in loose:
            total = widen(total) if widens else total
            old = total.slice(axis, start, term.type.shape[axis])
            total = total.update_slice(axis, start, _add(old, term).cast(total.type.dtype))
        for shape, positions, term in self.rows:
            table = (widen(total) if widens else total).reshape(shape)
            updates = term.cast(table.type.dtype).value
            total = emit(k.ScatterAddOp(table.value, positions, updates)).reshape(tensor.shape)
        return total


def _join(windows: list[Window], tensor: k.Tensor, allow_gaps: bool) -> Term | None:
    """One concatenation of `windows`, if they have constant starts and do not overlap."""
    axis, emit = windows[0].axis, windows[0].term.emit
    placed: list[tuple[int, Term]] = []
    for window in windows:
        if (start := k.number_of(window.start)) is None:
            return None
        placed.append((int(start), window.term))
    placed.sort(key=lambda pair: pair[0])
    ends = [0, *(start + term.type.shape[axis] for start, term in placed)]
    starts = [*(start for start, _ in placed), tensor.shape[axis]]
    gaps = [start - end for start, end in zip(starts, ends, strict=True)]
    if min(gaps) < 0 or (max(gaps) > 0 and not allow_gaps):
        return None
    parts: list[SSAValue] = []
    for index, gap in enumerate(gaps):
        if gap:
            parts.append(emit.full(tensor.with_size(axis, gap), 0).value)
        if index < len(placed):
            parts.append(placed[index][1].value)
    return emit(k.ConcatOp(*parts, axis=axis))


class Cotangents:
    """The cotangents that one block has gathered so far. A value without one has zero."""

    def __init__(self, emit: Terms, active: set[SSAValue]):
        self._emit = emit
        self._active = active
        self._sums: dict[SSAValue, _Sum] = {}

    def __iter__(self) -> Iterator[SSAValue]:
        return iter(list(self._sums))

    def __contains__(self, value: SSAValue) -> bool:
        return value in self._sums

    def add(self, value: SSAValue, part: Part) -> None:
        if value in self._active and not (isinstance(part, Term) and part.number == 0):
            self._sums.setdefault(value, _Sum()).add(part)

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

        Sparse parts stay, and are added to what the region gives.
        """
        taken: dict[SSAValue, Term] = {}
        for value in values:
            if (parts := self._sums.get(value)) and parts.dense:
                taken[value], parts.dense = parts.dense, None
        return taken

    def take_rows(self, value: SSAValue) -> list[Rows]:
        """Remove the cotangent of `value`, if it is only that of gathers. Otherwise give none."""
        parts = self._sums[value]
        return [] if parts.dense or parts.windows else self._sums.pop(value).rows

    def take(self, value: SSAValue) -> Term | None:
        return self.take_or_zeros(value) if value in self._sums else None

    def take_unrounded(self, value: SSAValue) -> Term:
        """Remove the cotangent of `value`, in whichever dtype its parts were summed."""
        own = k.Tensor.of(value)
        if value not in self._sums:
            return self._emit.full(own, 0)
        return self._sums.pop(value).total(own, self._emit)

    def take_wide(self, value: SSAValue, terms: int = 2) -> Term:
        """Remove the cotangent of `value`, as a sum that more will be added to."""
        return self.take_or_zeros(value, wide(k.Tensor.of(value), terms))
