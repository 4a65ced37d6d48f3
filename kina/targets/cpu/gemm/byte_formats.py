"""Finds the operands that `bytes.c` can multiply: bytes or nibbles, with a scale for each block.

Nothing here depends on how the unpacking was written. It is run on every byte, and the offsets of
every step of k are listed, and both are compared with the formats that the kernels know.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xdsl.dialects import arith

from kina.dialects.plan import View
from kina.symbolic import divides, fixed, product
from kina.targets.cpu.gemm.operands import (
    Operand,
    has_fixed_offsets,
    offsets_of,
    over_bytes,
    widened_half,
)
from kina.targets.cpu.gemm.tables import ByteFormat, Storage
from kina.targets.cpu.gemm.tabulate import Array

BLOCK = 32
"""The steps of k that are summed in integers."""
_DEPTHS = range(4 * BLOCK, 1 << 20, BLOCK)
_NIBBLE_DISTANCES = 16, 8, 4, 2, 1


class ScaledBytes(NamedTuple):
    """Each view has the batch's axes, indices, and k."""

    codes: View
    scales: View
    scale_storage: Storage
    format: ByteFormat

    @property
    def is_signed_byte(self) -> bool:
        return not self.format.nibble_distance and self.format.zero == 128


def byte_operands(a: Operand, b: Operand) -> tuple[ScaledBytes, ScaledBytes] | None:
    depth = product(a.views[0].shape[a.first_k_axis :])
    if not isinstance(depth, int) or depth not in _DEPTHS:
        return None
    if (left := _scaled_bytes(a)) and left.is_signed_byte and (right := _scaled_bytes(b)):
        return (left, right) if divides(4, right.codes.strides[-2]) else None
    return None


def _scaled_bytes(operand: Operand) -> ScaledBytes | None:
    """The operand as integer codes times a half type, which F32 holds exactly."""
    if not isinstance(op := operand.value.owner, arith.MulfOp):
        return None
    if not all(has_fixed_offsets(view.axes[operand.first_k_axis :]) for view in operand.views):
        return None
    for code, scale in (op.lhs, op.rhs), (op.rhs, op.lhs):
        if (half := widened_half(operand, scale)) and (found := over_bytes(operand, code)):
            codes, scales = _codes(operand, *found), _scales(operand, half[0])
            if codes and scales:
                return ScaledBytes(codes[0], scales[0], half[1], ByteFormat(scales[1], *codes[1:]))
    return None


def _along_k(operand: Operand, table: Array) -> Array:
    """One element for each step of k."""
    shape = [fixed(size) for size in operand.views[0].shape[operand.first_k_axis :]]
    return np.broadcast_to(table, shape).ravel()


def _lines(operand: Operand, view: View, length: int, stride: int) -> View | None:
    """`view` with one axis of indices, and in place of the axes of k a line of this length."""
    starts = view.with_axes(view.axes[: operand.first_k_axis])
    merged = starts.reshaped([*view.shape[: operand.batch_rank], operand.extent])
    return merged and merged.with_axes([*merged.axes, (length, stride)])


def _scales(operand: Operand, view: View) -> tuple[View, int] | None:
    """The scales of a row in order, and how many blocks share each."""
    offsets = _along_k(operand, offsets_of(view.axes[operand.first_k_axis :]))
    run = int(np.argmax(offsets != 0)) or len(offsets)
    stride = int(offsets[run % len(offsets)])
    if run % BLOCK or not np.array_equal(offsets, np.arange(len(offsets)) // run * stride):
        return None
    lines = _lines(operand, view, len(offsets) // run, stride)
    return lines and (lines, run // BLOCK)


def _layouts(depth: int) -> Iterator[tuple[int, Array, Array]]:
    """Each nibble distance, with the offset and the shift that it gives each step of k."""
    k = np.arange(depth)
    yield 0, k, 0 * k
    for distance in _NIBBLE_DISTANCES:
        yield distance, k // (2 * distance) * distance + k % distance, k // distance % 2 * 4


def _codes(operand: Operand, view: View, table: Array) -> tuple[View, int, int, int] | None:
    """The bytes of a row, and the flip, zero point and nibble distance that give `table`."""
    offsets = _along_k(operand, offsets_of(view.axes[operand.first_k_axis :]))
    rows = table.reshape(-1, table.shape[-1])
    row_of_step = _along_k(operand, np.arange(len(rows)).reshape(table.shape[:-1]))
    for distance, wanted_offsets, shifts in _layouts(len(offsets)):
        if not np.array_equal(offsets, wanted_offsets):
            continue
        mask = 15 if distance else 255
        row, shift = np.unique(np.stack([row_of_step, shifts]), axis=1)
        fields = np.arange(256) >> shift[:, None] & mask
        for flip in 0, mask // 2 + 1:
            zero = flip - rows[0, 0]
            if zero in range(mask + 1) and np.array_equal(rows[row], (fields ^ flip) - zero):
                lines = _lines(operand, view, int(offsets[-1]) + 1, 1)
                return lines and (lines, flip, int(zero), distance)
    return None
