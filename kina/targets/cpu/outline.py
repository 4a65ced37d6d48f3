"""Turns each kernel into a launch of a function of linalg on the memrefs of one tile.

Kernels with the same structure share one function, whatever memory they work on.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.codegen.steps import describe_nests
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.kina import Placement
from kina.dialects.kina.base import SizeAttr
from kina.dialects.kina.types import SizesAttr
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import body_key, is_identity
from kina.symbolic import Polynomial, Size, fixed, less
from kina.targets.cpu.attention.outline import OutlineAttention
from kina.targets.cpu.entries import argument_type
from kina.targets.cpu.tile_loops import (
    STREAM_BYTES,
    Given,
    LookupTable,
    Operand,
    TileLoops,
    arranged,
    emit_loops,
    without_last_loop,
    without_run_time_sizes,
)
from kina.targets.cpu.tiling import Tiling, task_count, tile_rows
from kina.targets.cpu.transposition import Transposition
from kina.transforms.plan.rewriting import copy_to_kernel, erase, insert_before, rewrite_steps


class _Stage(NamedTuple):
    """The loops of one nest."""

    loops: TileLoops
    row: Polynomial | None = None
    """The run-time length of the axis that its vectors run along, if another axis could serve."""
    columnar: TileLoops | None = None
    """The loops for a `row` of 1, as of one token or one example, which would fill one lane."""


def _stage(nest: NestOp, loops: TileLoops, tiling: Tiling) -> _Stage:
    outer, last = loops.sizes[:-1], loops.sizes[-1] if loops.sizes else 1
    row = tiling.grid[-1] if last == Given(0) else last
    if not isinstance(row, Polynomial) or less(1, row) or all(isinstance(n, int) for n in outer):
        return _Stage(loops)
    return _Stage(loops, row, without_last_loop(nest, loops, row))


def _emit_stage(
    e: Builder, nest: NestOp, stage: _Stage, arguments: Sequence[SSAValue], sizes: list[Polynomial]
) -> None:
    def emit(loops: TileLoops, e: Builder) -> list[SSAValue]:
        emit_loops(e, nest, loops, arguments, sizes)
        return []

    if stage.row is None or stage.columnar is None:
        emit(stage.loops, e)
        return
    row = arguments[sizes.index(stage.row) - len(sizes) - 2]
    e.when(e.compare("eq", row, 1), partial(emit, stage.columnar))
    e.when(e.compare("ne", row, 1), partial(emit, stage.loops))


class _Arguments:
    """The addresses that a kernel takes, each as a view over the grid."""

    def __init__(self, kernel: plan.KernelOp, tiling: Tiling):
        self._kernel, self._tiling = kernel, tiling
        self.numbers: dict[View, int] = {}

    def _number(self, view: View, strides: tuple[Size, ...]) -> int:
        start = view._replace(shape=self._tiling.grid, strides=strides)
        return self.numbers.setdefault(start, len(self.numbers))

    def loops_of(self, nest: NestOp) -> TileLoops:
        grid, tile, band, is_even, _ = self._tiling
        last = fixed(tile) if is_even else Given(0)
        cut = (last,) if band == 1 else (Given(1, is_often_one=True), last)
        first, still = len(grid) - len(cut), (0,) * len(grid)
        operands: list[Operand] = []
        for view in nest.loop_views:
            is_local = view.buffer.owner.parent_op() is self._kernel
            moves = still if is_local else view.strides[: len(grid)]
            operands.append(
                Operand(self._number(view, moves), view.strides[first:], STREAM_BYTES * all(moves))
            )
        tables = [
            LookupTable(self._number(view, still), view.shape, view.strides) for view in nest.tables
        ]
        sizes = (*cut, *nest.shape[len(grid) :])
        return arranged(nest, TileLoops(sizes, tuple(operands), tuple(tables)))


def _shrink_temporaries(kernel: plan.KernelOp, tiling: Tiling) -> None:
    """Each keeps only the rows of one tile."""
    written = {view.buffer: view for nest in tiling.nests for view in nest.outputs}
    for alloc in kernel.temporaries:
        *_, across, row = 0, *written[alloc.buffer].strides[: len(tiling.grid)]
        size = row * tiling.tile + across * (tiling.band - 1) or plan.size_of(alloc.buffer)
        insert_before(alloc, smaller := plan.AllocOp.of(plan.element_of(alloc.buffer), size))
        alloc.buffer.replace_all_uses_with(smaller.buffer)
        erase(alloc)


class SelectCopy(RewritePattern):
    """Leaves as copies the contiguous ones and the transpositions, which need no linalg."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        match op:
            case plan.CopyOp(placement=Placement.HOST):
                if not op.is_contiguous and not Transposition.of(*op.views):
                    copy_to_kernel(op)
            case plan.KernelOp(placement=Placement.HOST, product=None, unrolled=None, nests=[nest]):
                is_copy = len(nest.inputs) == len(nest.outputs) == 1 and not nest.reduces
                if is_copy and is_identity(nest.body.block) and Transposition.of(*nest.views):
                    insert_before(op, plan.CopyOp.on(*nest.views))
                    erase(op)
            case _:
                pass


class OutlineKernel(RewritePattern):
    """Leaves in a kernel its temporaries, and a launch. A product calls its epilogue itself."""

    def __init__(self, module: ModuleOp):
        self._module = module
        self._names: dict[Hashable, str] = {}

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.KernelOp) or op.placement is not Placement.HOST:
            return
        if op.product or op.unrolled is not None:
            return
        nests, work = op.nests, describe_nests(op)
        tiling = tile_rows(nests, op.outer.data)
        _shrink_temporaries(op, tiling)
        arguments = _Arguments(op, tiling)
        stages = {nest: _stage(nest, arguments.loops_of(nest), tiling) for nest in nests}
        types = [argument_type(plan.element_of(view.buffer)) for view in arguments.numbers]
        name, sizes = self._function(types, stages)
        launch = plan.LaunchOp.on(
            list(arguments.numbers),
            kernel=SymbolRefAttr(name),
            tile=SizeAttr(tiling.tile),
            tasks=SizeAttr(task_count(tiling)),
            operations=SizeAttr(work.operations),
            traffic=SizeAttr(work.traffic),
            summary=StringAttr(work.summary),
        )
        if tiling.band != 1:
            launch.band = SizeAttr(tiling.band)
        if sizes:
            launch.sizes = SizesAttr(tuple(sizes))
        launch.location = op.location
        op.body.block.add_op(launch)
        for nest in nests:
            erase(nest)

    def _function(
        self, types: list[Attribute], stages: dict[NestOp, _Stage]
    ) -> tuple[str, list[Polynomial]]:
        """Its name, and the run-time sizes that it takes after the addresses."""
        structure, sizes = without_run_time_sizes(stages.values())

        def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            for nest, stage in stages.items():
                _emit_stage(e, nest, stage, arguments, sizes)
            return []

        key = (*types, structure, *((body_key(n.body.block), n.combiners) for n in stages))
        if key not in self._names:
            self._names[key] = name = f"kernel_{len(self._names)}"
            self._module.body.block.add_op(
                define(name, [*types, *[INDEX] * (len(sizes) + 2)], body)
            )
        return self._names[key], sizes


class OutlineKernelsPass(ModulePass):
    """Tile each kernel of the host, and move its loops to a function that others like it share."""

    name = "kina-outline-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_steps(op, [SelectCopy(), OutlineKernel(op), OutlineAttention(op)])
