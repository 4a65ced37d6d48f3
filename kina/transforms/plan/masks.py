"""Finds which blocks of attention's scores are wholly masked, and which are wholly seen.

A score is masked where the region makes it `-inf`. The analysis understands
comparisons of sums of positions, constants and run-time scalars, joined by `and`, `or` and `not`.
Any other condition is unknown, so that a kernel skips less but stays right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, cast

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerType, i1, i64
from xdsl.ir import Operation, SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder, constant_of
from kina.dialects.kina.attention import FIRST_INPUT
from kina.dialects.plan.scalars import yielded
from kina.symbolic import Size, fixed

_LARGEST_SCALAR = 1 << 22
"""Sums of such scalars neither wrap nor round. A comparison with a larger one is unknown.

A position along an axis of a run-time size is treated in the same way.
"""
_EXACT_FLOATS = 1 << 24
_PREDICATES = {"cmpi": arith.CMPI_COMPARISON_OPERATIONS, "cmpf": arith.CMPF_COMPARISON_OPERATIONS}


class _Sum(NamedTuple):
    """`constant` plus multiples of the region's arguments. It lies from `low` to `high`."""

    terms: dict[SSAValue, int]
    constant: int
    low: int
    high: int

    @staticmethod
    def of(number: int) -> "_Sum":
        return _Sum({}, number, number, number)

    def plus(self, other: "_Sum") -> "_Sum":
        terms = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in self.terms | other.terms}
        return _Sum(terms, *(a + b for a, b in zip(self[1:], other[1:], strict=True)))

    def times(self, factor: int) -> "_Sum":
        terms = {x: factor * own for x, own in self.terms.items()}
        return _Sum(terms, factor * self.constant, *sorted((factor * self.low, factor * self.high)))


class _Joined(NamedTuple):
    """Whether all of `parts` hold, or else any."""

    needs_all: bool
    parts: "list[_Condition]"


_Condition = _Sum | _Joined | None
"""A sum stands for `sum >= 0`, and None for an unknown condition."""


class _Span(NamedTuple):
    start: SSAValue
    stop: SSAValue


class Ranges(NamedTuple):
    """Positions along one axis, in increasing order, as `i64`.

    All is masked outside `[start, stop)`, and `Mask.seen` holds inside `[seen_start, seen_stop)`.
    """

    start: SSAValue
    seen_start: SSAValue
    seen_stop: SSAValue
    stop: SSAValue


def _parts(value: SSAValue) -> tuple[str, list[SSAValue]]:
    op = value.owner
    if not isinstance(op, Operation):
        return "", []
    return op.name.removeprefix("arith."), [*op.operands]


def _negated(value: SSAValue) -> SSAValue | None:
    match _parts(value):
        case "xori", [x, other] | [other, x] if value.type == i1 and constant_of(other):
            return x
        case _:
            return None


def _tested(condition: SSAValue) -> SSAValue | None:
    """The `x` of `x != 0`."""
    op = condition.owner
    if isinstance(op, arith.CmpiOp) and _PREDICATES["cmpi"][op.predicate.value.data] == "ne":
        return op.lhs if constant_of(op.rhs) == 0 else None
    return None


def _needs(score: SSAValue) -> Iterator[tuple[SSAValue, bool]]:
    """Conditions, each with the value that it must have for `score` not to be `-inf`."""
    match _parts(score):
        case "select", [condition, kept, other] if constant_of(other) == -math.inf:
            yield from (*_conjuncts(condition, True), *_needs(kept))
        case "select", [condition, other, kept] if constant_of(other) == -math.inf:
            yield from (*_conjuncts(condition, False), *_needs(kept))
        case "addf", [a, b]:  # a masked term that is not finite need not reach the result
            yield from (*_needs(a), *_needs(b))
        case "subf" | "extf" | "truncf", [x, *_]:
            yield from _needs(x)
        case "mulf" | "divf", [x, factor] if 0 < (constant_of(factor) or 0) < math.inf:
            yield from _needs(x)
        case "mulf", [factor, x] if 0 < (constant_of(factor) or 0) < math.inf:
            yield from _needs(x)
        case _:
            pass


def _conjuncts(condition: SSAValue, truth: bool) -> Iterator[tuple[SSAValue, bool]]:
    name, operands = _parts(condition)
    if (inner := _negated(condition)) is not None:
        yield from _conjuncts(inner, not truth)
    elif name == ("andi" if truth else "ori"):
        yield from (pair for x in operands for pair in _conjuncts(x, truth))
    else:
        yield condition, truth


