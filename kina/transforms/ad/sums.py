"""Sums of cotangents. Sparse parts wait until the sum is needed, so none is padded with zeros."""

from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.symbolic import Size, at_most, maximum, typical
from kina.transforms.editing import may_be_long
from kina.transforms.terms import Term, Terms


def wide(tensor: k.Tensor, terms: Size = 2) -> k.Tensor:
    """The type in which that many cotangents of `tensor` are summed."""
    if may_be_long(terms) and tensor.dtype.is_float:
        return tensor.with_dtype(k.DType.F64)
    return tensor.with_dtype(k.DType.F32) if tensor.dtype.is_half else tensor


def widen(term: Term, terms: Size = 2) -> Term:
    return term.cast(wide(term.type, terms).dtype)


def _add(total: Term, part: Term) -> Term:
    if total.type.dtype is k.DType.Bool:
        return total.apply(k.OrOp, part)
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
class Sum:
    """Its parts are floating, or else all Bool, and then their sum is their union."""

    dense: Term | None = None
    windows: list[Window] = field(default_factory=list[Window])
    rows: list[Rows] = field(default_factory=list[Rows])
    dense_terms: Size = 0
    """How many terms the dense parts are sums of, together."""
    longest_part: Size = 0
    """The most terms that one of them is a sum of."""

    def add(self, part: Part, terms: Size = 1) -> None:
        if isinstance(part, Window):
            self.windows.append(part)
        elif isinstance(part, Rows):
            self.rows.append(part)
        else:
            self.dense_terms += terms
            self.longest_part = maximum(self.longest_part, terms)
            self.dense = _add(widen(self.dense, self.dense_terms), part) if self.dense else part

    def sparse_terms(self, tensor: k.Tensor) -> Size:
        """The most terms that the sparse parts may add to one element, one after another."""
        groups = self._windows_by_axis()
        overlaps = sum(1 if _gaps(group, tensor) else len(group) for group in groups)
        return overlaps + sum(k.Tensor.of(part.positions).size for part in self.rows)

    def _windows_by_axis(self) -> list[list[Window]]:
        axes = sorted({window.axis for window in self.windows})
        return [[window for window in self.windows if window.axis == axis] for axis in axes]

    def total(self, tensor: k.Tensor, emit: Terms, is_final: bool = False) -> Term:
        """The sum, in the dtype of `tensor` or a wider one. A final sum is about to be rounded."""
        # One last part is rounded as it is added, and the rest of a half type is left untouched.
        sparse = len(self.windows) + len(self.rows)
        widens = not (is_final and self.dense and sparse == 1)
        # The back end widens one long scatter, but does not see that several make a long sum.
        terms = self.sparse_terms(tensor) if sparse > 1 else 1
        loose: list[Window] = []
        for windows in self._windows_by_axis():
            if joined := _join(windows, tensor, allow_gaps=self.dense is None):
                self.add(joined)
            else:
                loose += windows
        if self.dense is None and loose:
            axis, start, term = loose.pop()
            self.dense = emit.full(tensor, 0).update_slice(axis, start, term)
        total = self.dense or emit.full(wide(tensor, terms), 0)
        for axis, start, term in loose:
            total = widen(total, terms) if widens else total
            old = total.slice(axis, start, term.type.shape[axis])
            total = total.update_slice(axis, start, _add(old, term).cast(total.type.dtype))
        for shape, positions, term in self.rows:
            table = (widen(total, terms) if widens else total).reshape(shape)
            updates = term.cast(table.type.dtype).value
            total = emit(k.ScatterAddOp(table.value, positions, updates)).reshape(tensor.shape)
        return total


def _gaps(windows: list[Window], tensor: k.Tensor) -> list[tuple[Size, Term | None]]:
    """Each window in order, and then none, with the gap before it.

    Empty unless the windows have starts that are sizes, and provably do not overlap.
    """
    axis = windows[0].axis
    placed: list[tuple[Size, Term]] = []
    for window in windows:
        if (start := k.size_in(window.start)) is None:
            return []
        placed.append((start, window.term))
    placed.sort(key=lambda pair: typical(pair[0]))
    ends = [0, *(start + term.type.shape[axis] for start, term in placed)]
    following = [*placed, (tensor.shape[axis], None)]
    gaps = [(start - end, term) for (start, term), end in zip(following, ends, strict=True)]
    # Every window is within the tensor, so the first gap and the last need no proof.
    return gaps if all(at_most(0, gap) for gap, _ in gaps[1:-1]) else []


def _join(windows: list[Window], tensor: k.Tensor, allow_gaps: bool) -> Term | None:
    """One concatenation of `windows`, if they can be laid side by side."""
    axis, emit, gaps = windows[0].axis, windows[0].term.emit, _gaps(windows, tensor)
    if not gaps or (any(gap for gap, _ in gaps) and not allow_gaps):
        return None
    parts: list[Term] = []
    for gap, term in gaps:
        if gap:
            parts.append(emit.full(tensor.with_size(axis, gap), 0))
        if term:
            parts.append(term)
    return emit(k.ConcatOp(*(part.value for part in parts), axis=axis))
