"""Turns the steps on the device into launches of kernels, from the tile generator where it can.

Steps with the same structure, sizes and strides share a kernel, whatever memory they work on.
"""

import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

from xdsl.dialects import func, gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Block, BlockArgument, Operation, Region
from xdsl.rewriter import InsertPoint, Rewriter

from kina.codegen.steps import describe
from kina.dialects import plan
from kina.dialects.kina import IntAttr, Placement
from kina.dialects.kina.base import SizeAttr
from kina.dialects.plan import View
from kina.errors import CompileError
from kina.symbolic import fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.horizontal_fusion import JOINS_NEXT_ATTRIBUTE, forbid_sharing_within
from kina.targets.cuda.operands import (
    ALIGNMENT,
    LINE_ALIGNMENT,
    ON_DEVICE_ATTRIBUTE,
    Operands,
    accesses_of,
    device_offsets,
)
from kina.targets.cuda.simt import kernels as simt
from kina.targets.cuda.simt.threads import WARP, Grid
from kina.targets.cuda.tile import kernels as tile
from kina.targets.cuda.tile.products import parts_of
from kina.transforms.plan.rewriting import (
    enclosing_loops,
    erase,
    insert_before,
    planned_functions,
    steps_in,
)

CONSTANTS_ATTRIBUTE = "kina.constants"
"""On the `gpu.module`: the bytes of all the device's constants, in hexadecimal."""

KERNEL_PREFIX = "kernel_"
"""Kernels are numbered from 0, and `support/device_context.c` finds them by these names."""

_MOST_PARAMETERS = 32764 // 8
_NOT_LAUNCHED = plan.CopyOp | plan.LoadOp | plan.KeepOp


def _is_device_step(op: Operation) -> bool:
    is_work = isinstance(op, plan.AccessOp | plan.KernelOp)
    return is_work and op.placement is Placement.DEVICE and not isinstance(op, _NOT_LAUNCHED)


def _launches(ops: Sequence[Operation]) -> Iterator[list[Operation]]:
    """The steps of each."""
    group: list[Operation] = []
    for op in filter(_is_device_step, ops):
        group.append(op)
        follower = cast(Operation, op.next_op)
        are_checks = isinstance(op, plan.CheckIndexOp) and isinstance(follower, plan.CheckIndexOp)
        if not (
            JOINS_NEXT_ATTRIBUTE in op.attributes or (are_checks and _is_device_step(follower))
        ):
            yield group
            group = []


def _could_do_harm(step: Operation) -> bool:
    """After a failed check: by writing a result, or by taking an address from an index."""
    if isinstance(step, plan.CheckIndexOp | plan.ScatterAddOp | plan.AddRunsOp):
        return True
    return any(
        (isinstance(op, plan.NestOp) and op.tables)
        or any(isinstance(view.buffer, BlockArgument) for view in op.writes)
        or any(map(device_offsets, op.views))
        for op in accesses_of(step)
    )


class _Constants:
    """They lie in one block, which is uploaded once."""

    def __init__(self) -> None:
        self.contents = bytearray()
        self._offsets: dict[bytes, int] = {}

    def offset_of(self, data: bytes) -> int:
        if data not in self._offsets:
            if len(data) > LINE_ALIGNMENT:
                self.contents += bytes(-len(self.contents) % LINE_ALIGNMENT)
            self._offsets[data] = len(self.contents)
            self.contents += data + bytes(-len(data) % ALIGNMENT)
        return self._offsets[data]

    def number_of(self, check: plan.CheckIndexOp) -> int:
        """One more than the place of the check's limit and line, which `device.c` reports."""
        line = check.explanation.encode(errors="replace")
        return 1 + self.offset_of(struct.pack("<q", check.limit.data) + line + b"\0")


