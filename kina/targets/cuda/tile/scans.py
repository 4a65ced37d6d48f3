"""The tile kernel for running sums. A block scans tile after tile, and carries the totals."""

from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.sizes import ceil_div, clamp, next_power_of_two
from kina.symbolic import all_fixed
from kina.targets.cuda.tile.builder import Carry, TileBuilder, tile_type
from kina.targets.cuda.tile.memory import Memory, positions

_ELEMENTS_OF_A_TILE = 2048


class Cumsum:
    warps, stages = 4, 1

    def __init__(self, op: plan.CumsumOp):
        self._source, self._sums = (view.permuted((0, 2, 1)) for view in op.views)
        outer, inner, self._length = all_fixed(self._source.shape)
        self._is_reversed = op.reverse is not None
        widest = _ELEMENTS_OF_A_TILE // min(next_power_of_two(inner), 64)
        self._columns = min(next_power_of_two(self._length), widest)
        self._rows = clamp(
            _ELEMENTS_OF_A_TILE // self._columns, 1, next_power_of_two(outer * inner)
        )
        self.blocks = ceil_div(outer * inner, self._rows)

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        rows = positions(b, self._source.shape[:2], b("muli", block, self._rows), self._rows, 0)
        element = plan.element_of(self._sums.buffer)
        adder = "addf" if isinstance(element, AnyFloat) else "addi"

        def step(b: TileBuilder, first: SSAValue, before: Carry) -> Carry:
            columns = positions(b, [self._length], first, self._columns, 1)
            if self._is_reversed:
                columns = columns._replace(numbers=b("subi", self._length - 1, columns.numbers))
            x = b.broadcast(
                memory.load(b, self._source, [rows, columns]), (self._rows, self._columns)
            )
            sums = b(adder, before[0], b.scan(adder, x, 1))
            memory.store(b, self._sums, [rows, columns], sums)
            is_last = b.compare("eq", b.range(self._columns, 1, 2), self._columns - 1)
            return [b.reduce(adder, b.select(is_last, sums, -0.0), 1)]

        nothing = b.constant(-0.0, tile_type(element, (self._rows, 1)))
        b.repeat(0, self._length, self._columns, step, [nothing])
