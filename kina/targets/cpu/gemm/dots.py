"""The dot products of one vector with many, for a matrix that is read once along its rows."""

from kina.targets.cpu.gemm.emitter import INTEGER, POINTER, Emitter, Value

GROUP = 4
"""How many rows are read side by side. Memory is fastest with several streams in flight."""

_PREFETCH_BYTES = 1024
"""By itself the processor has too few reads in flight, most of all while it widens them."""


def emit(e: Emitter) -> None:
    for half in None, *e.tiling.halves:
        with e.function(
            f"dots_{half}" if half else "dots",
            x=POINTER,
            rows=POINTER,
            stride=INTEGER,
            count=INTEGER,
            depth=INTEGER,
            sums=POINTER,
        ) as (x, matrix, stride, count, depth, sums):
            # A short group repeats its last row.
            starts = ((count - 1).at_most(row) * stride for row in range(GROUP))
            rows = [e.address(matrix, start, "i8") for start in starts]
            e.store(_sum_each(e, _multiply_lanes(e, x, rows, depth, half)), sums)


def _load(e: Emitter, row: Value, k: Value, mask: Value | None, half: str | None = None) -> Value:
    stored = "i16" if half else e.tiling.element
    address = e.address(row, k, stored)
    vector = e.load_masked(address, mask, stored) if mask else e.load(address, element=stored)
    return e.widen(vector, half) if half else vector


def _multiply_lanes(
    e: Emitter, x: Value, rows: list[Value], depth: Value, half: str | None
) -> list[Value]:
    """For each row, a vector whose lanes add up to its dot product with `x`."""

    def add_products(k: Value, sums: list[Value], mask: Value | None = None) -> list[Value]:
        for row in rows if mask is None else ():
            address = e.address(row, k, "i16" if half else e.tiling.element)
            e.prefetch(e.address(address, _PREFETCH_BYTES, "i8"), level=1)
        factor, pairs = _load(e, x, k, mask), zip(rows, sums, strict=True)
        return [e.multiply_add(factor, _load(e, row, k, mask, half), total) for row, total in pairs]

    def add_rest(k: Value, sums: list[Value]) -> list[Value]:
        return add_products(k, sums, e.mask(depth - k))

    lanes = e.tiling.lanes
    whole = depth.rounded_down(lanes)
    sums = e.fold(add_products, [e.zeros()] * len(rows), 0, whole, lanes)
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
