"""The dot products of one vector with many, for a matrix that is read once along its rows."""

from collections.abc import Sequence

from xdsl.dialects.builtin import i8, i16, i64
from xdsl.ir import SSAValue

from kina.codegen.symbols import POINTER
from kina.targets.cpu.gemm.arithmetic import add, multiply_add, widen, zeros
from kina.targets.cpu.gemm.notation import Integer, KernelBuilder, Pointer

GROUP = 4
"""How many rows are read side by side. Memory is fastest with several streams in flight."""

MOST_ROWS = 6
"""Of A. With more, tiles are faster."""

_PREFETCH_BYTES = 1024
"""By itself the processor has too few reads in flight, most of all while it widens them."""

_SIGNATURE = POINTER, POINTER, i64, i64, i64, POINTER


def emit(e: KernelBuilder) -> None:
    for half in None, *e.tiling.halves:
        name, stored = (f"dots_{half}", i16) if half else ("dots", e.tiling.element)
        with e.function(name, _SIGNATURE) as ((x, matrix, sums), (stride, count, depth)):
            # A short group repeats its last row.
            starts = ((count - 1).at_most(row) * stride for row in range(GROUP))
            rows = [(matrix.to(i8) + start).to(stored) for start in starts]
            sums.store(_sum_each(e, _multiply_lanes(e, x, rows, depth, half)))


def _load(e: KernelBuilder, at: Pointer, mask: SSAValue | None, half: str | None) -> SSAValue:
    return widen(e, at.load_masked(mask) if mask else at.load(e.tiling.lanes), half)


def _multiply_lanes(
    e: KernelBuilder, x: Pointer, rows: list[Pointer], depth: Integer, half: str | None
) -> Sequence[SSAValue]:
    """For each row, a vector whose lanes add up to its dot product with `x`."""

    def add_products(
        k: Integer, sums: Sequence[SSAValue], mask: SSAValue | None = None
    ) -> list[SSAValue]:
        for row in rows if mask is None else ():
            ((row + k).to(i8) + _PREFETCH_BYTES).prefetch(level=1)
        factor, pairs = _load(e, x + k, mask, None), zip(rows, sums, strict=True)
        return [multiply_add(e, factor, _load(e, row + k, mask, half), old) for row, old in pairs]

    def add_rest(k: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
        return add_products(k, sums, (depth - k).mask(lanes))

    lanes = e.tiling.lanes
    whole = depth.rounded_down(lanes)
    sums = e.fold(add_products, zeros(e, len(rows)), 0, whole, lanes)
    return e.fold(add_rest, sums, whole, depth, lanes)


def _sum_each(e: KernelBuilder, vectors: Sequence[SSAValue]) -> SSAValue:
    """The sum of each vector's lanes. Neighbours are added until one lane is left of each."""

    def add_neighbours(left: SSAValue, right: SSAValue, lanes: int) -> SSAValue:
        even, odd = (e.shuffle(left, right, range(first, lanes, 2)) for first in (0, 1))
        return add(e, even, odd)

    width = e.tiling.lanes
    while len(vectors) * width > GROUP:
        if len(vectors) == 1:
            vectors = [add_neighbours(vectors[0], vectors[0], width)]
            width //= 2
        else:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [add_neighbours(left, right, 2 * width) for left, right in pairs]
    return e.concatenate(vectors)
