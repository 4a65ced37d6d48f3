"""Turns each step on the device into a launch of a `gpu.func`.

Steps with the same structure, sizes and strides share a kernel, whatever memory they work on.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import cast

from xdsl.context import Context
from xdsl.dialects import gpu
from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, StringAttr, SymbolRefAttr, UnitAttr, i32
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kina.codegen.steps import describe
from kina.dialects import plan
from kina.dialects.kina import IntAttr, Placement
from kina.dialects.plan import View
from kina.dialects.plan.scalars import body_key
from kina.errors import CompileError
from kina.targets.cuda.simt.matmul import emit_product
from kina.targets.cuda.simt.rows import emit_rows
from kina.targets.cuda.simt.scatter import emit_scatter_add
from kina.targets.cuda.simt.threads import GLOBAL, Grid, Kernel, Work
from kina.transforms.plan.rewriting import copy_to_kernel, planned_functions, steps_in

CONSTANTS_ATTRIBUTE = "kina.constants"
"""On the `gpu.module`: the bytes of all the device's constants, in hexadecimal."""

KERNEL_PREFIX = "kernel_"
"""Kernels are numbered from 0, and `targets/cuda/support/device.c` finds them by these names."""

_CONSTANT_ALIGNMENT = 8
_MOST_BLOCKS = 2**31 - 1
_MOST_PARAMETERS = 32764 // 8

_Step = plan.KernelOp | plan.ContractOp | plan.ScatterAddOp


def _start(view: View) -> View:
    return view._replace(shape=(), strides=())


def _structure(op: plan.AccessOp) -> Hashable:
    """All of an op but its views."""
    properties = (value for name, value in op.properties.items() if name != "layouts")
    return op.name, *properties, *(body_key(region.block) for region in op.regions)


class _Operands:
    """The addresses that a step's kernel takes. Positions and its own temporaries need none."""

    def __init__(self, step: _Step):
        ops = step.body.block.ops if isinstance(step, plan.KernelOp) else [step]
        self._works = [Work(op, op.views) for op in ops if isinstance(op, plan.AccessOp)]
        self.extents: dict[View, int] = {}
        for view in (view for work in self._works for view in work.views):
            owner = view.buffer.owner
            if not isinstance(owner, plan.PositionsOp) and owner.parent_op() is not step:
                self.extents[_start(view)] = max(self.extents.get(_start(view), 0), view.extent())
        self.types = [
            plan.buffer_type(plan.element_of(start.buffer), extent, GLOBAL)
            for start, extent in self.extents.items()
        ]

    def key(self) -> Hashable:
        numbers = {start: number for number, start in enumerate(self.extents)}
        others: dict[SSAValue, int] = {}

        def place(view: View) -> Hashable:
            if _start(view) in numbers:
                return numbers[_start(view)]
            return others.setdefault(view.buffer, len(others)), view.buffer.type, view.offset

        works = (
            (_structure(op), *((place(v), *v.axes) for v in views)) for op, views in self._works
        )
        return *self.types, *works

    def within(self, body: Block) -> list[Work]:
        """The works, with views of the kernel's arguments."""
        arguments = dict(zip(self.extents, body.args, strict=True))

        def moved(view: View) -> View:
            argument = arguments.get(_start(view))
            return view if argument is None else View(argument, view.shape, view.strides)

        return [Work(op, [moved(view) for view in views]) for op, views in self._works]


def _emit(kernel: Kernel, step: _Step, works: Sequence[Work]) -> Grid:
    if isinstance(step, plan.ScatterAddOp):
        return emit_scatter_add(kernel, works[0])
    if isinstance(step, plan.ContractOp):
        return emit_product(kernel, works[0])
    return emit_rows(kernel, works, step.outer.data)


