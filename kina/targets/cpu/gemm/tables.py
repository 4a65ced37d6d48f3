"""The tables of `contract.c`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kina.codegen.tables import Place
from kina.symbolic import Size
from kina.targets.cpu.tables import LaunchTable


class Storage(IntEnum):
    """What lies at a matrix's address."""

    ACCUMULATOR_TYPE = 0
    NOTHING = 1
    BF16 = 2
    F16 = 3
    BYTES = 4
    PANELS = 5
    """The accumulator's type, as `gemm_panels.h` describes."""


class MatrixTable(NamedTuple):
    """Strides count stored elements, and may be 0."""

    start: Place
    storage: Storage
    row_stride: Size
    column_stride: Size
    batch_strides: Sequence[Size]


class ProductTable(NamedTuple):
    m: Size
    n: Size
    k: Size
    batch_sizes: Sequence[Size]
    a: MatrixTable
    b: MatrixTable
    c: MatrixTable


class ByteFormat(NamedTuple):
    """Each element is `((code ^ flip) - zero) * scale`, and the codes are contiguous along k."""

    blocks_per_scale: int
    flip: int
    zero: int
    nibble_distance: int
    """0 if a code is a byte. For nibbles, how much further along k a byte's high one is."""


class ByteProductTable(NamedTuple):
    codes: ProductTable
    a_scales: MatrixTable
    b_scales: MatrixTable
    a_format: ByteFormat
    b_format: ByteFormat


class BlockKernelTable(NamedTuple):
    """A kernel on a block of lines.

    The axes of its grid are the batch's, then those that count lines, then those that count units
    along a line. One call covers part of the last axis of each kind.
    """

    launch: LaunchTable
    line_rank: int
    unit_rank: int
    unit: int
    is_along_k: bool
    local: int = -1
    """Which operand is the block in scratch, if any is."""
    pitch: int = 0
    itemsize: int = 0
