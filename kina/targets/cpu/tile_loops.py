"""One stage of a kernel on one tile, as a `linalg.generic` whose last loop suits vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IntegerType,
    MemRefType,
    StridedLayoutAttr,
    UnitAttr,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Region, SSAValue

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import NestOp
from kina.transforms.to_linalg.builder import identity, indexing_map, iterators
from kina.transforms.to_linalg.tensors import REASSOCIATE

STREAM_ATTRIBUTE = "plan.stream"


class Operand(NamedTuple):
    argument: int
    """Which of the kernel's arguments points at its first element."""
    axes: Sequence[tuple[int, int]]
    is_stream: bool = False
    """Whether each tile has its own part of it, which is unlikely to be in the nearest cache."""


class Given(NamedTuple):
    """A size that is the kernel's first or second size argument."""

    which: int


class TileLoop(NamedTuple):
    nest: NestOp
    sizes: tuple[int | Given, ...]
    operands: tuple[Operand, ...]
    """For a table its own sizes and strides. For the rest, only the strides count."""


def loop_of(nest: NestOp, operands: Sequence[Operand], cut: Sequence[int | None]) -> TileLoop:
    """`cut` replaces the first sizes of the operands, with None for one that is given."""
    walked = [operand for n, operand in enumerate(operands) if not nest.is_table(n)]
    sizes: list[int | Given] = [Given(n) if size is None else size for n, size in enumerate(cut)]
    sizes += [size for size, _ in walked[-1].axes[len(cut) :]]
    strides = [tuple(operand.axes[axis][1] for operand in walked) for axis in range(len(sizes))]

    loops: list[tuple[int | Given, tuple[int, ...]]] = []
    for size, steps in zip(sizes, strides, strict=True):
        if size == 1 or (isinstance(size, Given) and not any(steps)):
            continue
        last, last_steps = loops[-1] if loops else (None, ())
        known = isinstance(size, int) and isinstance(last, int)
        if known and last_steps == tuple(step * cast(int, size) for step in steps):
            size, _ = cast(int, last) * cast(int, size), loops.pop()
        loops.append((size, steps))

    writes = len(nest.combiners)
    in_memory = [n for n, t in enumerate(_element_types(nest)) if t != INDEX]

    def vector_cost(axis: int) -> tuple[float, int]:
        """Gathers are slow and scatters slower, and short loops waste lanes."""
        size, steps = loops[axis]
        scattered = sum(steps[n] > 1 for n in in_memory) + sum(step > 1 for step in steps[-writes:])
        filled = 1 if isinstance(size, Given) else min(size / 16, 1)
        return (len(steps) + 8 * scattered) / filled, -axis

    if loops:
        loops.append(loops.pop(min(range(len(loops)), key=vector_cost)))
    fresh = iter(range(len(walked)))

    def arranged(position: int, operand: Operand) -> Operand:
        if nest.is_table(position):
            return Operand(operand.argument, tuple(operand.axes))
        column = next(fresh)
        return operand._replace(axes=tuple((0, steps[column]) for _, steps in loops))

    arranged_operands = tuple(arranged(*pair) for pair in enumerate(operands))
    return TileLoop(nest, tuple(size for size, _ in loops), arranged_operands)


def _element_types(nest: NestOp) -> list[Attribute]:
    """Those of the operands that are not tables."""
    types = [*nest.body.block.arg_types, *(value.type for value in nest.yielded)]
    return [type for n, type in enumerate(types) if not nest.is_table(n)]


def identity_of(combiner: str, type: Attribute) -> float:
    """The value that a reduction starts from."""
    half = 1 << (type.bitwidth - 1) if isinstance(type, IntegerType) else 0
    starts = {"maximumf": -math.inf, "minimumf": math.inf, "maxsi": -half, "minsi": half - 1}
    return (starts | {"minui": -1}).get(combiner, 0)


def _strided(
    e: Builder,
    base: SSAValue,
    sizes: Sequence[int | SSAValue],
    strides: Sequence[int],
    is_stream: bool = False,
) -> SSAValue:
    shape = [size if isinstance(size, int) else DYNAMIC_INDEX for size in sizes]
    type = MemRefType(plan.element_of(base), shape, StridedLayoutAttr(strides, 0))
    view = e.add(memref.ReinterpretCastOp.from_dynamic(base, [0], sizes, strides, type))
    if is_stream:
        view.attributes[STREAM_ATTRIBUTE] = UnitAttr()
    return view.result


def emit_loop(
    e: Builder, loop: TileLoop, pointers: Sequence[SSAValue], given: Sequence[SSAValue]
) -> None:
    nest, rank = loop.nest, len(loop.sizes)
    sizes = [given[size.which] if isinstance(size, Given) else size for size in loop.sizes]
    body = Block()
    inner = Builder.at_end(body)
    values: dict[SSAValue, SSAValue] = {}
    inputs: list[SSAValue] = []

    def take(view: SSAValue) -> SSAValue:
        return body.insert_arg(plan.element_of(view), len(body.args))

    for position, argument in enumerate(nest.body.block.args):
        number, axes, is_stream = loop.operands[position]
        pointer = pointers[number]
        strides = [stride for _, stride in axes]
        if nest.is_table(position):
            values[argument] = _strided(e, pointer, [size for size, _ in axes], strides)
        elif pointer.type == INDEX:
            for axis in (axis for axis in range(rank) if strides[axis]):
                along = inner.add(linalg.IndexOp(axis)).result
                step = along if strides[axis] == 1 else inner("muli", along, strides[axis])
                pointer = inner("addi", pointer, step)
            values[argument] = pointer
        else:
            inputs.append(_strided(e, pointer, sizes, strides, is_stream))
            values[argument] = take(inputs[-1])

    writes = loop.operands[nest.read_count :]
    if nest.reduces and not inputs:  # linalg learns the length of a loop from some operand
        inputs.append(_strided(e, pointers[writes[0].argument], sizes, [0] * rank))
        take(inputs[-1])
    for op in list(nest.body.block.ops)[:-1]:
        body.add_op(op.clone(values))

    outputs: list[SSAValue] = []
    output_axes: list[tuple[int, ...]] = []
    results: list[SSAValue] = []
    for write, combiner, value in zip(writes, nest.combiner_names, nest.yielded, strict=True):
        kept = tuple(axis for axis in range(rank) if write.axes[axis][1])
        strides = [write.axes[axis][1] for axis in kept]
        shape = [sizes[axis] for axis in kept]
        outputs.append(_strided(e, pointers[write.argument], shape, strides, write.is_stream))
        output_axes.append(kept)
        old, new = take(outputs[-1]), values[value]
        if combiner != plan.STORE:
            start = e.constant(identity_of(combiner, new.type), new.type)
            e.add(linalg.FillOp([start], outputs[-1:], []))
            flags = {"fastmath": REASSOCIATE} if combiner == "addf" else {}
            new = inner.value(f"arith.{combiner}", [old, new], new.type, **flags)
        results.append(new)
    body.add_op(linalg.YieldOp(*results))
    maps = [indexing_map(rank, axes) for axes in [identity(rank)] * len(inputs) + output_axes]
    parallel = tuple(axis for axis in range(rank) if all(axis in kept for kept in output_axes))
    e.add(linalg.GenericOp(inputs, outputs, Region(body), maps, iterators(rank, parallel)))
