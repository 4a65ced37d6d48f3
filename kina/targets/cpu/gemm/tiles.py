"""The micro-kernels: a tile of C, held in registers, gains a sliver of A times a panel of B."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from kina.targets.cpu.gemm.emitter import INTEGER, POINTER, Emitter, Integer, Value

UNROLL = 4
"""The steps along k in one iteration of a full tile's loop."""

_PREFETCH_STEPS = 8
"""How far ahead operands are brought from the second-level cache to the first."""


@dataclass(frozen=True)
class _Tile:
    """The members of `tile` in `gemm_kernels.h`, in order."""

    a: Value
    b: Value
    c: Value
    wanted: Value
    a_row_offsets: Value
    c_line_offsets: Value
    a_column_stride: Value
    b_row_stride: Value
    c_row_stride: Value
    wanted_stride: Value
    depth: Value
    accumulate: Value

    @staticmethod
    def read(e: Emitter, struct: Value) -> "_Tile":
        pointers = 6
        types = [POINTER] * pointers + [INTEGER] * (len(fields(_Tile)) - pointers)
        return _Tile(*(e.word(struct, index, type) for index, type in enumerate(types)))

    def row_offsets(self, e: Emitter, rows: int) -> list[Value]:
        # Given a stride in place of offsets, LLVM would work out the rows again on every iteration.
        return [e.word(self.a_row_offsets, row, INTEGER) for row in range(rows)]


def emit(e: Emitter) -> None:
    tiling = e.tiling
    with e.function("tile_along_rows", tile=POINTER) as (struct,):
        tile = replace(_Tile.read(e, struct), a_column_stride=e.integer(1))
        _multiply_full(e, tile, tile.row_offsets(e, tiling.rows), prefetch_a=False)
    with e.function("tile_along_columns", tile=POINTER) as (struct,):
        _multiply_full(e, _Tile.read(e, struct), range(tiling.rows), prefetch_a=True)

    # A kernel for each smaller size, so that edges waste no work.
    heights, widths = range(tiling.rows, 0, -1), range(tiling.vectors, 0, -1)
    for rows in heights:
        for vectors in widths:
            with e.function(f"tile_{rows}x{vectors}", tile=POINTER) as (struct,):
                _multiply_any(e, _Tile.read(e, struct), rows, vectors)
    with e.function("tile", tile=POINTER, rows=INTEGER, vectors=INTEGER) as (struct, height, width):
        for rows in heights:
            for vectors in widths:
                with e.when(height, "eq", rows), e.when(width, "eq", vectors):
                    e.call(f"tile_{rows}x{vectors}", struct)

    with e.function("tiles_across", tile=POINTER, rows=INTEGER, columns=INTEGER) as parameters:
        struct, height, columns = parameters
        for rows in heights:
            with e.when(height, "eq", rows):
                _multiply_across(e, _Tile.read(e, struct), rows, columns)


def _multiply_full(
    e: Emitter, tile: _Tile, row_offsets: Sequence[Integer], *, prefetch_a: bool
) -> None:
    """Nearly all the work is done here. Known strides and unrolling leave few scalar ops."""
    tiling = e.tiling
    tile = replace(tile, b_row_stride=e.integer(tiling.columns))
    step = _outer_product(e, tile, row_offsets, tiling.vectors)
    # The hardware keeps up with a narrower panel, where a prefetch only takes the slot of a load.
    prefetch_b = tiling.columns > tiling.line_elements

    def iteration(first: Value, carried: list[Value]) -> list[Value]:
        wanted, *sums = carried
        e.prefetch(wanted, level=2)
        e.prefetch(tile.c + e.word(tile.c_line_offsets, first // UNROLL, INTEGER), level=2)
        for offset in range(UNROLL):
            k = first + offset
            ahead = k + _PREFETCH_STEPS
            if prefetch_b:
                _prefetch_row(e, tile.b + ahead * tiling.columns)
            if prefetch_a:
                e.prefetch(tile.a + ahead * tile.a_column_stride + row_offsets[-1], level=1)
            sums = step(k, sums)
        return [wanted + tile.wanted_stride, *sums]

    whole = tile.depth.rounded_down(UNROLL)
    zeros = [e.zeros()] * (tiling.rows * tiling.vectors)
    _, *sums = e.fold(iteration, [tile.wanted, *zeros], 0, whole, UNROLL)
    _write_back(e, tile, e.fold(step, sums, whole, tile.depth), tiling.vectors)


def _multiply_any(e: Emitter, tile: _Tile, rows: int, vectors: int) -> None:
    step = _outer_product(e, tile, tile.row_offsets(e, rows), vectors)
    _write_back(e, tile, e.fold(step, [e.zeros()] * (rows * vectors), 0, tile.depth), vectors)


def _multiply_across(e: Emitter, first: _Tile, rows: int, columns: Value) -> None:
    with e.loop(0, columns, e.tiling.columns) as column:
        tile = replace(first, b=first.b + column, c=first.c + column)
        _multiply_any(e, tile, rows, e.tiling.vectors)


def _prefetch_row(e: Emitter, row: Value) -> None:
    for offset in range(0, e.tiling.columns, e.tiling.line_elements):
        e.prefetch(row + offset, level=1)


def _outer_product(
    e: Emitter, tile: _Tile, row_offsets: Sequence[Integer], vectors: int
) -> Callable[[Value, list[Value]], list[Value]]:
    """The step that adds column k of A times row k of B to the sums."""
    a_rows = [tile.a + offset for offset in row_offsets]

    def step(k: Value, sums: list[Value]) -> list[Value]:
        b_row, a_column = tile.b + k * tile.b_row_stride, k * tile.a_column_stride
        b_vectors = [e.load(b_row + vector * e.tiling.lanes) for vector in range(vectors)]
        updated: list[Value] = []
        for a_row in a_rows:
            a = e.broadcast(e.load_element(a_row + a_column))
            for b in b_vectors:
                updated.append(e.multiply_add(a, b, sums[len(updated)]))
        return updated

    return step


def _write_back(e: Emitter, tile: _Tile, sums: list[Value], vectors: int) -> None:
    rows = [tile.c + tile.c_row_stride * row for row in range(len(sums) // vectors)]
    addresses = [row + vector * e.tiling.lanes for row in rows for vector in range(vectors)]
    with e.when(tile.accumulate, "eq", 0):
        for total, address in zip(sums, addresses, strict=True):
            e.store(total, address)
    with e.when(tile.accumulate, "ne", 0):
        # Loads go first: one that follows a store 4 KB away would wait for it.
        totals = [e.add(e.load(at), part) for part, at in zip(sums, addresses, strict=True)]
        for total, address in zip(totals, addresses, strict=True):
            e.store(total, address)