class Mask:
    """What the region `scores` of an op hides.

    `scalars` are the positions among the op's inputs whose elements `keys` and `queries` need.
    `seen` gives the conditions in the region that are constant in a wholly seen block.
    `stored` are the positions of the inputs that mask a score by being 0, as a Bool tensor does.
    """

    def __init__(self, op: plan.ScoredOp):
        arguments, (*_, t, n) = op.scores.block.args, op.score_shape
        _, self._query, self._key = arguments[:FIRST_INPUT]
        self._inputs = arguments[FIRST_INPUT:]
        self._sizes: dict[SSAValue, Size] = {self._query: t, self._key: n}
        self._sums: dict[SSAValue, _Sum | None] = {
            x: _Sum({x: 1}, 0, 0, size - 1 if isinstance(size, int) else _LARGEST_SCALAR)
            for x, size in self._sizes.items()
        }
        for x, view in zip(self._inputs, op.inputs, strict=True):
            if isinstance(x.type, IntegerType) and not any(view.strides[-2:]):
                self._sums[x] = _Sum({x: 1}, 0, -_LARGEST_SCALAR, _LARGEST_SCALAR)
        needs = dict(_needs(yielded(op.scores.block)[0]))
        known = {x: found for x, truth in needs.items() if (found := self._condition(x, truth))}
        self.seen = {x: needs[x] for x in known}
        self._visible = _Joined(True, list(known.values()))
        used = set(_arguments_of(self._visible))
        self.scalars = [position for position, x in enumerate(self._inputs) if x in used]
        tested = {_tested(x) for x, truth in needs.items() if truth}
        self.stored = [position for position, x in enumerate(self._inputs) if x in tested]

    def keys(
        self,
        e: Builder,
        first: SSAValue,
        last: SSAValue,
        scalars: Mapping[int, SSAValue],
        count: SSAValue | None = None,
    ) -> Ranges:
        """The keys of the queries from `first` to `last`, both included and both `i64`.

        If the number of keys is a run-time size, `count` must hold it, as an `i64` too.
        """
        return self._ranges(e, self._key, (first, last), scalars, count)

    def queries(
        self,
        e: Builder,
        first: SSAValue,
        last: SSAValue,
        scalars: Mapping[int, SSAValue],
        count: SSAValue | None = None,
    ) -> Ranges:
        """The same as `keys`, with queries and keys swapped."""
        return self._ranges(e, self._query, (first, last), scalars, count)

    def _ranges(
        self,
        e: Builder,
        axis: SSAValue,
        across: tuple[SSAValue, SSAValue],
        scalars: Mapping[int, SSAValue],
        count: SSAValue | None,
    ) -> Ranges:
        known: dict[SSAValue, SSAValue] = {
            self._inputs[position]: x if x.type == i64 else e.convert("extsi", x, i64)
            for position, x in scalars.items()
            if position in self.scalars
        }
        count = count or e.constant(fixed(self._sizes[axis]), i64)
        ends = ((count if x is axis else across[1], size) for x, size in self._sizes.items())
        unbounded = [end for end, size in ends if not isinstance(size, int)]
        maybe, surely = _Solver(e, axis, count, across, known, unbounded).spans(self._visible)
        stop = e("maxsi", maybe.stop, maybe.start)
        seen_start = e("minsi", e("maxsi", surely.start, maybe.start), stop)
        seen_stop = e("minsi", e("maxsi", surely.stop, seen_start), stop)
        return Ranges(maybe.start, seen_start, seen_stop, stop)

    def _sum(self, value: SSAValue) -> _Sum | None:
        if value not in self._sums:
            found, type = self._combined(value), value.type
            limit = 1 << (type.bitwidth - 1) if isinstance(type, IntegerType) else _EXACT_FLOATS
            fits = found and max(-found.low, found.high) < min(limit, 1 << 48)
            self._sums[value] = found if fits else None
        return self._sums[value]

    def _combined(self, value: SSAValue) -> _Sum | None:
        if (number := constant_of(value)) is not None:
            return _Sum.of(int(number)) if float(number).is_integer() else None
        name, operands = _parts(value)
        sums = [self._sum(x) for x in operands if x.type != i1]
        match name, sums:
            case "addi" | "addf", [_Sum() as a, _Sum() as b]:
                return a.plus(b)
            case "subi" | "subf", [_Sum() as a, _Sum() as b]:
                return a.plus(b.times(-1))
            case "muli" | "mulf", [_Sum() as a, _Sum() as b] if not (a.terms and b.terms):
                return b.times(a.constant) if b.terms else a.times(b.constant)
            case "extsi" | "trunci" | "sitofp", [x]:
                return x
            case "extui" | "uitofp", [_Sum() as x] if x.low >= 0:
                return x
            case _:
                return None

    def _condition(self, value: SSAValue, truth: bool) -> _Condition:
        """The condition that `value` is `truth`."""
        if (inner := _negated(value)) is not None:
            return self._condition(inner, not truth)
        name, operands = _parts(value)
        if name in ("andi", "ori"):
            parts = [self._condition(x, truth) for x in operands]
            return _Joined((name == "andi") == truth, parts) if any(parts) else None
        if name not in _PREDICATES:
            return None
        a, b = map(self._sum, operands)
        predicate = _PREDICATES[name][cast(arith.CmpiOp, value.owner).predicate.value.data]
        if not a or not b or (name == "cmpi" and predicate[0] == "u" and min(a.low, b.low) < 0):
            return None
        return _comparison(predicate[-2:], a.plus(b.times(-1)), truth)


