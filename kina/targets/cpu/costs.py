"""What fusion and the splitting of reductions may assume of a CPU."""

_LONGEST_ROW = 1 << 16
"""Elements in one row of a kernel with several stages, so that its temporaries stay in cache."""
_LONGEST_SINGLE_ROW = 1 << 12
"""The same where there is just one row, which one thread has to do."""
LONGEST_COLUMN_SUM = 256
"""Rows that one accumulator may add up, one after another."""
_LONGEST_ROW_SUM = 1 << 16
"""Consecutive elements that the lanes of one vector may add up."""
COLUMN_BLOCK, ROW_BLOCK = 64, 4096
"""How much of a longer one is taken at a time."""
ENOUGH_ROWS = 16
"""With fewer, threads have to share each one."""


class CpuCosts:
    def longest_fused_row(self, rows: int) -> int:
        return _LONGEST_ROW if rows > 1 else _LONGEST_SINGLE_ROW

    def reduction_block(self, before: int, length: int, after: int) -> int | None:
        if after > 1:
            return COLUMN_BLOCK if length > LONGEST_COLUMN_SUM else None
        longest = _LONGEST_ROW_SUM // (1 if before >= ENOUGH_ROWS else 4)
        return ROW_BLOCK if length > longest else None
