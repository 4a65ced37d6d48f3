"""The registers and memories of some blocks that run together."""

import numpy as np

from gpu.ptx.faults import Unsupported
from gpu.ptx.memory import BLOCK, SHARED_START, SharedMemory
from gpu.ptx.types import DTYPES, PAIRS, UNSIGNED, register_dtype

WARP = 32
ALL = slice(None)
_UNWRITTEN = np.uint64(0x5A5A5A5A5A5A5A5A)


def number_in(text):
    """The bits of an immediate operand. Floats are written in hexadecimal, after 0f or 0d."""
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)


class Threads:
    """Reads and writes have an element for each active thread, so no instruction sees a mask."""

    def __init__(self, module, launch, blocks):
        self.count = len(blocks) * module.block_size
        self.active = ALL
        """Or else an array of the numbers of the threads that run the current instruction."""
        self.global_memory = launch.memory
        self.shared_memory = SharedMemory(launch.shared_bytes, blocks)
        self.tensor_maps, self.mbarriers = {}, {}
        block, thread = np.divmod(np.arange(self.count), module.block_size)
        block += blocks.start
        self.all_stamps = block * BLOCK + thread // WARP + 1
        self._declared, self._registers = module.registers, {}
        self._given = {
            **{"%tid.x": thread, "%laneid": thread % WARP, "global_smem": SHARED_START},
            **{"%ctaid.x": block, "%ctaid.y": 0, "%ctaid.z": 0},
            **{"%nctaid.x": launch.blocks, "%nctaid.y": 1, "%nctaid.z": 1},
            **dict(zip(module.parameters, launch.arguments, strict=True)),
        }

    @property
    def stamps(self):
        return self.all_stamps[self.active]

    @property
    def lanes(self):
        return self.read("%laneid", "s32")

    def _register(self, name):
        """An immediate or a special register counts as one of 64 bits."""
        if (found := self._registers.get(name)) is not None:
            return found
        if name in self._declared:
            value = _UNWRITTEN.astype(self._declared[name])
        elif name in self._given:
            value = np.asarray(self._given[name]).astype(np.uint64)
        elif name[0] in "-0123456789":
            value = np.uint64(number_in(name) % 2**64)
        else:
            raise Unsupported(f"the operand {name}")
        found = self._registers[name] = np.full(self.count, value)
        return found

    def read(self, name, type):
        """A wider register gives its low bits. A pair gives two elements for each thread."""
        if name[0] == "!":
            return ~self.read(name[1:], type)
        bits = self._register(name)[self.active]
        return bits.astype(register_dtype(type), copy=False).view(DTYPES[type])

    def write(self, name, values, type=None):
        """A wider register gets the sign of a signed integer. `type` is needed for a pair."""
        if name == "_":
            return
        if type in PAIRS:
            values = values.view(np.uint32)
        elif values.dtype.kind not in "iub":
            values = values.view(UNSIGNED[values.itemsize])
        if self.active is ALL:
            self._registers[name] = values.astype(self._declared[name])
        else:
            self._register(name)[self.active] = values

    def addresses(self, address):
        base = self.read(address.base, "s64")
        return base + number_in(address.rest[0]) if address.rest else base.copy()
