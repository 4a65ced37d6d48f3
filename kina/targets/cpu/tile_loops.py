"""One nest of a kernel on one tile, as a `linalg.generic` whose last loop suits vectors."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import memref
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerAttr, MemRefType, StridedLayoutAttr, i64
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Region, SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import NestOp
from kina.dialects.plan.scalars import evaluate, identity_of
from kina.transforms.to_linalg.builder import identity, indexing_map, iterators
from kina.transforms.to_linalg.tensors import REASSOCIATE

PREFETCH_ATTRIBUTE = "plan.prefetch"
STREAM_BYTES = 2048
"""How far ahead to prefetch an operand of which each tile has its own part."""


class Operand(NamedTuple):
    """An input or an output, within one tile."""

    argument: int
    """Which of the kernel's arguments points at its first element."""
    strides: tuple[int, ...]
    prefetch: int
    """How many bytes ahead of each access, or 0 if it is likely to be in the nearest cache."""


class LookupTable(NamedTuple):
    argument: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Given(NamedTuple):
    """A size that is the kernel's first or second size argument."""

    which: int


Size = int | Given


class TileLoops(NamedTuple):
    sizes: tuple[Size, ...]
    operands: tuple[Operand, ...]
    """The inputs and then the outputs."""
    tables: tuple[LookupTable, ...]


class _Loop(NamedTuple):
    size: Size
    strides: tuple[int, ...]
    """Of each operand."""


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Without those that do nothing, and with neighbours joined where every operand allows."""
    kept: list[_Loop] = []
    for size, strides in loops:
        if size == 1 or (isinstance(size, Given) and not any(strides)):
            continue
        outer, outer_strides = kept[-1] if kept else (None, ())
        if (
            isinstance(size, int)
            and isinstance(outer, int)
            and outer_strides == tuple(stride * size for stride in strides)
        ):
            size *= outer
            kept.pop()
        kept.append(_Loop(size, strides))
    return kept


def _vector_cost(loop: _Loop, nest: NestOp) -> float:
    """Gathers are slow and scatters slower, and short loops waste lanes."""
    pairs = zip(loop.strides, nest.loop_views, strict=True)
    gathers = sum(stride > 1 for stride, view in pairs if not plan.is_positions(view.buffer))
    scatters = sum(stride > 1 for stride in loop.strides[-len(nest.combiners) :])
    filled = 1 if isinstance(loop.size, Given) else min(loop.size / 16, 1)
    return (len(loop.strides) + 8 * (gathers + scatters)) / filled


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


def _strided(
    e: Builder,
    base: SSAValue,
    sizes: Sequence[int | SSAValue],
    strides: Sequence[int],
    prefetch: int = 0,
) -> SSAValue:
    shape = [size if isinstance(size, int) else DYNAMIC_INDEX for size in sizes]
    type = MemRefType(plan.element_of(base), shape, StridedLayoutAttr(strides, 0))
    view = e.add(memref.ReinterpretCastOp.from_dynamic(base, [0], sizes, strides, type))
    if prefetch:
        view.attributes[PREFETCH_ATTRIBUTE] = IntegerAttr(prefetch, i64)
    return view.result


class Generic:
    """Gathers the operands and the body of a `linalg.generic` on memrefs."""

    def __init__(self, e: Builder, pointers: Sequence[SSAValue], sizes: Sequence[int | SSAValue]):
        self._e, self._pointers, self._sizes = e, pointers, sizes
        self._body = Block()
        self.inner = Builder.at_end(self._body)
        self._inputs: list[SSAValue] = []
        self._outputs: list[tuple[SSAValue, tuple[int, ...]]] = []
        self._results: list[SSAValue] = []

    def _element(self, view: SSAValue) -> SSAValue:
        return self._body.insert_arg(plan.element_of(view), len(self._body.args))

    def read(self, operand: Operand) -> SSAValue:
        pointer = self._pointers[operand.argument]
        if pointer.type == INDEX:
            return self._position(pointer, operand.strides)
        self._inputs.append(_strided(self._e, pointer, self._sizes, *operand[1:]))
        return self._element(self._inputs[-1])

    def _position(self, first: SSAValue, strides: Sequence[int]) -> SSAValue:
        for axis, stride in enumerate(strides):
            if stride:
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
        shape, strides = [self._sizes[a] for a in kept], [operand.strides[a] for a in kept]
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

    def finish(self) -> None:
        self._body.add_op(linalg.YieldOp(*self._results))
        rank, (outputs, kept) = len(self._sizes), zip(*self._outputs, strict=True)
        maps = [indexing_map(rank, axes) for axes in (*[identity(rank)] * len(self._inputs), *kept)]
        parallel = tuple(axis for axis in range(rank) if all(axis in axes for axes in kept))
        loops = iterators(rank, parallel)
        self._e.add(linalg.GenericOp(self._inputs, outputs, Region(self._body), maps, loops))


def emit_loops(
    e: Builder,
    nest: NestOp,
    tile: TileLoops,
    pointers: Sequence[SSAValue],
    given: Sequence[SSAValue],
) -> None:
    sizes = [given[size.which] if isinstance(size, Given) else size for size in tile.sizes]
    generic, count = Generic(e, pointers, sizes), len(nest.inputs)
    inputs, outputs = tile.operands[:count], tile.operands[count:]
    elements = [generic.read(operand) for operand in inputs]
    tables = [_strided(e, pointers[t.argument], t.shape, t.strides) for t in tile.tables]
    if nest.reduces:
        generic.span_all_loops(outputs[0])
    values = evaluate(nest.body.block, [*elements, *tables], generic.inner.add)
    for write in zip(outputs, nest.combiner_names, values, strict=True):
        generic.write(*write)
    generic.finish()
