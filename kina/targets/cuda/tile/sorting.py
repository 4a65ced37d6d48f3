"""The tile kernels of a stable sort, and of the scatter-add that follows one.

Neither has an atomic, so the same input gives the same bits.
"""

import math

from xdsl.dialects.builtin import AnyFloat, i32
from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.sizes import ceil_div, clamp, next_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.tile.builder import Carry, TileBuilder, element_of, tile_type
from kina.targets.cuda.tile.memory import Memory, Positions, as_unsigned, positions

_ELEMENTS_OF_A_BLOCK = 2048


class MergeRuns:
    """A key's new place is the count of those that go before it, in each of the merged runs."""

    warps, stages = 4, 1

    def __init__(self, op: plan.MergeRunsOp):
        self._op, self._length = op, fixed(op.keys.shape[-1])
        count = fixed(op.keys.size)
        room = _ELEMENTS_OF_A_BLOCK * (2 if op.run.data == 1 else 1) // 2
        self._keys = clamp(room // op.ways.data, 1, next_power_of_two(count))
        self.blocks = ceil_div(count, self._keys)

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        op, run, ways = self._op, self._op.run.data, self._op.ways.data
        own = positions(b, op.keys.shape, b("muli", block, self._keys), self._keys, 0)
        row = Positions(own.rank - 1, b("divsi", own.numbers, self._length), own.mask)
        place, key = b("remsi", own.numbers, self._length), memory.load(b, op.keys, [own])
        first = b("muli", b("divsi", place, run * ways), run * ways)
        starts = b("addi", first, b("muli", b.range(ways, 1, 2), run))
        stops = b("minsi", b("addi", starts, run), self._length)

        def goes_before(other: SSAValue) -> SSAValue:
            """Whether there is a key at that place of a run, and it comes first."""
            exists = b.both(b.compare("slt", other, stops), own.mask)
            found = memory.load(b, op.keys, [row, Positions(1, other, exists)])
            is_earlier = b("andi", b.compare("eq", found, key), b.compare("slt", other, place))
            result = b.both(exists, b("ori", b.compare("slt", found, key), is_earlier))
            assert result is not None
            return result

        ends = starts  # a binary search in each run
        for stride in (*(run >> n for n in range(1, run.bit_length())), 1):
            ends = b.select(goes_before(b("addi", ends, stride - 1)), b("addi", ends, stride), ends)
        counts = b.broadcast(b("subi", ends, starts), (self._keys, ways))
        target = Positions(1, b("addi", first, b.reduce("addi", counts, 1)), own.mask)
        order = memory.load(b, op.order[0], [own]) if op.order else place
        memory.store(b, op.merged_keys, [row, target], key)
        memory.store(b, op.merged_order, [row, target], order)


class AddRuns:
    """The block that has the first of a run of equal indices sums all of that run's updates."""

    warps, stages = 4, 1

    def __init__(self, op: plan.AddRunsOp):
        self._op, (count,) = op, all_fixed(op.indices.shape)
        height, *columns = all_fixed(op.table.shape)
        self._width = min(next_power_of_two(math.prod(columns)), 256)
        usual_run = next_power_of_two(count // height)
        self._depth = clamp(usual_run, 8, 2 * _ELEMENTS_OF_A_BLOCK // self._width)
        self._runs = max(_ELEMENTS_OF_A_BLOCK // 2 // (self._depth * self._width), 1)
        self._column_blocks = ceil_div(math.prod(columns), self._width)
        self.blocks = ceil_div(count, self._runs) * self._column_blocks

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        op, (count,) = self._op, all_fixed(self._op.indices.shape)
        first = b("muli", b("divsi", block, self._column_blocks), self._runs)
        own = positions(b, [count], first, self._runs, 0, 3)
        column = b("muli", b("remsi", block, self._column_blocks), self._width)
        columns = positions(b, op.table.shape[1:], column, self._width, 2, 3)
        index = b.broadcast(memory.load(b, op.indices, [own]), (self._runs, 1, 1))
        before = own._replace(numbers=b("maxsi", b("subi", own.numbers, 1), 0))
        differs = b.compare("ne", memory.load(b, op.indices, [before]), index)
        is_first = b.both(b("ori", differs, b.compare("eq", own.numbers, 0)), own.mask)
        stored, wide = plan.element_of(op.table.buffer), op.accumulator
        adder = "addf" if isinstance(wide, AnyFloat) else "addi"

        def widened(b: TileBuilder, x: SSAValue) -> SSAValue:
            return x if element_of(x) == wide else b.convert("extf", x, wide)

        def in_run(b: TileBuilder, places: SSAValue) -> SSAValue:
            exists = b.both(is_first, b.compare("slt", places, count))
            found = memory.load(b, op.indices, [Positions(1, places, exists)])
            result = b.both(exists, b.compare("eq", found, index))
            assert result is not None
            return result

        def goes_on(b: TileBuilder, state: Carry) -> SSAValue:
            return b.any_lane(in_run(b, b("addi", own.numbers, state[0])))

        def add_some(b: TileBuilder, state: Carry) -> Carry:
            done, sums = state
            places = b("addi", b("addi", own.numbers, done), b.range(self._depth, 1, 3))
            wanted = in_run(b, places)
            order = memory.load(b, op.order, [Positions(1, places, wanted)])
            rows = memory.load(b, op.updates, [Positions(1, order, wanted), columns])
            terms = b.select(wanted, widened(b, rows), -0.0)
            return [b("addi", done, self._depth), b(adder, sums, terms)]

        zeros = b.constant(-0.0, tile_type(wide, (self._runs, self._depth, self._width)))
        _, sums = b.repeat_while(goes_on, add_some, [b.constant(0), zeros])
        row = b.resize(as_unsigned(b, index), i32)
        at = [Positions(1, row, is_first), columns]
        old = widened(b, memory.load_to_update(b, op.table, at))
        total = b(adder, old, b.reduce(adder, sums, 1))
        b.barrier()
        memory.store(
            b, op.table, at, total if wide == stored else b.convert("truncf", total, stored)
        )
