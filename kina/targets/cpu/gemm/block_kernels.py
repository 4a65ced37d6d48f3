"""The kernels that a product calls on its blocks: one for each computed operand, and the epilogue.

A block is some lines, and a stretch of each. Lines and stretches may both span several axes, so
`contract.c` loops over all but the last of each kind, and calls the kernel for the rest.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue

from kina.codegen.bf16 import lower_bf16
from kina.codegen.symbols import Symbols
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import body_key
from kina.dialects.reshaping import row_major
from kina.symbolic import Polynomial, Size, fixed, product, typical
from kina.targets.cpu import tile_loops
from kina.targets.cpu.entries import argument_type
from kina.targets.cpu.gemm import chunks
from kina.targets.cpu.gemm.operands import Operand
from kina.targets.cpu.tile_loops import (
    STREAM_BYTES,
    Given,
    TileLoops,
    arranged,
    emit_loops,
    without_run_time_sizes,
)

_ROWS_AHEAD = 4
"""Which row an epilogue prefetches. What follows a row in memory is another block's."""


class BlockKernel(NamedTuple):
    """The axes of the nest are the batch's, those of lines, those of units, and those in a unit."""

    nest: NestOp
    line_rank: int
    unit_rank: int
    grid_rank: int
    local: View | None
    """The view that stands for a block in the thread's scratch, if one does."""
    pitch: int
    """Of that block, in elements."""
    is_along_k: bool = False
    lines_ahead: int = 0
    """Which line to prefetch. With 0, it is what follows in memory."""

    @property
    def arguments(self) -> list[View]:
        return list(dict.fromkeys(self.nest.loop_views))

    @property
    def unit(self) -> int:
        return fixed(product(self.nest.shape[self.grid_rank :]))


def _runs_along_k(operand: Operand) -> bool:
    """Whether the most of its memory is closest together along k."""
    view = max(
        operand.views, key=lambda v: 0 if plan.is_positions(v.buffer) else typical(v.footprint)
    )
    axes = list(enumerate(view.axes))[operand.batch_rank :]
    moving = ((typical(stride), -typical(size), axis) for axis, (size, stride) in axes if stride)
    return min(moving, default=(0, 0, operand.first_k_axis))[2] >= operand.first_k_axis


def _is_a_unit(shape: Sequence[Size]) -> bool:
    return isinstance(size := product(shape), int) and size <= chunks.MAX_UNIT


def kernel_of_operand(operand: Operand, is_a: bool) -> BlockKernel:
    split, is_along_k = operand.first_k_axis, _runs_along_k(operand)
    batch, indices = range(operand.batch_rank), range(operand.batch_rank, split)
    steps = range(split, len(operand.views[0].shape))
    kinds = (batch, indices, steps) if is_along_k else (batch, steps, indices)
    order = [axis for kind in kinds for axis in kind]
    views = [view.permuted(order) for view in operand.views]
    views, (_, line_rank, unit_rank) = plan.coalesced_by_kind(views, [*map(len, kinds)])
    shape, grid_rank = views[0].shape, len(views[0].shape)
    while unit_rank > 1 and _is_a_unit(shape[grid_rank - 1 :]):
        grid_rank, unit_rank = grid_rank - 1, unit_rank - 1
    chunk = View.dense(plan.AllocOp.of(operand.value.type, product(shape)).buffer, shape)
    region = operand.body.parent
    assert region is not None
    nest = NestOp.of(views, [chunk], region.clone().detach_block(0))
    pitch = chunks.pitch(plan.itemsize(chunk.buffer), is_strip=is_a and not is_along_k)
    return BlockKernel(
        nest, line_rank, unit_rank, grid_rank, chunk, pitch, is_along_k, chunks.STREAMED_LINES
    )


def kernel_of_epilogue(op: ContractOp, nest: NestOp) -> BlockKernel:
    """It merges the loops of `nest`, which are those of the product's result."""
    (sums,) = op.outputs
    views, ranks = [sums, *nest.loop_views], op.ranks.data[:3]
    (sums, *views), (_, line_rank, unit_rank) = plan.coalesced_by_kind(views, ranks)
    nest.set_loop_views(views)
    local = sums if is_local(sums) else None
    pitch = chunks.SUMS_PITCH // plan.itemsize(sums.buffer)
    return BlockKernel(
        nest, line_rank, unit_rank, len(sums.shape), local, pitch, False, _ROWS_AHEAD
    )


def is_local(sums: View) -> bool:
    """Whether only the block that a thread is working on exists."""
    return isinstance(sums.buffer.owner.parent_op(), plan.KernelOp)


def _loops(kernel: BlockKernel) -> TileLoops:
    last, line = kernel.grid_rank - 1, kernel.grid_rank - 1 - kernel.unit_rank
    arguments = kernel.arguments

    def operand(view: View) -> tile_loops.Operand:
        if view == kernel.local:
            strides = kernel.pitch, *row_major((2, *view.shape[last + 1 :]))
            return tile_loops.Operand(arguments.index(view), strides, 0)
        across, along = view.strides[line], view.strides[last:]
        ahead = max(STREAM_BYTES, kernel.lines_ahead * typical(across) * plan.itemsize(view.buffer))
        return tile_loops.Operand(
            arguments.index(view), (across, *along), ahead if across and along[0] else 0
        )

    # A size of 1 is known, so that the kernel does not spend its vectors on that axis.
    shape = kernel.nest.shape
    sizes = (Given(n) if shape[axis] != 1 else 1 for n, axis in enumerate((line, last)))
    operands = tuple(map(operand, kernel.nest.loop_views))
    return arranged(kernel.nest, TileLoops((*sizes, *shape[last + 1 :]), operands, ()))


def define_kernel(symbols: Symbols, kernel: BlockKernel) -> tuple[str, list[Polynomial]]:
    """Gives the name of a function that kernels like it share, and the run-time sizes it takes."""
    types: list[Attribute] = [argument_type(plan.element_of(v.buffer)) for v in kernel.arguments]
    loops = _loops(kernel)
    structure, sizes = without_run_time_sizes([loops])

    def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
        emit_loops(e, kernel.nest, loops, arguments, sizes)
        return []

    key = repr((types, body_key(kernel.nest.body.block), structure))
    name = f"block_kernel_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if name not in symbols.functions:
        symbols.add(function := define(name, [*types, *[INDEX] * (len(sizes) + 2)], body))
        lower_bf16(function)
    return name, sizes
