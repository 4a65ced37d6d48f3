"""How a vector of a kernel is loaded and stored, for each stride and with or without a mask."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import memref, vector
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    IntegerType,
    VectorType,
    i1,
    i32,
    i64,
)
from xdsl.ir import Operation, SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, lanes_of, vector_of
from kina.sizes import CACHE_LINE_BYTES
from kina.targets.cpu.tile_loops import PREFETCH_ATTRIBUTE, STREAM_BYTES

_MOST_SHUFFLED_STRIDE = 4
"""Up to this, loading what lies between the elements too is faster than loading each alone."""
_PREFETCH = {"isWrite": IntegerAttr(0, i1), "isDataCache": IntegerAttr(1, i1)}


def _mixed(static: Sequence[int], dynamic: Sequence[SSAValue]) -> list[int | SSAValue]:
    values = iter(dynamic)
    return [next(values) if number == DYNAMIC_INDEX else number for number in static]


class Memory(NamedTuple):
    """An operand of the generic, and the loop that indexes each of its axes."""

    view: SSAValue
    loops: list[int]

    @property
    def cast(self) -> memref.ReinterpretCastOp:
        return cast(memref.ReinterpretCastOp, self.view.owner)

    def stride(self, loop: int) -> int | SSAValue:
        if loop not in self.loops:
            return 0
        strides = _mixed(self.cast.static_strides.get_values(), self.cast.strides)
        return strides[self.loops.index(loop)]

    def sizes(self) -> list[int | SSAValue]:
        return _mixed(self.cast.static_sizes.get_values(), self.cast.sizes)

    def at(self, indices: Sequence[SSAValue]) -> list[SSAValue]:
        return [self.view, *(indices[loop] for loop in self.loops)]


def linear(e: Builder, terms: Sequence[tuple[SSAValue, int | SSAValue]]) -> SSAValue:
    total = e.constant(0, terms[0][0].type if terms else INDEX)
    for index, stride in terms:
        if isinstance(stride, SSAValue) and (lanes := lanes_of(index.type)):
            stride = e.splat(stride, lanes)
        total = total if stride == 0 else e("addi", total, e("muli", index, stride))
    return total


class Lanes(NamedTuple):
    """Loads and stores of one vector, which touch only the lanes of `mask` if there is one."""

    e: Builder
    width: int
    mask: SSAValue | None
    is_stream: bool = True
    """Whether accesses follow each other in memory, so that each can prefetch for a later one."""

    def counting(self, stride: int | SSAValue) -> SSAValue:
        if isinstance(stride, SSAValue):
            return self.e("muli", self.counting(1), self.e.splat(stride, self.width))
        type = VectorType(i64, [self.width])
        numbers = DenseIntOrFPElementsAttr.from_list(type, [n * stride for n in range(self.width)])
        return self.e.convert(
            "index_cast", self.e.value("arith.constant", [], type, value=numbers), INDEX
        )

    def _enabled(self) -> SSAValue:
        return self.mask or self.e.constant(1, vector_of(i1, self.width))

    def _first(self, memory: Memory, at: Sequence[SSAValue]) -> SSAValue:
        return linear(self.e, [(at[loop], memory.stride(loop)) for loop in memory.loops])

    def _spread(self, memory: Memory, at: Sequence[SSAValue]) -> tuple[SSAValue, SSAValue]:
        return self._first(memory, at), self.counting(memory.stride(len(at) - 1))

    def gather(self, memory: Memory, first: SSAValue, offsets: SSAValue) -> SSAValue:
        type = vector_of(plan.element_of(memory.view), self.width)
        operands = [memory.cast.source, first, offsets, self._enabled(), self.e.constant(0, type)]
        return self.e.value("vector.gather", operands, type)

    def _follow_stream(self, memory: Memory, at: Sequence[SSAValue]) -> None:
        """The hardware's own prefetching stops at the end of each page."""
        if self.is_stream and (attribute := memory.cast.attributes.get(PREFETCH_ATTRIBUTE)):
            distance = cast(IntegerAttr, attribute).value.data
            self.prefetch(memory, at, distance)

    def prefetch(
        self, memory: Memory, at: Sequence[SSAValue], distance: int, count: int = 1
    ) -> None:
        """The `count` vectors that are so many bytes ahead."""
        # What is needed much later would not last in the first-level cache.
        locality = IntegerAttr(3 if distance <= STREAM_BYTES else 2, i32)
        *row, column = memory.at(at)
        size = plan.itemsize(memory.view)
        for line in range(0, count * self.width * size, CACHE_LINE_BYTES):
            ahead = self.e("addi", column, (distance + line) // size)
            self.e.create("memref.prefetch", [*row, ahead], (), localityHint=locality, **_PREFETCH)

    def load(self, memory: Memory, at: Sequence[SSAValue]) -> SSAValue:
        e, type = self.e, vector_of(plan.element_of(memory.view), self.width)
        stride = memory.stride(len(at) - 1)
        if stride not in (0, 1) and self.mask is None:
            first = self._first(memory, at)
            if isinstance(stride, int) and stride <= min(_MOST_SHUFFLED_STRIDE, self.width):
                return self._load_and_shuffle(memory, first, stride)
            return self._load_each(memory, first, stride)
        if stride != 1:
            return self.gather(memory, *self._spread(memory, at))
        if self.mask is None:
            self._follow_stream(memory, at)
            return e.value("vector.load", memory.at(at), type)
        return e.value("vector.maskedload", [*memory.at(at), self.mask, e.constant(0, type)], type)

    def _load_each(self, memory: Memory, first: SSAValue, stride: int | SSAValue) -> SSAValue:
        """One lane at a time, which is faster than a gather instruction."""
        e, element = self.e, plan.element_of(memory.view)
        places = self._each_place(first, stride)
        lanes = [e.value("memref.load", [memory.cast.source, at], element) for at in places]
        return e.value("vector.from_elements", lanes, vector_of(element, self.width))

    def _store_each(self, value: SSAValue, memory: Memory, at: Sequence[SSAValue]) -> None:
        """The same, for a scatter instruction."""
        e, element = self.e, plan.element_of(memory.view)
        places = self._each_place(self._first(memory, at), memory.stride(len(at) - 1))
        for lane, place in enumerate(places):
            number = e.add(vector.ExtractOp(value, [lane], element)).result
            e.create("memref.store", [number, memory.cast.source, place])

    def _each_place(self, first: SSAValue, stride: int | SSAValue) -> Iterator[SSAValue]:
        for lane in range(self.width):
            step = lane * stride if isinstance(stride, int) else self.e("muli", stride, lane)
            yield self.e("addi", first, step)

    def _load_and_shuffle(self, memory: Memory, first: SSAValue, stride: int) -> SSAValue:
        """Every `stride`th element, from whole vectors. The last one ends with the last lane's."""
        e, width = self.e, self.width
        type = vector_of(plan.element_of(memory.view), width)
        wanted, found = [lane * stride for lane in range(width)], e.constant(0, type)
        for start in *range(0, wanted[-1] - width + 1, width), wanted[-1] - width + 1:
            part = e.value("vector.load", [memory.cast.source, e("addi", first, start)], type)
            order = [
                width + at - start if 0 <= at - start < width else lane
                for lane, at in enumerate(wanted)
            ]
            found = e.shuffle(found, part, order)
        return found

    def load_backwards(self, table: SSAValue, indices: Sequence[SSAValue]) -> SSAValue:
        """Each lane reads the element before that of the lane before it."""
        backwards = list(reversed(range(self.width)))
        first = [self.e.add(vector.ExtractOp(i, backwards[:1], INDEX)).result for i in indices]
        row = self.load(Memory(table, list(range(len(first)))), first)
        return self.e.shuffle(row, row, backwards)

    def store(self, value: SSAValue, memory: Memory, at: Sequence[SSAValue]) -> None:
        if memory.stride(len(at) - 1) != 1 and self.mask is None:
            self._store_each(value, memory, at)
        elif memory.stride(len(at) - 1) != 1:
            where = [memory.cast.source, *self._spread(memory, at), self._enabled()]
            self.e.create("vector.scatter", [*where, value])
        elif self.mask is None:
            self._follow_stream(memory, at)
            self.e.create("vector.store", [value, *memory.at(at)])
        else:
            self._store_masked(value, memory.at(at), self.mask)

    def _store_masked(self, value: SSAValue, place: list[SSAValue], mask: SSAValue) -> None:
        def all_enabled(e: Builder) -> list[SSAValue]:
            e.create("vector.maskedstore", [*place, mask, value])
            return []

        def first_lane(e: Builder) -> list[SSAValue]:
            e.create("memref.store", [e.add(vector.ExtractOp(value, [0], element)).result, *place])
            return []

        e, element = self.e, plan.element_of(place[0])
        if not isinstance(element, IntegerType) or element == i64:
            all_enabled(e)
            return
        # With AVX-512, LLVM 22 drops the truncation before a masked store of one lane, and so
        # writes past the end.
        (count,) = cast(Operation, mask.owner).operands
        e.when(e.compare("eq", count, 1), first_lane)
        e.when(e.compare("ne", count, 1), all_enabled)
