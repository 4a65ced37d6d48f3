"""Vectorises a reduction over windows, such as a pool or a depthwise convolution.

Vectors run along the channels. A few neighbouring windows are reduced together, in registers, and
their innermost taps are unrolled, so that they share the loads of the pixels that they have in
common. Each result takes its terms in the order of the loops.
"""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i1
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder, vector_of
from kina.sizes import ceil_div
from kina.targets.cpu.lanes import Lanes, Memory
from kina.targets.cpu.tile_loops import PREFETCH_ATTRIBUTE, STREAM_BYTES
from kina.targets.cpu.tiling import WINDOWS_AT_ONCE
from kina.targets.cpu.vector_body import VectorBody
from kina.transforms.plan.estimates import operations_of

_MOST_UNROLLED_TAPS = 7
_MOST_PREFETCHED_STEP = 4
"""Pixels from one window to the next."""
_MOST_OPERATIONS = 256
"""In all the copies of the body."""

Point = dict[int, SSAValue]
"""The index of each loop that has been entered."""


class WindowVectorizer(VectorBody):
    def __init__(self, op: linalg.GenericOp, lanes: int):
        super().__init__(op)
        length, kept = self._sizes[-1], self._outputs[0].loops
        self._lanes = (
            min(lanes, 1 << (length - 1).bit_length()) if isinstance(length, int) else lanes
        )
        self._outer = [loop for loop in range(self._last) if loop in kept]
        self._across_windows = self._outer.pop() if self._outer else None
        """The loop whose neighbouring windows are taken together."""
        self._reduced = [loop for loop in range(self._last) if loop not in kept]
        self._unrolled, self._taps = None, 1
        copies = max(_MOST_OPERATIONS // (operations_of(op.body.block) + len(op.inputs)), 1)
        taps = self._sizes[self._reduced[-1]] if self._reduced else None
        if isinstance(taps, int) and taps <= min(_MOST_UNROLLED_TAPS, copies):
            self._unrolled, self._taps = self._reduced.pop(), taps
        self._most_windows = max(
            min(WINDOWS_AT_ONCE // len(self._outputs), copies // self._taps), 1
        )
        users = (use.operation for output in self._outputs for use in output.view.uses)
        self._fills = [user for user in users if isinstance(user, linalg.FillOp)]

    def emit(self, e: Builder) -> None:
        """Every output starts from its identity in a register, so it needs no fill."""
        for fill in self._fills:
            fill.detach()
            fill.erase()
        self._outer_loops(e, {})

    def _outer_loops(self, e: Builder, at: Point) -> list[SSAValue]:
        if len(at) < len(self._outer):
            loop = self._outer[len(at)]
            e.loop(self._sizes[loop], lambda e, i, _: self._outer_loops(e, {**at, loop: i}))
        elif self._across_windows is None:
            self._channels(e, [at])
        else:
            self._blocks_of_windows(e, at, self._across_windows)
        return []

    def _blocks_of_windows(self, e: Builder, at: Point, loop: int) -> None:
        def blocks(first: SSAValue | int, length: SSAValue | int, count: int) -> None:
            def block(e: Builder, index: SSAValue, _: Sequence[SSAValue]) -> list[SSAValue]:
                start = e("addi", index, first)
                return self._channels(e, [{**at, loop: e("addi", start, n)} for n in range(count)])

            e.loop(length, block, step=count)

        length, count = self._sizes[loop], self._most_windows
        if isinstance(length, int):
            count = next((n for n in range(count, count // 2, -1) if length % n == 0), count)
            if whole := length - length % count:
                blocks(0, whole, count)
            if whole < length:
                blocks(whole, length - whole, length - whole)
        else:
            rest = e("remui", length, count)
            blocks(0, end := e("subi", length, rest), count)
            blocks(end, rest, 1)

    def _channels(self, e: Builder, windows: Sequence[Point]) -> list[SSAValue]:
        def vector(e: Builder, first: SSAValue, left: SSAValue | None = None) -> list[SSAValue]:
            mask = left and e.value("vector.create_mask", [left], vector_of(i1, self._lanes))
            self._reduce(e, mask, [{**window, self._last: first} for window in windows])
            return []

        length = self._sizes[-1]
        if isinstance(length, int):
            if whole := length - length % self._lanes:
                e.loop(whole, lambda e, first, _: vector(e, first), step=self._lanes)
            if whole < length:
                vector(e, e.constant(whole), e.constant(length - whole))
        else:
            end = e("subi", length, left := e("remui", length, self._lanes))
            e.loop(end, lambda e, first, _: vector(e, first), step=self._lanes)
            e.when(e.compare("ne", left, 0), lambda e: vector(e, end, left))
        return []

    def _indices(self, e: Builder, point: Point) -> list[SSAValue]:
        return [point.get(loop) or e.constant(0) for loop in range(self._last + 1)]

    def _reduce(self, e: Builder, mask: SSAValue | None, windows: Sequence[Point]) -> None:
        def loops(e: Builder, taps: Point, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if len(taps) == len(self._reduced):
                points = [{**window, **taps} for window in windows]
                return self._row_of_taps(Lanes(e, self._lanes, mask, False), points, totals)
            loop = self._reduced[len(taps)]
            return e.loop(self._sizes[loop], lambda e, i, x: loops(e, {**taps, loop: i}, x), totals)

        lanes = Lanes(e, self._lanes, mask, False)
        identities = [self._identity(e, n) for n in range(len(self._outputs))]
        totals = iter(loops(e, {}, identities * len(windows)))
        for window in windows:
            for memory in self._outputs:
                lanes.store(next(totals), memory, self._indices(e, window))
        for memory in self._outputs:
            self._prefetch(lanes, memory, windows)

    def _distance(self, memory: Memory, window: int, tap: int) -> object:
        """Equal for two accesses of one vector."""
        loops = self._across_windows, self._unrolled
        by_window, by_tap = (0 if loop is None else memory.stride(loop) for loop in loops)
        if isinstance(by_window, int) and isinstance(by_tap, int):
            return window * by_window + tap * by_tap
        return window, tap

    def _row_of_taps(
        self, lanes: Lanes, windows: Sequence[Point], totals: Sequence[SSAValue]
    ) -> list[SSAValue]:
        e, count, loaded = lanes.e, len(self._outputs), dict[tuple[SSAValue, object], SSAValue]()
        totals = list(totals)
        for memory in self._inputs.values():
            self._prefetch(lanes, memory, windows)
        for number, window in enumerate(windows):
            for tap in range(self._taps):
                unrolled = {} if self._unrolled is None else {self._unrolled: e.constant(tap)}
                at = self._indices(e, {**window, **unrolled})
                values = self._uniform(e, at[:-1])
                for argument, memory in self._inputs.items():
                    if argument in self._varying:
                        if (key := (argument, self._distance(memory, number, tap))) not in loaded:
                            loaded[key] = lanes.load(memory, at)
                        values[argument] = loaded[key]
                own = slice(number * count, (number + 1) * count)
                totals[own] = self._combined(lanes, at, values, totals[own])
        return totals

    def _prefetch(self, lanes: Lanes, memory: Memory, windows: Sequence[Point]) -> None:
        """This vector's share of the next block of windows, in the order of the addresses.

        Memory serves that order much faster than the order of the loads, which is pixel by pixel.
        """
        stride = 0 if self._across_windows is None else memory.stride(self._across_windows)
        channels, e = self._sizes[-1], lanes.e
        if not (isinstance(stride, int) and isinstance(channels, int)):
            return
        is_dense = 0 < stride <= _MOST_PREFETCHED_STEP * channels and memory.stride(self._last) == 1
        if is_dense and PREFETCH_ATTRIBUTE in memory.cast.attributes:
            block, (*row, column) = len(windows) * stride, self._indices(e, windows[0])
            share = ceil_div(block, channels)
            ahead = max(block * plan.itemsize(memory.view), STREAM_BYTES)
            lanes.prefetch(memory, [*row, e("muli", column, share)], ahead, share)

    def _combined(
        self,
        lanes: Lanes,
        at: Sequence[SSAValue],
        values: dict[SSAValue, SSAValue],
        totals: Sequence[SSAValue],
    ) -> list[SSAValue]:
        """A sum of products takes multiply-adds, as that of a matrix product does."""
        terms = [
            x.owner.operands
            if isinstance(x.owner, arith.MulfOp) and self._combiner(n) == "addf"
            else [x]
            for n, x in enumerate(self._results)
        ]
        wide = iter(self._evaluate(lanes, at, values, [x for term in terms for x in term]))
        return [
            lanes.e("vector.fma", next(wide), next(wide), total)
            if len(term) == 2
            else lanes.e(self._combiner(n), total, next(wide))
            for n, (term, total) in enumerate(zip(terms, totals, strict=True))
        ]
