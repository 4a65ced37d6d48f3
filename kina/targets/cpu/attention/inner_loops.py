"""Generates the loops that `attention_blocks.h` declares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from xdsl.dialects.builtin import f32, i8, i16, i64
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriteWalker

from kina.codegen.math.exponential import exp_of_nonpositive
from kina.codegen.math.notation import Lanes, where
from kina.codegen.printing import to_text
from kina.codegen.symbols import POINTER
from kina.sizes import CACHE_LINE_BYTES
from kina.targets.cpu.attention.calls import ScoreTile
from kina.targets.cpu.description import Processor
from kina.targets.cpu.expand_math import SplitFma
from kina.targets.cpu.gemm.arithmetic import multiply_add, narrow, widen, zeros
from kina.targets.cpu.gemm.notation import Integer, KernelBuilder, Pointer
from kina.targets.cpu.gemm.tiles import LoadRow, Tile, multiply_any
from kina.targets.cpu.gemm.tiling import Tiling

_PREFETCH_ROWS = 48
_STORED = {"f32": (f32, 4), "f16": (i16, 2), "bf16": (i16, 2)}


def inner_loops_mlir(processor: Processor) -> str:
    e = KernelBuilder(Tiling("f32", processor))
    _row_maxima(e)
    _exponentiate(e)
    for dtype in _STORED:
        _copy_rows(e, f"load_{dtype}_as", dtype, to_block=True)
        _copy_rows(e, f"store_{dtype}_from", dtype, to_block=False)
        _stream_keys(e, dtype)
        _stream_values(e, dtype)
    if not processor.has_fma:
        PatternRewriteWalker(SplitFma()).rewrite_module(e.module)
    return to_text(e.module)


def _row_maxima(e: KernelBuilder) -> None:
    lanes, signature = e.tiling.lanes, [POINTER] * 2 + [i64] * 3
    with (
        e.function("row_maxima", signature) as ((maxima, tile), (pitch, rows, count)),
        e.for_(0, rows) as row,
    ):
        start = tile + row * pitch

        def larger(column: Integer, carried: Sequence[SSAValue]) -> list[SSAValue]:
            old, new = Lanes(carried[0], e), Lanes((start + column).load(lanes), e)
            return [where(old > new, old, new).value]

        (maxima + row * lanes).store(*e.fold(larger, [start.load(lanes)], lanes, count, lanes))


def _exponentiate(e: KernelBuilder) -> None:
    lanes, signature = e.tiling.lanes, [POINTER] * 3 + [i64] * 3
    with (
        e.function("exponentiate", signature) as ((totals, tile, peaks), (pitch, rows, count)),
        e.for_(0, rows) as row,
    ):
        start, peak = tile + row * pitch, (peaks + row).load()

        def add(vectors: int, first: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
            width = vectors * lanes
            scores = e("subf", (start + first).load(width), e.splat(peak, width))
            weights = exp_of_nonpositive(Lanes(scores, e))
            (start + first).store(weights.value)
            parts = (range(n * lanes, (n + 1) * lanes) for n in range(vectors))
            terms = (e.shuffle(weights.value, weights.value, part) for part in parts)
            return [reduce(partial(e, "addf"), terms, sums[0])]

        # A polynomial is a chain of dependent ops. A second register's runs while the first waits.
        in_pairs = (count + (lanes - 1)).rounded_down(2 * lanes)
        most = e.fold(partial(add, 2), zeros(e, 1), 0, in_pairs, 2 * lanes)
        (totals + row * lanes).store(*e.fold(partial(add, 1), most, in_pairs, count, lanes))


def _copy_rows(e: KernelBuilder, name: str, dtype: str, to_block: bool) -> None:
    """Between a block, whose rows are whole vectors, and a matrix of any strides."""
    lanes, (stored, size) = e.tiling.lanes, _STORED[dtype]

    def copy(block: Pointer, matrix: Pointer, count: int | None) -> None:
        if to_block:
            block.store(widen(e, matrix.to(stored).load(count), dtype))
        else:
            matrix.store(narrow(e, block.load(count), dtype))

    def copy_masked(block: Pointer, matrix: Pointer, mask: SSAValue) -> None:
        if to_block:
            block.store(widen(e, matrix.load_masked(mask), dtype))
        else:
            matrix.store_masked(narrow(e, block.load(lanes), dtype), mask)

    with e.function(name, [POINTER] * 2 + [i64] * 5) as ((block, matrix), integers):
        pitch, row_stride, column_stride, rows, width = integers
        whole = width.rounded_down(lanes)
        with e.if_(column_stride, "eq", size), e.for_(0, rows) as row:
            own, other = block + row * pitch, (matrix.to(i8) + row * row_stride).to(stored)
            with e.for_(0, whole, lanes) as column:
                copy(own + column, other + column, lanes)
            with e.if_(width - whole, "ne", 0):
                copy_masked(own + whole, other + whole, (width - whole).mask(lanes))
        with e.if_(column_stride, "ne", size), e.for_(0, rows) as row:
            own, other = block + row * pitch, matrix.to(i8) + row * row_stride
            if to_block:
                (own + (width - 1).rounded_down(lanes)).store(*zeros(e, 1))
            with e.for_(0, width) as column:
                copy(own + column, other + column * column_stride, None)


def _streamed_row(e: KernelBuilder, dtype: str, row_stride: Integer) -> LoadRow:
    """What loads some vectors of a row from memory, and prefetches those of a later row."""
    lanes, (stored, size) = e.tiling.lanes, _STORED[dtype]
    ahead = row_stride * _PREFETCH_ROWS

    def load(start: Pointer, vectors: int) -> list[SSAValue]:
        for offset in range(0, vectors * lanes * size, CACHE_LINE_BYTES):
            # The second level of cache can wait for many more lines at once than the first.
            (start.to(i8) + ahead + offset).prefetch(level=3)
        return [widen(e, (start.to(stored) + n * lanes).load(lanes), dtype) for n in range(vectors)]

    return load


def _vectors_beside(e: KernelBuilder, rows: int) -> int:
    """How many vectors can be kept in registers, with the sums of each for that many rows."""
    return min((e.tiling.target.vector_registers - 1) // (rows + 1), 4)


def _stream_keys(e: KernelBuilder, dtype: str) -> None:
    signature = [POINTER] * 3 + [i64] * 5
    with e.function(f"stream_{dtype}_keys", signature) as (pointers, (height, *integers)):
        for rows in range(1, ScoreTile.STREAMED_ROWS + 1):
            with e.if_(height, "eq", rows):
                _dot_keys(e, dtype, rows, pointers, integers)


def _dot_keys(
    e: KernelBuilder, dtype: str, rows: int, pointers: list[Pointer], integers: list[Integer]
) -> None:
    """A few keys at a time, which share each load of a query."""
    (dots, q, k), (pitch, row_stride, count, width) = pointers, integers
    lanes, at_once = e.tiling.lanes, 4 if _vectors_beside(e, rows) == 4 else 2
    load = _streamed_row(e, dtype, row_stride)
    with e.for_(0, lanes, at_once) as first:
        positions = ((first + key).at_most(count - 1) for key in range(at_once))
        keys = [(k.to(i8) + at * row_stride).to(_STORED[dtype][0]) for at in positions]

        def step(column: Integer, sums: Sequence[SSAValue]) -> list[SSAValue]:
            parts = [part for key in keys for part in load(key + column, 1)]
            updated: list[SSAValue] = []
            for row in range(rows):
                query = (q + pitch * row + column).load(lanes)
                for part in parts:
                    updated.append(multiply_add(e, query, part, sums[len(updated)]))
            return updated

        for n, total in enumerate(e.fold(step, zeros(e, rows * at_once), 0, width, lanes)):
            row, key = divmod(n, at_once)
            (dots + (first + key + row * lanes) * lanes).store(total)


def _stream_values(e: KernelBuilder, dtype: str) -> None:
    lanes, (_, size) = e.tiling.lanes, _STORED[dtype]
    with e.function(f"stream_{dtype}_values", [POINTER, i64, i64]) as ((struct,), (height, width)):
        tile = Tile.read(struct)
        load = _streamed_row(e, dtype, tile.b_row_stride)

        def across(rows: int, vectors: int, start: Integer, stop: Integer) -> None:
            with e.for_(start, stop, vectors * lanes) as column:
                moved = replace(tile, b=tile.b.to(i8) + column * size, c=tile.c + column)
                multiply_any(e, moved, rows, vectors, load)

        for rows in range(1, ScoreTile.STREAMED_ROWS + 1):
            with e.if_(height, "eq", rows):
                whole = width.rounded_down(_vectors_beside(e, rows) * lanes)
                across(rows, _vectors_beside(e, rows), e.integer(0), whole)
                across(rows, 1, whole, width)