def _comparison(predicate: str, difference: _Sum, truth: bool) -> _Condition:
    """Compares `difference` with 0."""
    opposites = {"ge": "lt", "lt": "ge", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}
    if predicate not in opposites:
        return None
    ge, le = difference, difference.times(-1)
    gt, lt = ge.plus(_Sum.of(-1)), le.plus(_Sum.of(-1))
    eq, ne = _Joined(True, [ge, le]), _Joined(False, [gt, lt])
    conditions = {"ge": ge, "le": le, "gt": gt, "lt": lt, "eq": eq, "ne": ne}
    return conditions[predicate if truth else opposites[predicate]]


def _arguments_of(condition: _Condition) -> Iterator[SSAValue]:
    if isinstance(condition, _Sum):
        yield from condition.terms
    elif condition:
        yield from (x for part in condition.parts for x in _arguments_of(part))


class _Solver:
    """Emits the span of `axis` where a condition may hold, and one where it surely does.

    The other position is anywhere in `across`. A span is empty unless `start < stop`. Nothing is
    known if one of the positions `unbounded` is too large.
    """

    def __init__(
        self,
        e: Builder,
        axis: SSAValue,
        count: SSAValue,
        across: tuple[SSAValue, SSAValue],
        scalars: Mapping[SSAValue, SSAValue],
        unbounded: Sequence[SSAValue],
    ):
        self._e, self._axis, self._across, self._scalars = e, axis, across, scalars
        self._all = _Span(e.constant(0, i64), count)
        self._none = _Span(self._all.start, self._all.start)
        self._unbounded = unbounded

    def spans(self, condition: _Condition) -> tuple[_Span, _Span]:
        if condition is None:
            return self._all, self._none
        if isinstance(condition, _Sum):
            return self._half_line(condition)
        if not condition.parts:
            return self._all, self._all
        maybe, surely = zip(*map(self.spans, condition.parts), strict=True)
        if condition.needs_all:
            return reduce(self._overlap, maybe), reduce(self._overlap, surely)
        return reduce(self._hull, maybe), reduce(self._longer, surely)

    def _half_line(self, total: _Sum) -> tuple[_Span, _Span]:
        e, coefficient = self._e, total.terms.get(self._axis, 0)
        most = least = e.constant(total.constant, i64)
        in_range = e.constant(1, i1)
        for position in self._unbounded:
            in_range = e("andi", in_range, e.compare("sle", position, _LARGEST_SCALAR))
        for x, factor in total.terms.items():
            if x is self._axis:
                continue
            ends = self._across
            if (scalar := self._scalars.get(x)) is not None:
                ends = scalar, scalar
                is_small = e.compare("ule", e("addi", scalar, _LARGEST_SCALAR), 2 * _LARGEST_SCALAR)
                in_range = e("andi", in_range, is_small)
            low, high = ends if factor > 0 else reversed(ends)
            most = e("addi", most, e("muli", high, factor))
            least = e("addi", least, e("muli", low, factor))
        maybe, surely = (self._solved(coefficient, rest) for rest in (most, least))
        return self._choose(in_range, maybe, self._all), self._choose(in_range, surely, self._none)

    def _solved(self, coefficient: int, rest: SSAValue) -> _Span:
        """Where `coefficient * position + rest >= 0`."""
        e, (zero, size) = self._e, self._all
        if coefficient == 0:
            return self._choose(e.compare("sge", rest, 0), self._all, self._none)
        reach = (
            e("subi", coefficient - 1, rest) if coefficient > 0 else e("subi", rest, coefficient)
        )
        bound = e("minsi", e("divui", e("maxsi", reach, 0), abs(coefficient)), size)
        return _Span(bound, size) if coefficient > 0 else _Span(zero, bound)

    def _choose(self, condition: SSAValue, a: _Span, b: _Span) -> _Span:
        return _Span(*(self._e.select(condition, x, y) for x, y in zip(a, b, strict=True)))

    def _overlap(self, a: _Span, b: _Span) -> _Span:
        return _Span(self._e("maxsi", a.start, b.start), self._e("minsi", a.stop, b.stop))

    def _hull(self, a: _Span, b: _Span) -> _Span:
        e = self._e
        both = _Span(e("minsi", a.start, b.start), e("maxsi", a.stop, b.stop))
        return self._choose(e.compare("sge", *a), b, self._choose(e.compare("sge", *b), a, both))

    def _longer(self, a: _Span, b: _Span) -> _Span:
        lengths = (self._e("subi", span.stop, span.start) for span in (a, b))
        return self._choose(self._e.compare("sge", *lengths), a, b)
