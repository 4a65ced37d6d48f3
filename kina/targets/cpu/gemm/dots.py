"""The dot products of one vector with many, for a matrix that is read once along its rows."""

from collections.abc import Callable

from kina.targets.cpu.gemm.emitter import INTEGER, POINTER, Emitter, Value

GROUP = 8
"""How many rows are read side by side. Memory is fastest with several streams in flight."""


def emit(e: Emitter) -> None:
    with e.function(
        "dots", x=POINTER, rows=POINTER, stride=INTEGER, count=INTEGER, depth=INTEGER, sums=POINTER
    ) as parameters:
        x, matrix, stride, count, depth, sums = parameters
        # A short group repeats its last row.
        rows = [matrix + (count - 1).at_most(row) * stride for row in range(GROUP)]
        e.store(_sum_each(e, _multiply_lanes(e, x, rows, depth)), sums)


def _multiply_lanes(e: Emitter, x: Value, rows: list[Value], depth: Value) -> list[Value]:
    """For each row, a vector whose lanes add up to its dot product with `x`."""

    def add_products(load: Callable[[Value], Value], k: Value, sums: list[Value]) -> list[Value]:
        factor = load(x + k)
        pairs = zip(rows, sums, strict=True)
        return [e.multiply_add(factor, load(row + k), total) for row, total in pairs]

    def add_whole(k: Value, sums: list[Value]) -> list[Value]:
        return add_products(e.load, k, sums)

    def add_rest(k: Value, sums: list[Value]) -> list[Value]:
        mask = e.mask(depth - k)
        return add_products(lambda address: e.load_masked(address, mask), k, sums)

    lanes = e.tiling.lanes
    whole = depth.rounded_down(lanes)
    sums = e.fold(add_whole, [e.zeros()] * len(rows), 0, whole, lanes)
    return e.fold(add_rest, sums, whole, depth, lanes)


def _sum_each(e: Emitter, vectors: list[Value]) -> Value:
    """The sum of each vector's lanes. Neighbours are added until one lane is left of each."""

    def add_neighbours(left: Value, right: Value, lanes: int) -> Value:
        even, odd = (e.shuffle(left, right, range(first, lanes, 2)) for first in (0, 1))
        return e.add(even, odd)

    width = e.tiling.lanes
    while len(vectors) * width > GROUP:
        if len(vectors) == 1:
            vectors = [add_neighbours(vectors[0], vectors[0], width)]
            width //= 2
        else:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [add_neighbours(left, right, 2 * width) for left, right in pairs]
    return e.concatenate(vectors)
