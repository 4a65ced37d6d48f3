"""The CPU's passes, from top to bottom."""

from functools import partial

from kina.codegen.bf16 import LowerBF16Pass
from kina.codegen.target import Target
from kina.targets.cpu.attention.select import has_kernel
from kina.targets.cpu.borders import SplitBordersPass
from kina.targets.cpu.calls import CpuCalls
from kina.targets.cpu.columns import StageColumnsPass
from kina.targets.cpu.description import Processor
from kina.targets.cpu.expand_math import ExpandMathPass
from kina.targets.cpu.gemm.tiling import Tiling
from kina.targets.cpu.handles import LayOutHandlesPass
from kina.targets.cpu.outline import OutlineKernelsPass
from kina.targets.cpu.select import SelectKernelsPass
from kina.targets.cpu.small.unroll import UnrollSmallStepsPass
from kina.targets.cpu.sparse_updates import SparseUpdatesPass
from kina.targets.cpu.vectorize import VectorizePass


def cpu_target(processor: Processor) -> Target:
    panel_bytes = Tiling("f32", processor).vectors * processor.vector_bytes
    return Target(
        has_attention_kernel=has_kernel,
        prepare=[SparseUpdatesPass()],
        select=[
            SplitBordersPass(),
            StageColumnsPass(),
            SelectKernelsPass(processor.vector_bytes, processor.vector_registers),
            LayOutHandlesPass(panel_bytes),
            UnrollSmallStepsPass(),
        ],
        outline=[OutlineKernelsPass(), LowerBF16Pass()],
        calls=partial(CpuCalls, processor=processor),
        finish=[VectorizePass(processor.vector_bytes // 4), ExpandMathPass(processor.has_fma)],
    )
