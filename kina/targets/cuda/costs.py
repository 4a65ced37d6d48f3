"""What fusion and the splitting of reductions may assume of a GPU."""

_LEAST_ROWS = 128
"""One block does a whole row, so fewer rows than this leave most of the GPU idle."""
_LONGEST_ROW, _LONGEST_OF_FEW_ROWS = 1 << 16, 1 << 12
_LONGEST_COLUMN_SUM = 256
"""Rows that one thread may add up, one after another."""


class CudaCosts:
    def longest_fused_row(self, rows: int) -> int:
        return _LONGEST_ROW if rows >= _LEAST_ROWS else _LONGEST_OF_FEW_ROWS

    def reduction_block(self, before: int, length: int, after: int) -> int | None:
        if after > 1:
            return 64 if length > _LONGEST_COLUMN_SUM else None
        return 4096 if length > _LONGEST_ROW // (1 if before >= 16 else 4) else None
