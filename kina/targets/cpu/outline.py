"""Turns each kernel into a launch of a function of linalg on the memrefs of one tile.

Kernels with the same structure share one function, whatever memory they work on.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import cast

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.kina import IntAttr
from kina.dialects.plan import NestOp, View
from kina.targets.cpu.tile_loops import Operand, TileLoop, emit_loop, loop_of
from kina.targets.cpu.tiling import Tiling, operations, task_count, tile_epilogue, tile_rows
from kina.transforms.plan.steps import bytes_of, summarise


@cache
def _argument_type(element: Attribute) -> Attribute:
    """A kernel gets a position as a number, and anything else as memory from there on."""
    return INDEX if element == INDEX else MemRefType(element, [DYNAMIC_INDEX])


def body_key(nest: NestOp) -> Hashable:
    numbers: dict[SSAValue, int] = {value: n for n, value in enumerate(nest.body.block.args)}
    key: list[Hashable] = [nest.combiners]
    for op in nest.body.block.ops:
        operands = tuple(numbers[operand] for operand in op.operands)
        key.append((op.name, operands, tuple(op.properties.values()), tuple(op.result_types)))
        numbers.update((result, len(numbers)) for result in op.results)
    return tuple(key)


class _Outliner:
    def __init__(self, module: ModuleOp):
        self._module = module
        self._names: dict[Hashable, str] = {}

    def launch(self, tiling: Tiling, step: Operation) -> plan.LaunchOp:
        """The launch that does the work of `step`, whose temporaries it keeps in a tile's size."""
        rank, cut = len(tiling.grid), len(tiling.grid) - len(tiling.sizes)
        starts: dict[View, int] = {}
        touched: set[View] = set()
        loops: list[TileLoop] = []
        for nest, views in tiling.stages:
            operands: list[Operand] = []
            for position, view in enumerate(views):
                is_table = nest.is_table(position)
                is_local = view.buffer.owner.parent_op() is step
                moves = (0,) * rank if is_table or is_local else view.strides[:rank]
                start = view._replace(shape=tiling.grid, strides=moves)
                axes = view.axes if is_table else view.axes[cut:]
                operands.append(Operand(starts.setdefault(start, len(starts)), axes, all(moves)))
                if not is_local and not is_table and plan.element_of(view.buffer) != INDEX:
                    touched.add(view)
            loops.append(loop_of(nest, operands, tiling.sizes))

        types = [_argument_type(plan.element_of(start.buffer)) for start in starts]
        key = (*types, *((body_key(loop.nest), *loop[1:]) for loop in loops))
        if key not in self._names:
            self._names[key] = f"kernel_{len(self._names)}"
            self._define(self._names[key], types, loops)
        launch = plan.LaunchOp.on(
            list(starts),
            kernel=SymbolRefAttr(self._names[key]),
            tile=IntAttr(tiling.tile),
            tasks=IntAttr(task_count(tiling)),
            operations=IntAttr(sum(operations(stage.nest) for stage in tiling.stages)),
            traffic=IntAttr(sum(map(bytes_of, touched))),
            summary=StringAttr(summarise([stage.nest for stage in tiling.stages])),
        )
        launch.location = step.location
        return launch

    def _define(self, name: str, types: Sequence[Attribute], loops: Sequence[TileLoop]) -> None:
        def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            for loop in loops:
                emit_loop(e, loop, arguments[:-2], arguments[-2:])
            return []

        self._module.body.block.add_op(define(name, [*types, INDEX, INDEX], body))

    def outline(self, kernel: plan.KernelOp) -> None:
        """Leaves in the kernel its temporaries or its product, and a launch."""
        nests, block = kernel.nests, kernel.body.block
        tiling = tile_epilogue(nests[0]) if kernel.product else tile_rows(nests, kernel.outer.data)
        launch = self.launch(tiling, kernel)
        block.add_op(launch)
        for nest in nests:
            block.erase_op(nest)
        rows = len(tiling.grid) - 1
        for view in (view for _, views in tiling.stages for view in views):
            if view.buffer.owner.parent_op() is kernel and view.buffer.uses:
                size = view.strides[rows] * tiling.tile or plan.size_of(view.buffer)
                smaller = plan.AllocOp.of(plan.element_of(view.buffer), size)
                block.insert_op_before(smaller, launch)
                view.buffer.replace_all_uses_with(smaller.buffer)
        for alloc in [
            op for op in block.ops if isinstance(op, plan.AllocOp) and not op.buffer.uses
        ]:
            block.erase_op(alloc)


def is_contiguous(copy: plan.CopyOp) -> bool:
    return all(view.is_dense for view in copy.views)


def as_kernel(copy: plan.CopyOp) -> plan.KernelOp:
    body = Block(arg_types=[plan.element_of(copy.operands[0])])
    body.add_op(plan.YieldOp(body.args[0]))
    kernel = plan.KernelOp([NestOp.of(copy.views, [plan.STORE], body)], 0)
    kernel.location = copy.location
    block = cast(Block, copy.parent)
    block.insert_op_before(kernel, copy)
    block.erase_op(copy)
    return kernel


class OutlineKernelsPass(ModulePass):
    """Tile each kernel, and move its loops to a function that kernels like it share."""

    name = "kina-outline-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outliner = _Outliner(op)
        for function in [each for each in op.ops if isinstance(each, func.FuncOp)]:
            for step in [s for s in function.walk() if isinstance(s, plan.KernelOp | plan.CopyOp)]:
                if isinstance(step, plan.KernelOp):
                    outliner.outline(step)
                elif not is_contiguous(step):
                    outliner.outline(as_kernel(step))