class _Outliner:
    def __init__(self) -> None:
        self.kernels = Block()
        self._known: dict[Hashable, tuple[str, Grid]] = {}

    def outline(self, step: _Step) -> None:
        operands, description = _Operands(step), describe(step)
        outer = step.outer if isinstance(step, plan.KernelOp) else None
        if (key := (operands.key(), outer)) not in self._known:
            self._known[key] = self._define(f"{KERNEL_PREFIX}{len(self._known)}", step, operands)
        name, grid = self._known[key]
        if grid.blocks > _MOST_BLOCKS or len(operands.types) > _MOST_PARAMETERS:
            raise CompileError(
                f"{description.line}: error: `{description.summary}` takes {grid.blocks} blocks "
                f"and {len(operands.types)} tensors, and a GPU allows {_MOST_BLOCKS} blocks "
                f"and {_MOST_PARAMETERS} tensors\n"
                "help: do the work in a `fold` over smaller parts"
            )
        launch = plan.LaunchOp.on(
            list(operands.extents),
            kernel=SymbolRefAttr(name),
            tile=IntAttr(grid.threads),
            tasks=IntAttr(grid.blocks),
            operations=IntAttr(description.operations),
            traffic=IntAttr(description.traffic),
            summary=StringAttr(f"@device {description.summary}"),
        )
        launch.location = step.location
        Rewriter.replace_op(step, launch)

    def _define(self, name: str, step: _Step, operands: _Operands) -> tuple[str, Grid]:
        body = Block(arg_types=operands.types)
        works = operands.within(body)
        kernel = Kernel(name, body, works)
        grid = _emit(kernel, step, works)
        body.add_op(gpu.ReturnOp([]))
        function = gpu.FuncOp(name, (operands.types, []), Region(body))
        function.attributes["gpu.kernel"] = UnitAttr()  # MLIR ignores xDSL's spelling
        # Told the sizes, LLVM narrows the arithmetic and the assembler budgets the registers.
        for which, size in ("block", grid.threads), ("grid", min(grid.blocks, _MOST_BLOCKS)):
            function.attributes[f"known_{which}_size"] = DenseArrayBase.from_list(i32, [size, 1, 1])
        self.kernels.add_ops([*kernel.shared_buffers, function])
        return name, grid


def _steps(ops: Sequence[Operation]) -> Iterator[_Step]:
    """Dense copies are left to the driver, and the others become kernels."""
    for op in ops:
        if isinstance(op, _Step) and op.placement is Placement.DEVICE:
            yield op
        elif isinstance(op, plan.CopyOp) and op.placement is Placement.DEVICE:
            yield from () if op.is_contiguous else (copy_to_kernel(op),)


def _pool_constants(ops: Sequence[Operation]) -> bytes:
    """Lays the device's constants out in one block, which is uploaded once."""
    contents, offsets = bytearray(), dict[str, int]()
    for op in ops:
        if isinstance(op, plan.ConstantOp) and plan.placement_of(op.buffer) is Placement.DEVICE:
            if (text := op.contents.data) not in offsets:
                offsets[text] = len(contents)
                contents += bytes.fromhex(text)
                contents += bytes(-len(contents) % _CONSTANT_ALIGNMENT)
            op.offset = IntAttr(offsets[text])
    return bytes(contents)


def kernels_of(module: ModuleOp) -> gpu.ModuleOp:
    return next(op for op in module.ops if isinstance(op, gpu.ModuleOp))


class OutlineDeviceKernelsPass(ModulePass):
    """Map each device step to blocks and threads, in a kernel that steps like it share."""

    name = "kina-outline-device-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outliner = _Outliner()
        ops = [step for function in planned_functions(op) for step in steps_in(function)]
        constants = StringAttr(_pool_constants(ops).hex())
        for step in _steps(ops):
            outliner.outline(step)
        name = cast(SymbolRefAttr, StringAttr("kina.kernels"))  # MLIR wants a string
        op.body.block.add_op(kernels := gpu.ModuleOp(name, Region(outliner.kernels)))
        kernels.attributes[CONSTANTS_ATTRIBUTE] = constants
