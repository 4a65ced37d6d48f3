"""What the passes that know no target ask of one. Each target answers in its `costs.py`."""

from collections.abc import Mapping
from typing import Protocol

from kina.dialects.kina import Placement


class Costs(Protocol):
    def longest_fused_row(self, rows: int) -> int:
        """The most elements in a row of a kernel that has several stages and this many rows."""
        ...

    def reduction_block(self, before: int, length: int, after: int) -> int | None:
        """About how much of a reduced axis to take at a time, or None to take it whole.

        `before` and `after` are the sizes of the axes around it.
        """
        ...


CostsByPlacement = Mapping[Placement, Costs]
