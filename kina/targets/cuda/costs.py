"""What fusion and the splitting of reductions may assume of a GPU."""

_LEAST_ROWS = 128
"""One block does a whole row, so fewer rows than this leave most of the GPU idle."""
_LONGEST_ROW, _LONGEST_OF_FEW_ROWS = 1 << 16, 1 << 12
_LONGEST_COLUMN_SUM = 512
_GROUPS, _LARGEST_GROUP = 256, 64
"""A longer sum of columns is first taken over groups of rows, enough to keep a GPU busy."""
_LARGE = 1 << 22
"""Elements, beyond which the groups' sums would be traffic worth counting."""


class CudaCosts:
    def longest_fused_row(self, rows: int) -> int:
        return _LONGEST_ROW if rows >= _LEAST_ROWS else _LONGEST_OF_FEW_ROWS

    def reduction_block(self, before: int, length: int, after: int) -> int | None:
        if after > 1 and length > _LONGEST_COLUMN_SUM:
            is_large = before * length * after > _LARGE
            return _LARGEST_GROUP if is_large else min(max(length // _GROUPS, 4), _LARGEST_GROUP)
        if after > 1:
            return None
        return 4096 if length > _LONGEST_ROW // (1 if before >= 16 else 4) else None
