"""What every device kernel is built from: threads, shared memory, and the elements of views."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import gpu, memref
from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr, i32, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import arithmetic
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.shifts import SHIFTS, within_width

WARP = 32
THREADS = 256
"""The most that a block has."""

_REACH_OF_32_BITS = 1 << 30
"""A GPU has no 64-bit arithmetic of its own. The margin is for tiles that overhang."""

GLOBAL, SHARED = IntegerAttr(1, i64), IntegerAttr(3, i64)
"""NVVM's address spaces."""

Point = Sequence[SSAValue]
"""A position on each axis of a view."""

Carry = Sequence[SSAValue]


class Grid(NamedTuple):
    blocks: int
    threads: int


class Work(NamedTuple):
    """An op of the plan, with its views as the kernel sees them."""

    op: plan.AccessOp
    views: list[View]


class Stage(NamedTuple):
    """A nest, with its views as the kernel sees them."""

    nest: NestOp
    loop_views: list[View]
    tables: list[View]

    @staticmethod
    def of(work: Work) -> "Stage":
        nest, views = cast(NestOp, work.op), work.views
        first, last = len(nest.inputs), nest.read_count
        return Stage(nest, views[:first] + views[last:], views[first:last])

    @property
    def inputs(self) -> list[View]:
        return self.loop_views[: -len(self.nest.combiners)]

    @property
    def outputs(self) -> list[View]:
        return self.loop_views[-len(self.nest.combiners) :]

    @property
    def shape(self) -> tuple[int, ...]:
        return all_fixed(self.loop_views[-1].shape)


def unravel(e: Builder, position: SSAValue, shape: Sequence[int]) -> list[SSAValue]:
    """The point that is at `position` in row-major order."""
    point: list[SSAValue] = []
    for size in reversed(shape[1:]):
        point.append(e("remui", position, size))
        position = e("divui", position, size)
    return [position, *reversed(point)] if shape else []


def guarded(
    e: Builder,
    conditions: Sequence[SSAValue],
    body: Callable[[Builder], Carry],
    otherwise: Carry = (),
) -> Carry:
    """Runs `body` if all the conditions hold. There may be none."""
    if not conditions:
        return body(e)
    condition, *others = conditions
    for other in others:
        condition = e("andi", condition, other)
    return e.when(condition, body, otherwise)


def _position(e: Builder, view: View, at: Point) -> SSAValue:
    offset, strides = fixed(view.offset), all_fixed(view.strides)
    terms = [e("muli", x, stride) for x, stride in zip(at, strides, strict=True) if stride]
    if not terms:
        return e.constant(offset)
    total = e("addi", terms[0], offset) if offset else terms[0]
    for term in terms[1:]:
        total = e("addi", total, term)
    return as_type(e, total, INDEX)


def as_type(e: Builder, number: SSAValue, type: Attribute) -> SSAValue:
    """Converts between an index and an integer, where neither is negative."""
    return number if number.type == type else e.convert("index_cast", number, type)


def _aligned(access: Operation, view: View) -> Operation:
    """Left unsaid, an `i64` would count as aligned to 4 bytes, and be moved in two halves."""
    if plan.element_of(view.buffer) == i64:
        access.attributes["alignment"] = IntegerAttr(8, i64)
    return access


def load(e: Builder, view: View, at: Point) -> SSAValue:
    element, position = plan.element_of(view.buffer), _position(e, view, at)
    if element == INDEX:
        return position
    return _aligned(e.create("memref.load", [view.buffer, position], [element]), view).results[0]


def store(e: Builder, value: SSAValue, view: View, at: Point) -> None:
    _aligned(e.create("memref.store", [value, view.buffer, _position(e, view, at)]), view)


def evaluate(e: Builder, stage: Stage, at: Point) -> list[SSAValue]:
    """What a nest yields at one point."""
    body, elements = stage.nest.body.block, [load(e, view, at) for view in stage.inputs]
    values = dict[SSAValue, SSAValue](zip(body.args, elements, strict=False))
    tables = dict[SSAValue, View](zip(body.args[len(elements) :], stage.tables, strict=True))
    for op in arithmetic(body):
        if isinstance(op, memref.LoadOp):
            values[op.res] = load(e, tables[op.memref], [values[index] for index in op.indices])
        elif op.name in SHIFTS:
            x, count = (values[operand] for operand in op.operands)
            values[op.results[0]] = e(op.name, x, within_width(e, op, count))
        else:
            e.add(op.clone(values))
    return [values[value] for value in stage.nest.yielded]


class Kernel:
    """The body of a kernel as it is written. Grids and blocks have one dimension."""

    def __init__(self, name: str, body: Block, works: Sequence[Work]):
        self.e = e = Builder.at_end(body)
        self.shared_buffers: list[Operation] = []
        self._name = name
        views = (view for work in works for view in work.views)
        reach = max(max(fixed(v.size), fixed(v.offset + v.extent())) for v in views)
        self.integer = i32 if reach < _REACH_OF_32_BITS else i64
        x = gpu.DimensionAttr(gpu.DimensionEnum.X)
        self.thread = as_type(e, e.add(gpu.ThreadIdOp(x)).result, self.integer)
        self.block = as_type(e, e.add(gpu.BlockIdOp(x)).result, self.integer)

    def shared(self, element: Attribute, size: int) -> SSAValue:
        """A new buffer of which each block has its own."""
        name = f"shared_{len(self.shared_buffers)}_of_{self._name}"
        type = plan.buffer_type(element, size, SHARED)
        buffer = memref.GlobalOp.get(StringAttr(name), type, UnitAttr(), alignment=16)
        self.shared_buffers.append(buffer)
        return self.e.add(memref.GetGlobalOp(name, type)).memref

    def loop(
        self,
        e: Builder,
        stop: int | SSAValue,
        step: int,
        body: Callable[[Builder, SSAValue, Carry], Carry],
        carried: Carry = (),
    ) -> Carry:
        """A loop from 0, which counts in the kernel's integers."""
        if isinstance(stop, int) and stop <= step:
            return body(e, e.constant(0, self.integer), carried)
        limit = stop if isinstance(stop, int) else as_type(e, stop, INDEX)
        return e.loop(
            limit, lambda e, i, old: body(e, as_type(e, i, self.integer), old), carried, step
        )


def barrier(e: Builder) -> None:
    """Every thread of the block must reach it, so it may stand under no guard."""
    e.add(gpu.BarrierOp())
