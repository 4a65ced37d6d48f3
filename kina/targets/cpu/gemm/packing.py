"""Copies between strided operands and the dense panels that the micro-kernels read fastest."""

from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from kina.codegen.symbols import POINTER
from kina.targets.cpu.gemm.arithmetic import add
from kina.targets.cpu.gemm.notation import KernelBuilder, Operand, Pointer

_PACK = POINTER, i64, i64, i64, POINTER, i64
_WRITE_ROWS = POINTER, i64, POINTER, i64, i64, i64, i64

_SHUFFLE_BYTES = 16
"""Shuffles are cheapest within this part of a register."""


def emit(e: KernelBuilder) -> None:
    tiling = e.tiling
    _pack(e, "pack_a", tiling.rows, tiling.micro_panel_pitch, tiling.micro_panel_pitch)
    _pack(e, "pack_panels", tiling.columns, tiling.columns, tiling.lanes)
    _pack_transposed(e)
    _write_rows(e)


def _pack(e: KernelBuilder, name: str, panel_width: int, pitch: int, lanes: int) -> None:
    """Splits each row of the source among the panels, whose rows are `pitch` apart."""
    with e.function(name, _PACK) as ((source, panels), (stride, depth, width, panel_stride)):
        # The panels for which a whole pitch can be read without leaving the row.
        whole = (width - (pitch - panel_width)).apply("maxsi", 0) // panel_width
        with e.for_(0, depth) as k:
            row, packed = source + k * stride, panels + k * pitch
            with e.for_(0, whole) as panel:
                start, target = row + panel * panel_width, packed + panel * panel_stride
                for offset in range(0, pitch, lanes):
                    vector = (start + offset).load(lanes)
                    (target + offset).store(vector)
        with e.for_(whole * panel_width, width, min(lanes, panel_width)) as column:
            panel, mask = column // panel_width, (width - column).mask(lanes)
            target = panels + panel * panel_stride + (column - panel * panel_width)
            with e.for_(0, depth) as k:
                vector = (source + k * stride + column).load_masked(mask)
                (target + k * pitch).store(vector)


def _pack_transposed(e: KernelBuilder) -> None:
    """Packs panels of a source whose columns are contiguous, one vector of columns at a time."""
    tiling = e.tiling
    size = _SHUFFLE_BYTES // tiling.element_bytes
    with e.function("pack_transposed", _PACK) as parameters:
        (source, panels), (stride, depth, width, panel_stride) = parameters
        whole = depth.rounded_down(size)
        with e.for_(0, width, tiling.lanes) as first:
            panel = first // tiling.columns
            target = panels + panel * panel_stride + (first - panel * tiling.columns)

            def column(lane: Operand) -> Pointer:
                """Lanes past the last column repeat it."""
                return source + (first + lane).at_most(width - 1) * stride

            columns = [column(lane) for lane in range(tiling.lanes)]
            with e.for_(0, whole, size) as k:
                chunks = [(start + k).load(size) for start in columns]
                squares = [e.concatenate(chunks[row::size]) for row in range(size)]
                for row, vector in enumerate(_transpose_squares(e, squares)):
                    (target + (k + row) * tiling.columns).store(vector)
            with e.for_(whole, depth) as k, e.for_(0, tiling.lanes) as lane:
                element = (column(lane) + k).load()
                (target + k * tiling.columns + lane).store(element)


def _transpose_squares(e: KernelBuilder, rows: list[SSAValue]) -> list[SSAValue]:
    """Transposes each of the squares that lie side by side in `rows`, by repeated interleaving."""
    size, lanes = len(rows), e.tiling.lanes
    half = size // 2

    def interleave(left: SSAValue, right: SSAValue, start: int) -> SSAValue:
        picks = [first + lane for first in range(start, lanes, size) for lane in range(half)]
        return e.shuffle(left, right, [pick + source for pick in picks for source in (0, lanes)])

    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [interleave(left, right, start) for left, right in pairs for start in (0, half)]
    return rows


def _write_rows(e: KernelBuilder) -> None:
    """Copies or adds padded rows to rows that may end in the middle of a vector."""
    lanes = e.tiling.lanes
    with e.function("write_rows", _WRITE_ROWS) as parameters:
        (source, target), (source_stride, target_stride, rows, width, accumulate) = parameters
        whole = width.rounded_down(lanes)
        mask = (width - whole).mask(lanes)
        with e.for_(0, rows) as row:
            new, old = source + row * source_stride, target + row * target_stride
            with e.if_(accumulate, "eq", 0):
                with e.for_(0, whole, lanes) as column:
                    vector = (new + column).load(lanes)
                    (old + column).store(vector)
                vector = (new + whole).load(lanes)
                (old + whole).store_masked(vector, mask)
            with e.if_(accumulate, "ne", 0):
                with e.for_(0, whole, lanes) as column:
                    total = add(e, (old + column).load(lanes), (new + column).load(lanes))
                    (old + column).store(total)
                total = add(e, (old + whole).load_masked(mask), (new + whole).load(lanes))
                (old + whole).store_masked(total, mask)
