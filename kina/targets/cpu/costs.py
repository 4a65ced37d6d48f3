"""What fusion and the splitting of reductions may assume of a CPU."""

_LONGEST_ROW = 1 << 16
"""Elements in one row of a kernel with several stages, so that its temporaries stay in cache."""
_LONGEST_SINGLE_ROW = 1 << 12
"""The same where there is just one row, which one thread has to do."""
_LONGEST_COLUMN_SUM = 256
"""Rows that one accumulator may add up, one after another."""
_LONGEST_ROW_SUM = 1 << 16
"""Consecutive elements that the lanes of one vector may add up."""


class CpuCosts:
    def longest_fused_row(self, rows: int) -> int:
        return _LONGEST_ROW if rows > 1 else _LONGEST_SINGLE_ROW

    def reduction_block(self, before: int, length: int, after: int) -> int | None:
        if after > 1:
            return 64 if length > _LONGEST_COLUMN_SUM else None
        # With few rows, threads have to share each one.
        return 4096 if length > _LONGEST_ROW_SUM // (1 if before >= 16 else 4) else None
