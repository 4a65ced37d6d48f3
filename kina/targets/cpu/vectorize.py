"""Rewrites a kernel's `linalg.generic` as loops on vectors along its last axis.

LLVM's own vectoriser would need to be promised that no operands alias, and a result may be the very
buffer of a parameter. Here each iteration loads before it stores, so that is simply correct;
short and odd rows use masks; and the order of a reduction is fixed by the target alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects import vector
from xdsl.dialects.builtin import ModuleOp, f64, i1
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from kina.codegen.math import FUNCTIONS
from kina.dialects.builder import Builder, element_type, vector_of
from kina.targets.cpu.lanes import Lanes
from kina.targets.cpu.tile_loops import RUN_TIME_ROW_ATTRIBUTE, WINDOWS_ATTRIBUTE
from kina.targets.cpu.vector_body import VectorBody
from kina.targets.cpu.vector_windows import WindowVectorizer

_RUN = 128
"""Terms that one lane adds up before their sum is set aside, in a row of a run-time length."""

_Iteration = Callable[[Builder, SSAValue, Sequence[SSAValue]], Sequence[SSAValue]]


def _resized(e: Builder, x: SSAValue, like: SSAValue) -> SSAValue:
    """In the precision of `like`."""
    if x.type == like.type:
        return x
    element = element_type(like.type)
    return e.convert("extf" if element == f64 else "truncf", x, element)


class _Vectorizer(VectorBody):
    """With `is_short`, a row is known to fit in one vector."""

    def __init__(self, op: linalg.GenericOp, lanes: int, is_short: bool = False):
        super().__init__(op)
        self._is_short, length = is_short, self._sizes[-1]
        most_held = 2 * lanes
        # Polynomials and reductions are chains of dependent ops. A second register's chain runs
        # while the first one waits.
        longest = length if isinstance(length, int) else lanes if is_short else math.inf
        if any(op.name in FUNCTIONS and op.results[0] in self._varying for op in self._ops):
            lanes *= 2 if longest >= 4 * lanes else 1
        elif self.across and longest >= 16 * lanes:
            lanes *= 2
        down = [
            n
            for n, m in enumerate(self._outputs)
            if self._combines[n] and self._last in m.loops and self._last - 1 not in m.loops
        ]
        self._down = down if self._last and isinstance(length, int) and length <= most_held else []
        """The sums down the columns of short rows. Each row is then one vector, and they stay in
        registers, since a load would have to wait for the masked store of the row before."""
        self._held: dict[int, SSAValue] = {}
        if isinstance(length, int):
            lanes = min(most_held if self._down else lanes, 1 << (length - 1).bit_length())
        self._lanes = lanes

    @property
    def lanes(self) -> int:
        return self._lanes

    @property
    def length(self) -> int | SSAValue:
        return self._sizes[-1]

    def emit(self, e: Builder, indices: Sequence[SSAValue] = ()) -> list[SSAValue]:
        if self._down and len(indices) == self._last - 1:
            self._rows_with_held_sums(e, indices)
        elif len(indices) < self._last:
            e.loop(self._sizes[len(indices)], lambda e, i, _: self.emit(e, [*indices, i]))
        else:
            self._row(e, indices)
        return []

    def _rows_with_held_sums(self, e: Builder, outer: Sequence[SSAValue]) -> None:
        def row(e: Builder, index: SSAValue, sums: Sequence[SSAValue]) -> list[SSAValue]:
            self._held = dict(zip(self._down, sums, strict=True))
            self._row(e, [*outer, index])
            return list(self._held.values())

        length, mask = e.constant(cast(int, self._sizes[-1])), None
        if self._sizes[-1] != self._lanes:
            mask = e.value("vector.create_mask", [length], vector_of(i1, self._lanes))
        lanes, at = Lanes(e, self._lanes, mask), [*outer, e.constant(0), e.constant(0)]
        outputs = [self._outputs[n] for n in self._down]
        sums = e.loop(self._sizes[-2], row, [lanes.load(memory, at) for memory in outputs])
        for memory, total in zip(outputs, sums, strict=True):
            lanes.store(total, memory, at)

    def _row(self, e: Builder, outer: Sequence[SSAValue]) -> None:
        lanes, length, start = self._lanes, self._sizes[-1], [*outer, e.constant(0)]
        uniform = self._uniform(e, outer)

        def iteration(
            e: Builder, at: SSAValue, sums: Sequence[SSAValue], mask: SSAValue | None = None
        ):
            return self._iteration(e, [*outer, at], mask, dict(uniform), sums)

        def tail(e: Builder, at: SSAValue, left: SSAValue, sums: Sequence[SSAValue]):
            return iteration(
                e, at, sums, e.value("vector.create_mask", [left], vector_of(i1, lanes))
            )

        sums: Sequence[SSAValue] = [self._identity(e, n) for n in self.across]
        if isinstance(length, int):
            whole = length - length % lanes
            if whole == lanes and self._down:
                sums = iteration(e, start[-1], sums)
            elif whole:
                sums = e.loop(whole, iteration, sums, lanes)
            if whole < length:
                sums = tail(e, e.constant(whole), e.constant(length - whole), sums)
        elif self._is_short:
            sums = tail(e, start[-1], length, sums)
        else:
            left = e("remui", length, lanes)
            end = e("subi", length, left)
            most = self._whole_vectors(e, end, iteration, sums)
            sums = e.when(e.compare("ne", left, 0), lambda e: tail(e, end, left, most), most)
        for n, partial in zip(self.across, sums, strict=True):
            self._reduce_lanes(e, n, partial, start)

    def _whole_vectors(
        self, e: Builder, end: SSAValue, iteration: _Iteration, starts: Sequence[SSAValue]
    ) -> Sequence[SSAValue]:
        """A sum of floats may be of any length, so it is taken in runs, which add up in F64."""
        lanes, step = self._lanes, _RUN * self._lanes
        is_sum = [self._combiner(n) == "addf" for n in self.across]
        if not any(is_sum):
            return e.loop(end, iteration, starts, lanes)

        def run(e: Builder, first: SSAValue, totals: Sequence[SSAValue]) -> list[SSAValue]:
            count = e("minui", e("subi", end, first), step)
            fresh = [a if adds else b for adds, a, b in zip(is_sum, starts, totals, strict=True)]
            parts = e.loop(
                count, lambda e, at, x: iteration(e, e("addi", first, at), x), fresh, lanes
            )
            return [
                e("addf", total, _resized(e, part, total)) if adds else part
                for adds, total, part in zip(is_sum, totals, parts, strict=True)
            ]

        zero = e.constant(0, vector_of(f64, lanes))
        wide = [zero if adds else start for adds, start in zip(is_sum, starts, strict=True)]
        return [
            _resized(e, *pair) for pair in zip(e.loop(end, run, wide, step), starts, strict=True)
        ]

    def _reduce_lanes(self, e: Builder, n: int, partial: SSAValue, at: Sequence[SSAValue]) -> None:
        combine, place = cast(Operation, self._combines[n]), self._outputs[n].at(at)
        name, type = self._combiner(n), self._results[n].type
        kind = vector.CombiningKindAttr(vector.CombiningKindFlag("add" if "add" in name else name))
        flags = {key: value for key, value in combine.properties.items() if key == "fastmath"}
        total = e.value("vector.reduction", [partial], type, kind=kind, **flags)
        e.create("memref.store", [e(name, e.value("memref.load", place, type), total), *place])

    def _iteration(
        self,
        e: Builder,
        at: Sequence[SSAValue],
        mask: SSAValue | None,
        values: dict[SSAValue, SSAValue],
        sums: Sequence[SSAValue],
    ) -> list[SSAValue]:
        lanes = Lanes(e, self._lanes, mask)
        following: list[SSAValue] = []
        results = self._evaluate(lanes, at, values, self._results)
        for n, (memory, value) in enumerate(zip(self._outputs, results, strict=True)):
            if n in self.across:
                old = sums[len(following)]
                new = e(self._combiner(n), old, value)
                following.append(e.select(mask, new, old) if mask else new)
            elif n in self._held:
                self._held[n] = e(self._combiner(n), self._held[n], value)
            elif self._combines[n]:
                lanes.store(e(self._combiner(n), lanes.load(memory, at), value), memory, at)
            else:
                lanes.store(value, memory, at)
        return following


@dataclass
class VectorizeGeneric(RewritePattern):
    lanes: int

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, linalg.GenericOp) and op.iterator_types.data and not op.results:
            e, any_row = Builder.before(op), _Vectorizer(op, self.lanes)
            if WINDOWS_ATTRIBUTE in op.attributes and not any_row.across:
                WindowVectorizer(op, self.lanes).emit(e)
            elif RUN_TIME_ROW_ATTRIBUTE in op.attributes and any_row.lanes > self.lanes:
                short_row = _Vectorizer(op, self.lanes, is_short=True)
                e.when(e.compare("ule", any_row.length, self.lanes), short_row.emit)
                e.when(e.compare("ugt", any_row.length, self.lanes), any_row.emit)
            else:
                any_row.emit(e)
            rewriter.erase(op)


@dataclass(frozen=True)
class VectorizePass(ModulePass):
    """Rewrite the loops of kernels on vectors of `lanes` elements."""

    name = "kina-vectorize"
    lanes: int = 8

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(VectorizeGeneric(self.lanes), apply_recursively=False).rewrite_module(
            op
        )
