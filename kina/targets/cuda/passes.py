"""The passes that choose and write the GPU's kernels. Their options are the fields of a `Gpu`."""

import sys
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.targets.cuda import select
from kina.targets.cuda.column_sums import JoinColumnSums, SumColumnsAfterTheProduct
from kina.targets.cuda.copies import CopyWhileReading, DropCopyInPlace, ShareOneStack
from kina.targets.cuda.description import DEFAULT_ARCHITECTURE, Gpu, wants_tiles
from kina.targets.cuda.horizontal_fusion import group_small_kernels
from kina.targets.cuda.narrow import NarrowTemporary
from kina.targets.cuda.outline import outline_kernels
from kina.targets.cuda.simt.temporaries import SpillTemporaries
from kina.targets.cuda.slice_offsets import ReadOffsetsInKernels
from kina.targets.cuda.tile.products import operand_type
from kina.targets.cuda.vectors import MakeVectorInProduct, StoreSliceInProduct
from kina.transforms.plan.memory.elide_copies import ElideCopiesPass
from kina.transforms.plan.rewriting import planned_functions, rewrite_steps, steps_in

_ADVICE = "note: to use the GPU's tensor cores, install Triton 3.6 to 3.9: pip install 'kina[gpu]'"


@dataclass(frozen=True)
class GpuPass(ModulePass):
    architecture: str = DEFAULT_ARCHITECTURE
    tiles: bool = False

    @property
    def gpu(self) -> Gpu:
        return Gpu(self.architecture, self.tiles)


def _would_use_tensor_cores(module: ModuleOp) -> bool:
    steps = (op for function in planned_functions(module) for op in steps_in(function))
    products = (op for op in steps if isinstance(op, plan.ContractOp))
    return any(op.placement is Placement.DEVICE and operand_type(op) for op in products)


@dataclass(frozen=True)
class SelectDeviceKernelsPass(GpuPass):
    """Restate the device's steps as those that it has kernels for."""

    name = "kina-select-device-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns: list[RewritePattern] = [select.CopyByKernel()]
        if self.tiles:
            rewrite_steps(op, [ShareOneStack(), CopyWhileReading()])
            ElideCopiesPass().apply(ctx, op)  # what those copies read may now be overwritten sooner
            patterns += [
                select.SortByMerging(),
                select.ScatterInOrderOfIndices(),
                select.SplitAttentionGradient(),
                JoinColumnSums(self.gpu),
                SumColumnsAfterTheProduct(),
                NarrowTemporary(),
                select.MultiplyVectorAsRows(),
                MakeVectorInProduct(self.gpu),
                StoreSliceInProduct(self.gpu),
                select.SplitLongAxis(self.gpu),
            ]
        elif wants_tiles(self.architecture) and _would_use_tensor_cores(op):
            print(_ADVICE, file=sys.stderr)
        rewrite_steps(op, patterns)


@dataclass(frozen=True)
class ScheduleLaunchesPass(GpuPass):
    """Launch small tile kernels together, and have kernels read the starts of their slices."""

    name = "kina-schedule-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in planned_functions(op):
            group_small_kernels(function, self.gpu)
        rewrite_steps(op, [ReadOffsetsInKernels(self.gpu)])


@dataclass(frozen=True)
class SpillTemporariesPass(GpuPass):
    """Move to the arena the temporaries of SIMT kernels whose rows overflow shared memory."""

    name = "kina-spill-temporaries"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_steps(op, [SpillTemporaries(self.gpu)])


@dataclass(frozen=True)
class OutlineDeviceKernelsPass(GpuPass):
    """Map each device step to blocks, in a kernel that steps like it share."""

    name = "kina-outline-device-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_steps(op, [select.CopyByKernel(), DropCopyInPlace()])
        outline_kernels(op, self.gpu)
