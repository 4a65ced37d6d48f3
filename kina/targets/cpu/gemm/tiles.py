"""The micro-kernels, which add a micro-panel of A times one of B to a tile of C, in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, get_args

from xdsl.dialects import llvm
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from kina.codegen.symbols import POINTER
from kina.targets.cpu.gemm.arithmetic import add, multiply_add, zeros
from kina.targets.cpu.gemm.notation import Integer, KernelBuilder, Operand, Pointer

LoadRow = Callable[[Pointer, int], list[SSAValue]]
"""Gives so many vectors from the start of a row of B."""

UNROLL = 4
"""The steps along k in one iteration of a full tile's loop."""

LEAST_PREFETCHING_ROWS = 4
"""Of a tile over a stored panel. With fewer, memory is the limit whatever is prefetched."""

_PREFETCH_STEPS = 8
"""How far ahead operands are brought from the second-level cache to the first."""


def _integer_at(words: Pointer, index: Operand) -> Integer:
    return Integer(words.e, (words.to(i64) + index).load())


@dataclass(frozen=True)
class Tile:
    """A micro-panel of A, one of B, and the tile of C that takes their product."""

    a: Annotated[Pointer, "const element *"]
    b: Annotated[Pointer, "const element *"]
    c: Annotated[Pointer, "element *"]
    wanted: Annotated[Pointer, "const element *"]
    """What to prefetch meanwhile. It moves by its stride each time."""
    a_row_offsets: Annotated[Pointer, "const int64_t *"]
    c_line_offsets: Annotated[Pointer, "const int64_t *"]
    """The element of C that each iteration of a full tile prefetches."""
    a_column_stride: Integer
    b_row_stride: Integer
    c_row_stride: Integer
    wanted_stride: Integer
    depth: Integer
    accumulate: Integer

    @staticmethod
    def read(struct: Pointer) -> "Tile":
        """Each member has eight bytes."""
        e, words = struct.e, struct.to(POINTER)
        members: list[Any] = [
            _integer_at(words, n)
            if field.type is Integer
            else Pointer(e, (words + n).load(), e.tiling.element)
            for n, field in enumerate(fields(Tile))
        ]
        return Tile(*members)

    def row_offsets(self, rows: int) -> list[Integer]:
        # Given a stride in place of offsets, LLVM would work out the rows again on every iteration.
        return [_integer_at(self.a_row_offsets, row) for row in range(rows)]


def c_members() -> str:
    """Those of `tile`, for `gemm_kernels.h`."""
    members = ((get_args(field.type) or ["int64_t"], field.name) for field in fields(Tile))
    return " ".join(f"{types[-1]} {name};" for types, name in members)


def emit(e: KernelBuilder) -> None:
    tiling = e.tiling
    with e.function("tile_along_rows", [POINTER]) as ((struct,), _):
        tile = replace(Tile.read(struct), a_column_stride=e.integer(1))
        _multiply_full(e, tile, tile.row_offsets(tiling.rows), prefetch_a=False)
    with e.function("tile_along_columns", [POINTER]) as ((struct,), _):
        _multiply_full(e, Tile.read(struct), range(tiling.rows), prefetch_a=True)

    with e.function("tile_of_panel", [POINTER, i64]) as ((struct,), (height,)):
        tile = replace(Tile.read(struct), a_column_stride=e.integer(1))
        for rows in range(tiling.rows, LEAST_PREFETCHING_ROWS - 1, -1):
            with e.if_(height, "eq", rows):
                _multiply_full(e, tile, tile.row_offsets(rows), prefetch_a=False, pace=1)

    # A kernel for each smaller size, so that edges waste no work.
    heights, widths = range(tiling.rows, 0, -1), range(tiling.vectors, 0, -1)
    sizes = [(rows, vectors) for rows in heights for vectors in widths]
    for rows, vectors in sizes:
        with e.function(f"tile_{rows}x{vectors}", [POINTER]) as ((struct,), _):
            multiply_any(e, Tile.read(struct), rows, vectors)
    with e.function("tile", [POINTER, i64, i64]) as ((struct,), (height, width)):
        for rows, vectors in sizes:
            with e.if_(height, "eq", rows), e.if_(width, "eq", vectors):
                e.add(llvm.CallOp(e.symbol(f"tile_{rows}x{vectors}"), struct.value))

    with e.function("tiles_across", [POINTER, i64, i64]) as ((struct,), (height, columns)):
        for rows in heights:
            with e.if_(height, "eq", rows):
                _multiply_across(e, Tile.read(struct), rows, columns)


