"""Copies between strided operands and the dense panels that the micro-kernels read fastest."""

from kina.targets.cpu.gemm.emitter import INTEGER, POINTER, Emitter, Value

_PACK_PARAMETERS = {
    "source": POINTER,
    "stride": INTEGER,
    "depth": INTEGER,
    "width": INTEGER,
    "panels": POINTER,
    "panel_stride": INTEGER,
}

_SHUFFLE_BYTES = 16
"""Shuffles are cheapest within this part of a register."""


def emit(e: Emitter) -> None:
    tiling = e.tiling
    _pack(e, "pack_slivers", tiling.rows, tiling.sliver_pitch, tiling.sliver_pitch)
    _pack(e, "pack_panels", tiling.columns, tiling.columns, tiling.lanes)
    _pack_transposed(e)
    _write_rows(e)


def _pack(e: Emitter, name: str, panel_width: int, pitch: int, lanes: int) -> None:
    """Deals each row of the source out to the panels, whose rows are `pitch` apart."""
    with e.function(name, **_PACK_PARAMETERS) as (source, stride, depth, width, panels, spacing):
        # The panels for which a whole pitch can be read without leaving the row.
        whole = e.arith("maxsi", width - (pitch - panel_width), 0) // panel_width
        with e.loop(0, depth) as k:
            row, packed = source + k * stride, panels + k * pitch
            with e.loop(0, whole) as panel:
                start, target = row + panel * panel_width, packed + panel * spacing
                for offset in range(0, pitch, lanes):
                    e.store(e.load(start + offset, lanes), target + offset)
        with e.loop(whole * panel_width, width, min(lanes, panel_width)) as column:
            panel, mask = column // panel_width, e.mask(width - column, lanes)
            target = panels + panel * spacing + (column - panel * panel_width)
            with e.loop(0, depth) as k:
                e.store(e.load_masked(source + k * stride + column, mask), target + k * pitch)


def _pack_transposed(e: Emitter) -> None:
    """Packs panels of a source whose columns are contiguous, one vector of columns at a time."""
    tiling = e.tiling
    side = _SHUFFLE_BYTES // tiling.element_bytes
    with e.function("pack_transposed", **_PACK_PARAMETERS) as parameters:
        source, stride, depth, width, panels, spacing = parameters
        whole = depth.rounded_down(side)
        with e.loop(0, width, tiling.lanes) as first:
            panel = first // tiling.columns
            target = panels + panel * spacing + (first - panel * tiling.columns)

            def column(lane: Value | int) -> Value:
                """Lanes past the last column repeat it."""
                return source + (first + lane).at_most(width - 1) * stride

            columns = [column(lane) for lane in range(tiling.lanes)]
            with e.loop(0, whole, side) as k:
                pieces = [e.load(start + k, side) for start in columns]
                squares = [e.concatenate(pieces[row::side]) for row in range(side)]
                for row, vector in enumerate(_transpose_squares(e, squares)):
                    e.store(vector, target + (k + row) * tiling.columns)
            with e.loop(whole, depth) as k, e.loop(0, tiling.lanes) as lane:
                e.store(e.load_element(column(lane) + k), target + k * tiling.columns + lane)


def _transpose_squares(e: Emitter, rows: list[Value]) -> list[Value]:
    """Transposes each of the squares that lie side by side in `rows`, by rounds of interleaving."""
    side, lanes = len(rows), e.tiling.lanes
    half = side // 2

    def interleave(left: Value, right: Value, start: int) -> Value:
        picks = [first + lane for first in range(start, lanes, side) for lane in range(half)]
        return e.shuffle(left, right, (pick + source for pick in picks for source in (0, lanes)))

    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [interleave(left, right, start) for left, right in pairs for start in (0, half)]
    return rows


def _write_rows(e: Emitter) -> None:
    """Copies or adds padded rows to rows that may end in the middle of a vector."""
    with e.function(
        "write_rows",
        source=POINTER,
        source_stride=INTEGER,
        target=POINTER,
        target_stride=INTEGER,
        rows=INTEGER,
        width=INTEGER,
        accumulate=INTEGER,
    ) as (source, source_stride, target, target_stride, rows, width, accumulate):
        whole = width.rounded_down(e.tiling.lanes)
        mask = e.mask(width - whole)
        with e.loop(0, rows) as row:
            new, old = source + row * source_stride, target + row * target_stride
            with e.when(accumulate, "eq", 0):
                with e.loop(0, whole, e.tiling.lanes) as column:
                    e.store(e.load(new + column), old + column)
                e.store_masked(e.load(new + whole), old + whole, mask)
            with e.when(accumulate, "ne", 0):
                with e.loop(0, whole, e.tiling.lanes) as column:
                    e.store(e.add(e.load(old + column), e.load(new + column)), old + column)
                total = e.add(e.load_masked(old + whole, mask), e.load(new + whole))
                e.store_masked(total, old + whole, mask)
