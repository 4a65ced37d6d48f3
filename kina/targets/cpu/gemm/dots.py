"""The dot products of a few vectors with many, for a matrix that is read once along its rows."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

from xdsl.dialects.builtin import i8, i16, i64
from xdsl.ir import SSAValue

from kina.codegen.symbols import POINTER
from kina.targets.cpu.gemm.arithmetic import add, multiply_add, widen, zeros
from kina.targets.cpu.gemm.notation import Integer, KernelBuilder, Pointer
from kina.targets.cpu.gemm.tiling import Tiling

GROUP = 4
"""How many rows are read side by side. Memory is fastest with several streams in flight."""

MOST_ROWS = 6
"""Of A. With more, tiles are faster, unless the sums are long."""

_SIGNATURE = POINTER, POINTER, POINTER, *[i64] * 7


def height(tiling: Tiling) -> int:
    """How many rows of A take one turn on a group. Their sums fill half of the registers."""
    return tiling.target.vector_registers // (2 * GROUP)


def emit(e: KernelBuilder) -> None:
    heights = sorted({1, 2, height(e.tiling)})
    for half in None, *e.tiling.halves:
        name, stored = (f"dots_{half}", i16) if half else ("dots", e.tiling.element)
        with e.function(name, _SIGNATURE) as ((a, b, sums), integers):
            a_stride, a_count, b_stride, b_count, depth, ahead, pace = integers
            # A short group repeats its last row, and so does a short turn.
            starts = ((b_count - 1).at_most(row) * b_stride for row in range(GROUP))
            rows = [(b.to(i8) + start).to(stored) for start in starts]
            for fewer, count in pairwise([0, *heights]):
                with e.if_(a_count - (fewer + 1), "ult", count - fewer):
                    xs = [a + (a_count - 1).at_most(row) * a_stride for row in range(count)]
                    lanes = _multiply_lanes(e, xs, rows, depth, half, _Prefetch(ahead, pace))
                    sums.store(_sum_each(e, lanes))


class _Prefetch(NamedTuple):
    """In bytes of each row: where it starts, and how far it goes on for each vector read."""

    ahead: Integer
    pace: Integer


def _load(e: KernelBuilder, at: Pointer, mask: SSAValue | None, half: str | None) -> SSAValue:
    return widen(e, at.load_masked(mask) if mask else at.load(e.tiling.lanes), half)


def _multiply_lanes(
    e: KernelBuilder,
    xs: list[Pointer],
    rows: list[Pointer],
    depth: Integer,
    half: str | None,
    prefetch: _Prefetch,
) -> Sequence[SSAValue]:
    """For each of `xs` and each row, a vector whose lanes add up to their dot product."""

    def add_products(
        k: Integer, sums: Sequence[SSAValue], mask: SSAValue | None = None
    ) -> list[SSAValue]:
        left = [_load(e, x + k, mask, None) for x in xs]
        right = [_load(e, row + k, mask, half) for row in rows]
        terms = zip(product(left, right), sums, strict=True)
        return [multiply_add(e, *factors, old) for factors, old in terms]

    def add_vector(number: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
        for row in rows:
            (row.to(i8) + prefetch.ahead + number * prefetch.pace).prefetch(level=1)
        return add_products(number * lanes, sums)

    def add_rest(k: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
        return add_products(k, sums, (depth - k).mask(lanes))

    lanes = e.tiling.lanes
    sums = e.fold(add_vector, zeros(e, len(xs) * len(rows)), 0, depth // lanes)
    return e.fold(add_rest, sums, depth.rounded_down(lanes), depth, lanes)


def _sum_each(e: KernelBuilder, vectors: Sequence[SSAValue]) -> SSAValue:
    """The sum of each vector's lanes. Neighbours are added until one lane is left of each."""

    def add_neighbours(left: SSAValue, right: SSAValue, lanes: int) -> SSAValue:
        even, odd = (e.shuffle(left, right, range(first, lanes, 2)) for first in (0, 1))
        return add(e, even, odd)

    count, width = len(vectors), e.tiling.lanes
    while len(vectors) * width > count:
        if len(vectors) == 1:
            vectors = [add_neighbours(vectors[0], vectors[0], width)]
            width //= 2
        else:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [add_neighbours(left, right, 2 * width) for left, right in pairs]
    return e.concatenate(vectors)
