"""Products on tensor cores, and the loads and stores of their operands.

A register of a warp holds a fragment of 8 rows. Each row is spread over four neighbouring threads.
"""

import numpy as np

from gpu.ptx.faults import Unsupported
from gpu.ptx.instructions.loads_and_stores import SHARED
from gpu.ptx.instructions.moves import gather, scatter
from gpu.ptx.instructions.table import runs
from gpu.ptx.instructions.warps import require_whole_warps
from gpu.ptx.memory import SEVERAL_WARPS
from gpu.ptx.parser import elements
from gpu.ptx.threads import WARP, number_in
from gpu.ptx.types import DTYPES

ROW_BYTES = 16
_WARP_GROUP = 4 * WARP
_SWIZZLE_WIDTHS = (ROW_BYTES, 128, 64, 32)  # by the top two bits of a descriptor


def swizzled(addresses, width):
    """Shared memory permutes the 16-byte units within each `width` bytes, to spread the banks."""
    return addresses ^ (addresses >> 7 & width // ROW_BYTES - 1) << 4


def _rows_of_matrices(threads, address, count):
    """The first 8 threads of a warp have the addresses of the first matrix's rows, and so on."""
    require_whole_warps(threads)
    has_address = threads.lanes < 8 * count
    return threads.addresses(address)[has_address], threads.stamps[has_address]


@runs("ldmatrix", f"sync aligned m8n8 x[124] trans {SHARED}")
def _load_matrices(threads, i):
    targets = elements(i.operands[0])
    addresses, stamps = _rows_of_matrices(threads, i.operands[1], len(targets))
    rows = threads.shared_memory.load(addresses, ROW_BYTES, stamps)
    matrices = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
    if "trans" in i.modifiers:
        matrices = matrices.swapaxes(2, 3).copy()
    by_thread = matrices.view(np.uint32).reshape(-1, len(targets), WARP).swapaxes(1, 2)
    scatter(threads, targets, by_thread.reshape(-1, len(targets)))


@runs("stmatrix", f"sync aligned m8n8 x[124] trans {SHARED}")
def _store_matrices(threads, i):
    names = elements(i.operands[1])
    by_matrix = gather(threads, names, "b32").reshape(-1, WARP, len(names)).swapaxes(1, 2)
    matrices = by_matrix.copy().view(np.uint16).reshape(-1, 8, 8)
    if "trans" in i.modifiers:
        matrices = matrices.swapaxes(1, 2)
    addresses, stamps = _rows_of_matrices(threads, i.operands[0], len(names))
    threads.shared_memory.store(addresses, matrices.ravel().view(f"V{ROW_BYTES}"), stamps)


def _fragments(threads, names, type):
    """Each warp's matrix of 8 rows, whose columns go through the registers in turn."""
    parts = [threads.read(name, "b32").view(DTYPES[type]) for name in names]
    columns = ROW_BYTES // DTYPES[type].itemsize
    return np.concatenate([x.reshape(-1, 8, columns) for x in parts], 2).astype(np.float64)


def _left_operand(threads, names, type):
    """It has 16 rows, and the registers alternate between the upper and the lower 8."""
    return np.concatenate([_fragments(threads, names[half::2], type) for half in (0, 1)], 1)


def _accumulate(threads, i, products, old):
    """`products` has 16 rows for each warp. Of every 8 columns, a thread has 2 in each half."""
    warps, _, columns = products.shape
    by_thread = products.reshape(warps, 2, 8, columns // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    sums, dtype = by_thread.reshape(old.shape) + old, old.dtype
    if "satfinite" in i.modifiers:
        sums = sums.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    sums = sums.astype(np.int64) if dtype.kind == "i" else sums
    scatter(threads, i.operands[0], sums.astype(dtype))


@runs("mma", r"sync aligned m16n8k\d+ row col satfinite")
def _product_of_a_warp(threads, i):
    require_whole_warps(threads)
    (_, a, b, c), (_, a_type, b_type, c_type) = i.operands, i.types
    products = _left_operand(threads, a, a_type) @ _fragments(threads, b, b_type).swapaxes(1, 2)
    _accumulate(threads, i, products, gather(threads, c, c_type))


def _unit_offsets(layout, rows, itemsize, is_transposed):
    """Where the 16-byte units of a described matrix lie, in the order of its elements in memory.

    It has 32 bytes along the summed axis. Units come in groups of 8, each a swizzle's width apart.
    """
    leading, stride = ((layout >> shift & 0x3FFF) << 4 for shift in (16, 32))
    width = _SWIZZLE_WIDTHS[layout >> 62]
    is_swizzled = width > ROW_BYTES
    if not is_transposed:
        row, unit = np.indices((rows, 2))
        along = unit * (ROW_BYTES if is_swizzled else leading)
        return row // 8 * stride + row % 8 * width + along, width
    step, unit = np.indices((32 // itemsize, rows * itemsize // ROW_BYTES))
    between_groups, between_widths = (stride, leading) if is_swizzled else (leading, stride)
    widths, rest = np.divmod(unit * ROW_BYTES, width)
    return step // 8 * between_groups + step % 8 * width + widths * between_widths + rest, width


def _described_matrix(threads, name, rows, type, is_transposed):
    """For each group of four warps, the matrix in shared memory that its descriptor names."""
    descriptors, dtype = threads.read(name, "u64")[::_WARP_GROUP], DTYPES[type]
    layouts = set((descriptors >> 16 << 16).tolist())
    if len(layouts) > 1:
        raise Unsupported("descriptors of several layouts in one instruction")
    offsets, width = _unit_offsets(layouts.pop(), rows, dtype.itemsize, is_transposed)
    starts = (descriptors & 0x3FFF).astype(int) << 4
    addresses = swizzled(starts[:, None] + offsets.ravel(), width).ravel()
    stamps = (threads.stamps[::_WARP_GROUP] | SEVERAL_WARPS).repeat(offsets.size)
    units = threads.shared_memory.load(addresses, ROW_BYTES, stamps)
    matrices = units.view(dtype).astype(np.float64).reshape(len(starts), len(offsets), -1)
    return matrices.swapaxes(1, 2) if is_transposed else matrices


@runs("wgmma", "sync aligned fence commit_group wait_group")
def _wait(threads, i):
    """Nothing is ever under way."""


@runs("wgmma", r"mma_async sync aligned m64n\d+k\d+ satfinite")
def _product_of_four_warps(threads, i):
    """Floats have options: a sign for each operand, and whether each in memory is transposed."""
    (sums, a, b, keeps_sums, *options), (type, a_type, b_type) = i.operands, i.types
    a_sign, b_sign, *transposed = map(number_in, options or ("1", "1", "0", "0"))
    right = _described_matrix(threads, b, 2 * len(sums), b_type, transposed[-1])
    if isinstance(a, tuple):
        left = _left_operand(threads, a, a_type).reshape(len(right), 64, -1)
    else:
        left = _described_matrix(threads, a, 64, a_type, transposed[0])
    products = a_sign * b_sign * left @ right.swapaxes(1, 2)
    old = np.where(threads.read(keeps_sums, "pred")[:, None], gather(threads, sums, type), 0)
    _accumulate(threads, i, products.reshape(-1, 16, 2 * len(sums)), old)
