"""One nest of a kernel on one tile, as a `linalg.generic` whose last loop suits vectors."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IntegerAttr,
    MemRefType,
    StridedLayoutAttr,
    UnitAttr,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Region, SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import NestOp
from kina.dialects.plan.scalars import evaluate, identity_of
from kina.symbolic import Polynomial, Size, divides
from kina.transforms.plan.fusion.windows import window_axes
from kina.transforms.to_linalg.builder import identity, indexing_map, iterators
from kina.transforms.to_linalg.tensors import REASSOCIATE

PREFETCH_ATTRIBUTE = "plan.prefetch"
RUN_TIME_ROW_ATTRIBUTE = "plan.run_time_row"
"""Marks a generic whose last loop has a run-time size, and so may be short in every call."""
WINDOWS_ATTRIBUTE = "plan.windows"
"""Marks a generic whose outputs all reduce the same sliding windows."""
STREAM_BYTES = 2048
"""How far ahead to prefetch an operand of which each tile has its own part."""


class Operand(NamedTuple):
    """An input or an output, within one tile."""

    argument: int
    """Which of the kernel's arguments points at its first element."""
    strides: tuple[Size, ...]
    prefetch: int
    """How many bytes ahead of each access, or 0 if it is likely to be in the nearest cache."""


class LookupTable(NamedTuple):
    argument: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Given(NamedTuple):
    """A size that is the kernel's first or second size argument."""

    which: int
    is_often_one: bool = False


Length = Size | Given
SizeValues = Mapping[Polynomial, SSAValue]
"""The argument of a kernel that holds each run-time size."""


class TileLoops(NamedTuple):
    sizes: tuple[Length, ...]
    operands: tuple[Operand, ...]
    """The inputs and then the outputs."""
    tables: tuple[LookupTable, ...]


def without_run_time_sizes(loops: Iterable[Hashable]) -> tuple[Hashable, list[Polynomial]]:
    """A key that loops share if they differ only in their run-time sizes, and those sizes."""
    numbers: dict[Polynomial, str] = {}

    def numbered(part: object) -> object:
        if isinstance(part, Polynomial):
            return numbers.setdefault(part, f"size {len(numbers)}")
        return (
            tuple(map(numbered, cast(Iterable[object], part))) if isinstance(part, tuple) else part
        )

    return numbered(tuple(loops)), list(numbers)