def _multiply_full(
    e: KernelBuilder,
    tile: Tile,
    row_offsets: Sequence[Operand],
    *,
    prefetch_a: bool,
    pace: int = UNROLL,
) -> None:
    """Nearly all the work is done here. Known strides and unrolling leave few scalar ops.

    `wanted` is prefetched once in `pace` steps.
    """
    tiling = e.tiling
    tile = replace(tile, b_row_stride=e.integer(tiling.columns))
    step = _outer_product(e, tile, row_offsets, tiling.vectors, _load_row)
    # The hardware keeps up with a narrower panel, where a prefetch only takes the slot of a load.
    prefetch_b = tiling.columns > tiling.line_elements

    def iteration(first: Integer, carried: Sequence[SSAValue]) -> list[SSAValue]:
        wanted, sums = Pointer(e, carried[0], tiling.element), carried[1:]
        (tile.c + _integer_at(tile.c_line_offsets, first // UNROLL)).prefetch(level=2)
        for offset in range(UNROLL):
            if offset % pace == 0:
                wanted.prefetch(level=2)
                wanted += tile.wanted_stride
            k = first + offset
            ahead = k + _PREFETCH_STEPS
            if prefetch_b:
                _prefetch_row(e, tile.b + ahead * tiling.columns)
            if prefetch_a:
                (tile.a + ahead * tile.a_column_stride + row_offsets[-1]).prefetch(level=1)
            sums = step(k, sums)
        return [wanted.value, *sums]

    whole = tile.depth.rounded_down(UNROLL)
    initial = [tile.wanted.value, *zeros(e, len(row_offsets) * tiling.vectors)]
    _, *sums = e.fold(iteration, initial, 0, whole, UNROLL)
    _write_back(e, tile, e.fold(step, sums, whole, tile.depth), tiling.vectors)


def _load_row(start: Pointer, vectors: int) -> list[SSAValue]:
    lanes = start.e.tiling.lanes
    return [(start + vector * lanes).load(lanes) for vector in range(vectors)]


def multiply_any(
    e: KernelBuilder, tile: Tile, rows: int, vectors: int, load_b: LoadRow = _load_row
) -> None:
    step = _outer_product(e, tile, tile.row_offsets(rows), vectors, load_b)
    _write_back(e, tile, e.fold(step, zeros(e, rows * vectors), 0, tile.depth), vectors)


def _multiply_across(e: KernelBuilder, first: Tile, rows: int, columns: Integer) -> None:
    with e.for_(0, columns, e.tiling.columns) as column:
        tile = replace(first, b=first.b + column, c=first.c + column)
        multiply_any(e, tile, rows, e.tiling.vectors)


def _prefetch_row(e: KernelBuilder, row: Pointer) -> None:
    for offset in range(0, e.tiling.columns, e.tiling.line_elements):
        (row + offset).prefetch(level=1)


def _outer_product(
    e: KernelBuilder, tile: Tile, row_offsets: Sequence[Operand], vectors: int, load_b: LoadRow
) -> Callable[[Integer, Sequence[SSAValue]], Sequence[SSAValue]]:
    """The step that adds column k of A times row k of B to the sums."""
    a_rows, lanes = [tile.a + offset for offset in row_offsets], e.tiling.lanes

    def step(k: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
        b_row, a_column = tile.b + k * tile.b_row_stride, k * tile.a_column_stride
        b_vectors = load_b(b_row, vectors)
        updated: list[SSAValue] = []
        for a_row in a_rows:
            a = e.splat((a_row + a_column).load(), lanes)
            for b in b_vectors:
                updated.append(multiply_add(e, a, b, sums[len(updated)]))
        return updated

    return step


def _write_back(e: KernelBuilder, tile: Tile, sums: Sequence[SSAValue], vectors: int) -> None:
    lanes = e.tiling.lanes
    rows = [tile.c + tile.c_row_stride * row for row in range(len(sums) // vectors)]
    addresses = [row + vector * lanes for row in rows for vector in range(vectors)]
    with e.if_(tile.accumulate, "eq", 0):
        for total, address in zip(sums, addresses, strict=True):
            address.store(total)
    with e.if_(tile.accumulate, "ne", 0):
        # Loads go first: one that follows a store 4 KB away would wait for it.
        totals = [add(e, at.load(lanes), part) for part, at in zip(sums, addresses, strict=True)]
        for total, address in zip(totals, addresses, strict=True):
            address.store(total)