class _Outliner:
    def __init__(self, target: Gpu):
        self.simt_kernels, self.tile_kernels, self.constants = Block(), Block(), _Constants()
        self._gpu = target
        self._known: dict[Hashable, tuple[str, Grid]] = {}

    def outline_all(self, function: func.FuncOp) -> None:
        ops = steps_in(function)
        for op in ops:
            if isinstance(op, plan.ConstantOp) and plan.placement_of(op.buffer) is Placement.DEVICE:
                op.offset = IntAttr(self.constants.offset_of(bytes.fromhex(op.contents.data)))
        launches, status, is_checked = list(_launches(ops)), list[View](), False
        if any(isinstance(steps[0], plan.CheckIndexOp) for steps in launches):
            Rewriter.insert_op(words := plan.StatusOp(), InsertPoint.at_start(function.body.block))
            status = [View(words.flag, (), ()), View.dense(words.report, [2])]
        for steps in launches:
            is_check = isinstance(steps[0], plan.CheckIndexOp)
            is_checked |= is_check
            follows_a_check = is_checked or any(enclosing_loops(steps[0]))
            obeys = follows_a_check and any(map(_could_do_harm, steps))
            if len(steps) > 1:
                forbid_sharing_within(function, steps)
            self._outline(steps, status[: obeys + is_check])
        for op in ops:
            if isinstance(op, plan.KeepOp):
                erase(op)
        for op in reversed(ops):
            if ON_DEVICE_ATTRIBUTE in op.attributes:
                _erase_with_users(op)

    def _outline(self, steps: Sequence[Operation], status: Sequence[View]) -> None:
        operands, works = Operands(steps, status), [describe(step) for step in steps]
        checks = {s: self.constants.number_of(s) for s in steps if isinstance(s, plan.CheckIndexOp)}
        if (key := (operands.key(), *checks.values())) not in self._known:
            name = f"{KERNEL_PREFIX}{len(self._known)}"
            self._known[key] = name, self._define(name, steps, operands, status, checks)
        name, grid = self._known[key]
        if grid.blocks > simt.MOST_BLOCKS or len(operands.extents) > _MOST_PARAMETERS:
            raise CompileError(
                f"{works[0].line}: error: `{works[0].summary}` takes {grid.blocks} blocks "
                f"and {len(operands.extents)} tensors, and a GPU allows {simt.MOST_BLOCKS} blocks "
                f"and {_MOST_PARAMETERS} tensors\n"
                "help: do the work in a `fold` over smaller parts"
            )
        pairs = list(zip(steps, works, strict=True))
        step, largest = max(pairs, key=lambda pair: fixed(pair[1].traffic))
        others = f", beside {len(steps) - 1} more" if len(steps) > 1 else ""
        launch = plan.LaunchOp.on(
            list(operands.extents),
            kernel=SymbolRefAttr(name),
            tile=SizeAttr(grid.threads),
            tasks=SizeAttr(grid.blocks),
            operations=SizeAttr(sum(w.operations // parts_of(s) for s, w in pairs)),
            traffic=SizeAttr(sum(work.traffic for work in works)),
            summary=StringAttr(f"@device {largest.summary}{others}"),
        )
        insert_before(steps[-1], launch)
        launch.location = step.location
        for each in steps:
            erase(each)

    def _define(
        self,
        name: str,
        steps: Sequence[Operation],
        operands: Operands,
        status: Sequence[View],
        checks: dict[plan.CheckIndexOp, int],
    ) -> Grid:
        emitters = [each for step in steps if (each := tile.emitter_of(step, self._gpu))]
        if not emitters:
            ops, grid = simt.define_kernel(name, steps, operands, status, [*checks.values()])
            self.simt_kernels.add_ops(ops)
            return grid
        kernel = tile.define_kernel(name, emitters, operands, status[0] if status else None)
        self.tile_kernels.add_op(kernel)
        return Grid(kernel.blocks.value.data, WARP * kernel.warps.value.data)


def _erase_with_users(op: Operation) -> None:
    for user in {use.operation for result in op.results for use in result.uses}:
        _erase_with_users(user)
    erase(op)


def outline_kernels(module: ModuleOp, target: Gpu) -> None:
    """Adds a `gpu.module` of the SIMT kernels, and a plain module of the tile kernels."""
    outliner = _Outliner(target)
    for function in planned_functions(module):
        outliner.outline_all(function)
    name = cast(SymbolRefAttr, StringAttr("kina.kernels"))  # MLIR wants a string
    kernels = gpu.ModuleOp(name, Region(outliner.simt_kernels))
    kernels.attributes[CONSTANTS_ATTRIBUTE] = StringAttr(outliner.constants.contents.hex())
    module.body.block.add_ops([kernels, ModuleOp(Region(outliner.tile_kernels))])


def kernels_of(module: ModuleOp) -> gpu.ModuleOp:
    return next(op for op in module.ops if isinstance(op, gpu.ModuleOp))


def tile_kernels_of(module: ModuleOp) -> ModuleOp:
    return next(op for op in module.ops if isinstance(op, ModuleOp))
