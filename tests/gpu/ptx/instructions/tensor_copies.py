"""TMA: the maps that describe a matrix, copies of its tiles, and the mbarriers that await them."""

from dataclasses import dataclass

import numpy as np

from gpu.ptx.faults import Fault
from gpu.ptx.instructions.loads_and_stores import SHARED
from gpu.ptx.instructions.table import runs
from gpu.ptx.instructions.tensor_cores import ROW_BYTES, swizzled
from gpu.ptx.memory import BLOCK
from gpu.ptx.parser import Address

_MAP_BYTES, _LONGEST_BOX = 128, 256
_ITEMSIZES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # by the code of the element's type
_SWIZZLE_WIDTHS = (ROW_BYTES, 32, 64, 128)
_FIELDS = (
    "global_address rank box_dim global_dim global_stride element_stride elemtype "
    "interleave_layout swizzle_mode fill_mode"
)


def _shared_places(threads, address):
    """For each thread, its block and an address in that block's shared memory."""
    addresses = threads.addresses(address) & 0xFFFFFFFF
    return list(zip((threads.stamps // BLOCK).tolist(), addresses.tolist(), strict=True))


@runs("tensormap", f"replace tile b1024 {SHARED} {_FIELDS}")
def _set_field(threads, i):
    """A map's bytes are opaque, so it is kept as a dict. Some fields have a value for each axis."""
    address, *axis, value = i.operands
    field = (i.modifiers[2], *(int(each, 0) for each in axis))
    values = threads.read(value, i.type).tolist()
    for place, value in zip(_shared_places(threads, address), values, strict=True):
        threads.tensor_maps.setdefault(place, {})[field] = value


@runs("tensormap", f"cp_fenceproxy global {SHARED} tensormap::generic release gpu sync aligned")
def _publish_map(threads, i):
    targets = threads.addresses(i.operands[0])
    if (targets % _MAP_BYTES).any():
        raise Fault("a misaligned tensor map")
    threads.global_memory.require_inside(targets, _MAP_BYTES)
    for target, source in zip(
        targets.tolist(), _shared_places(threads, i.operands[1]), strict=True
    ):
        threads.tensor_maps[target] = dict(threads.tensor_maps[source])


class _Tile:
    """The addresses of a tile in both memories. Its elements outside the matrix have none."""

    def __init__(self, fields, corner, shared_start):
        self.itemsize = size = _ITEMSIZES[fields["elemtype",]]
        start, stride = fields["global_address",], fields["global_stride", 0]
        width, height = fields["box_dim", 0], fields["box_dim", 1]
        swizzle = _SWIZZLE_WIDTHS[fields["swizzle_mode",]]
        self.row_bytes = fields["global_dim", 0] * size
        if any(each % ROW_BYTES for each in (start, stride, corner[0] * size, width * size)):
            raise Fault("a matrix that is not aligned for TMA")
        is_too_wide = ROW_BYTES < swizzle < width * size
        if max(width, height) > _LONGEST_BOX or is_too_wide or shared_start % 128:
            raise Fault("a tile that TMA cannot copy")
        row, column = np.indices((height, width)).reshape(2, -1) + np.array(corner[::-1])[:, None]
        self.is_inside = (row >= 0) & (row < fields["global_dim", 1])
        self.is_inside &= (column >= 0) & (column < fields["global_dim", 0])
        self.in_global = (start + row * stride + column * size)[self.is_inside]
        units = np.arange(0, height * width * size, ROW_BYTES)
        self.in_shared = swizzled(shared_start + units, swizzle)


def _tiles(threads, tensor, shared):
    """The tile of each thread that asks for a copy, and the thread's stamp."""
    maps = threads.read(tensor.base, "s64").tolist()
    corners = zip(*(threads.read(name, "s32").tolist() for name in tensor.rest), strict=True)
    copies = zip(maps, corners, _shared_places(threads, shared), threads.stamps, strict=True)
    for map, corner, (_, start), stamp in copies:
        yield _Tile(threads.tensor_maps[map], corner, start), stamp


def _load_tiles(threads, target, source, mbarrier):
    copies = zip(_tiles(threads, source, target), _shared_places(threads, mbarrier), strict=True)
    for (tile, stamp), place in copies:
        elements = np.zeros(len(tile.is_inside), f"V{tile.itemsize}")
        if count := len(tile.in_global):
            found = threads.global_memory.load(tile.in_global, tile.itemsize, np.full(count, stamp))
            elements[tile.is_inside] = found
        units = elements.view(f"V{ROW_BYTES}")
        stamps = np.full(len(units), stamp)
        threads.shared_memory.store(tile.in_shared, units, stamps, is_awaited=True)
        threads.mbarriers[place].update(expected_bytes=-elements.nbytes)


def _store_tiles(threads, target, source):
    for tile, stamp in _tiles(threads, target, source):
        if tile.row_bytes % ROW_BYTES:  # nothing promises that it stops there
            raise Fault("a store by TMA whose rows end within 16 bytes")
        stamps = np.full(len(tile.in_shared), stamp)
        units = threads.shared_memory.load(tile.in_shared, ROW_BYTES, stamps)
        if count := len(tile.in_global):
            elements = units.view(f"V{tile.itemsize}")[tile.is_inside]
            threads.global_memory.store(tile.in_global, elements, np.full(count, stamp))


@runs("cp", f"async bulk tensor 2d global {SHARED} mbarrier::complete_tx::bytes bulk_group")
def _copy_tiles(threads, i):
    (_store_tiles if "bulk_group" in i.modifiers else _load_tiles)(threads, *i.operands)


@dataclass
class _Mbarrier:
    """A phase ends when enough threads have arrived, and all the bytes that they expect."""

    needed: int
    arrivals: int = 0
    expected_bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, expected_bytes=0):
        self.arrivals += arrivals
        self.expected_bytes += expected_bytes
        if self.arrivals == self.needed and not self.expected_bytes:
            self.arrivals, self.phase = 0, self.phase + 1


@runs("mbarrier", f"init inval arrive expect_tx try_wait parity {SHARED}")
def _use_mbarrier(threads, i):
    address = next(each for each in i.operands if isinstance(each, Address))
    places, action = _shared_places(threads, address), i.modifiers[0]
    has_number = i.operands[-1] is not address
    numbers = threads.read(i.operands[-1] if has_number else "0", "u32").tolist()
    uses = zip(places, numbers, strict=True)
    if action == "init":
        threads.mbarriers |= {place: _Mbarrier(count) for place, count in uses}
    elif action == "inval":
        for place in places:
            del threads.mbarriers[place]
    elif action == "try_wait":
        if any(threads.mbarriers[place].phase % 2 == parity % 2 for place, parity in set(uses)):
            raise Fault("a wait for a copy that nobody has started")
        threads.write(i.operands[0], np.ones(len(places), bool))
    else:
        for place, count in uses:
            threads.mbarriers[place].update(action == "arrive", count)