class _Loop(NamedTuple):
    size: Length
    strides: tuple[Size, ...]
    """Of each operand."""


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Without those that do nothing, and with neighbours joined where every operand allows."""
    kept: list[_Loop] = []
    for size, strides in loops:
        if size == 1 or (isinstance(size, Given) and not any(strides)):
            continue
        outer, outer_strides = kept[-1] if kept else (None, ())
        if (
            isinstance(size, Size)
            and isinstance(outer, Size)
            and outer_strides == tuple(stride * size for stride in strides)
        ):
            size *= outer
            kept.pop()
        kept.append(_Loop(size, strides))
    return kept


def _gathers(strides: Sequence[Size], nest: NestOp) -> int:
    pairs = zip(strides, nest.loop_views, strict=True)
    return sum(stride not in (0, 1) for stride, view in pairs if not plan.is_positions(view.buffer))


def is_run_time_row(length: Length, strides: Sequence[Size], nest: NestOp) -> bool:
    """Whether a loop of a run-time length reduces neighbours in memory. Vectors run along one."""
    is_reduced = 0 in strides[-len(nest.combiners) :]
    return isinstance(length, Polynomial) and is_reduced and not _gathers(strides, nest)


def _vector_cost(loop: _Loop, nest: NestOp) -> float:
    """Gathers are slow and scatters slower, and short loops waste lanes."""
    if is_run_time_row(*loop, nest):
        return 0
    scatters = sum(stride not in (0, 1) for stride in loop.strides[-len(nest.combiners) :])
    size = 1 if isinstance(loop.size, Given) and loop.size.is_often_one else loop.size
    filled = min(size / 16, 1) if isinstance(size, int) else 1
    return (len(loop.strides) + 8 * (_gathers(loop.strides, nest) + scatters)) / filled


def arranged(nest: NestOp, tile: TileLoops) -> TileLoops:
    """With as few loops as will do, and the best one for vectors last."""
    strides = zip(*(operand.strides for operand in tile.operands), strict=True)
    loops = _merged([_Loop(*pair) for pair in zip(tile.sizes, strides, strict=True)])
    if loops:
        best = min(reversed(range(len(loops))), key=lambda axis: _vector_cost(loops[axis], nest))
        loops.append(loops.pop(best))
    operands = (
        operand._replace(strides=tuple(loop.strides[n] for loop in loops))
        for n, operand in enumerate(tile.operands)
    )
    return TileLoops(tuple(loop.size for loop in loops), tuple(operands), tile.tables)


def without_last_loop(nest: NestOp, tile: TileLoops, length: Polynomial) -> TileLoops:
    """The loops for calls in which the last one covers an axis whose `length` turns out to be 1."""

    def at_one(size: Size) -> Size:
        return size // length if divides(length, size) else size

    sizes = (Given(n.which) if isinstance(n, Given) else n for n in tile.sizes[:-1])
    operands = (x._replace(strides=tuple(map(at_one, x.strides[:-1]))) for x in tile.operands)
    return arranged(nest, tile._replace(sizes=tuple(sizes), operands=tuple(operands)))


def _strided(
    e: Builder,
    base: SSAValue,
    sizes: Sequence[int | SSAValue],
    strides: Sequence[int | SSAValue],
    prefetch: int = 0,
) -> SSAValue:
    shape = [size if isinstance(size, int) else DYNAMIC_INDEX for size in sizes]
    layout = StridedLayoutAttr([each if isinstance(each, int) else None for each in strides], 0)
    type = MemRefType(plan.element_of(base), shape, layout)
    view = e.add(memref.ReinterpretCastOp.from_dynamic(base, [0], sizes, strides, type))
    if prefetch:
        view.attributes[PREFETCH_ATTRIBUTE] = IntegerAttr(prefetch, i64)
    return view.result


class Generic:
    """Gathers the operands and the body of a `linalg.generic` on memrefs."""

    def __init__(
        self,
        e: Builder,
        pointers: Sequence[SSAValue],
        sizes: Sequence[Size | SSAValue],
        values: SizeValues,
    ):
        self._e, self._pointers, self._values = e, pointers, values
        self._sizes = self._known(sizes)
        self._body = Block()
        self.inner = Builder.at_end(self._body)
        self._inputs: list[SSAValue] = []
        self._outputs: list[tuple[SSAValue, tuple[int, ...]]] = []
        self._results: list[SSAValue] = []

    def _known(self, sizes: Iterable[Size | SSAValue]) -> list[int | SSAValue]:
        return [self._values[size] if isinstance(size, Polynomial) else size for size in sizes]

    def _element(self, view: SSAValue) -> SSAValue:
        return self._body.insert_arg(plan.element_of(view), len(self._body.args))

    def read(self, operand: Operand) -> SSAValue:
        pointer, strides = self._pointers[operand.argument], self._known(operand.strides)
        if pointer.type == INDEX:
            return self._position(pointer, strides)
        self._inputs.append(_strided(self._e, pointer, self._sizes, strides, operand.prefetch))
        return self._element(self._inputs[-1])

    def table(self, table: LookupTable) -> SSAValue:
        shape, strides = self._known(table.shape), self._known(table.strides)
        return _strided(self._e, self._pointers[table.argument], shape, strides)

    def _position(self, first: SSAValue, strides: Sequence[int | SSAValue]) -> SSAValue:
        for axis, stride in enumerate(strides):
            if stride != 0:
                along = self.inner.add(linalg.IndexOp(axis)).result
                step = along if stride == 1 else self.inner("muli", along, stride)
                first = self.inner("addi", first, step)
        return first

    def span_all_loops(self, output: Operand) -> None:
        """linalg learns the length of a loop from an operand, and outputs lack reduced ones."""
        if not self._inputs:
            self.read(Operand(output.argument, (0,) * len(self._sizes), 0))

    def write(self, operand: Operand, combiner: str, value: SSAValue, fresh: bool = True) -> None:
        """A reduction that is not `fresh` goes on from what the output holds."""
        kept = tuple(axis for axis, stride in enumerate(operand.strides) if stride)
        shape = [self._sizes[axis] for axis in kept]
        strides = self._known(operand.strides[axis] for axis in kept)
        view = _strided(self._e, self._pointers[operand.argument], shape, strides, operand.prefetch)
        self._outputs.append((view, kept))
        old = self._element(view)
        if combiner != plan.STORE:
            if fresh:
                start = self._e.constant(identity_of(combiner, value.type), value.type)
                self._e.add(linalg.FillOp([start], [view], []))
            flags = {"fastmath": REASSOCIATE} if combiner == "addf" else {}
            value = self.inner.value(f"arith.{combiner}", [old, value], value.type, **flags)
        self._results.append(value)

    def finish(self, *marks: str) -> None:
        self._body.add_op(linalg.YieldOp(*self._results))
        rank, (outputs, kept) = len(self._sizes), zip(*self._outputs, strict=True)
        maps = [indexing_map(rank, axes) for axes in (*[identity(rank)] * len(self._inputs), *kept)]
        parallel = tuple(axis for axis in range(rank) if all(axis in axes for axes in kept))
        loops = iterators(rank, parallel)
        op = self._e.add(linalg.GenericOp(self._inputs, outputs, Region(self._body), maps, loops))
        op.attributes.update(dict.fromkeys(marks, UnitAttr()))


def _has_run_time_row(sizes: Sequence[Length]) -> bool:
    """A tile has a band only if the axis that it cuts may turn out short."""
    has_band = any(isinstance(size, Given) and size.is_often_one for size in sizes)
    last = sizes[-1] if sizes else 1
    return isinstance(last, Polynomial) or (has_band and isinstance(last, Given))


def emit_loops(
    e: Builder,
    nest: NestOp,
    tile: TileLoops,
    arguments: Sequence[SSAValue],
    run_time_sizes: Sequence[Polynomial],
) -> None:
    """The kernel's `arguments` are its addresses, then `run_time_sizes`, and then the given two."""
    pointers, given = arguments[: -2 - len(run_time_sizes)], arguments[-2:]
    passed = dict(zip(run_time_sizes, arguments[len(pointers) : -2], strict=True))
    sizes = [given[size.which] if isinstance(size, Given) else size for size in tile.sizes]
    generic, count = Generic(e, pointers, sizes, passed), len(nest.inputs)
    inputs, outputs = tile.operands[:count], tile.operands[count:]
    elements = [generic.read(operand) for operand in inputs]
    tables = [generic.table(table) for table in tile.tables]
    if nest.reduces:
        generic.span_all_loops(outputs[0])
    values = evaluate(nest.body.block, [*elements, *tables], generic.inner.add)
    for write in zip(outputs, nest.combiner_names, values, strict=True):
        generic.write(*write)
    marks = [RUN_TIME_ROW_ATTRIBUTE] * _has_run_time_row(tile.sizes)
    generic.finish(*marks, *[WINDOWS_ATTRIBUTE] * bool(window_axes(nest)))
