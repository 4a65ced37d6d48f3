"""A panel that fills half a vector or less takes `fold` steps of k in each multiply-add.

Each column then has that many neighbouring lanes, one for each step.
"""

from typing import cast

from xdsl.ir import SSAValue

from kina.dialects.builder import Builder, lanes_of
from kina.symbolic import Size, fixed
from kina.targets.cpu.small.elements import Cursor, lanes_for


def load_left(e: Builder, start: Cursor, columns: int, fold: int) -> SSAValue:
    """The elements of one row, once for each column."""
    if fold == 1:
        return e.splat(start.load(e), lanes_for(columns))
    steps = start.load_row(e, fold, 1)
    return e.shuffle(steps, steps, [*range(fold)] * lanes_for(columns))


def load_right(e: Builder, start: Cursor, columns: int, fold: int, stride: Size) -> SSAValue:
    if fold == 1:
        return start.load_row(e, columns, 1)
    rows = [start.moved(e, k * fixed(stride)).load_row(e, columns, 1) for k in range(fold)]
    joined, lanes = e.concatenate(rows), lanes_for(columns)
    return e.shuffle(joined, joined, [k * lanes + n for n in range(lanes) for k in range(fold)])


def unfolded(e: Builder, sums: SSAValue, fold: int) -> SSAValue:
    """With one lane for each column."""
    for _ in range(fold.bit_length() - 1):
        lanes = range(cast(int, lanes_of(sums.type)))
        sums = e("addf", e.shuffle(sums, sums, lanes[::2]), e.shuffle(sums, sums, lanes[1::2]))
    return sums
