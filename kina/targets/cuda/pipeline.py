"""The GPU's passes, from top to bottom."""

from functools import partial

from kina.codegen.bf16 import LowerBF16Pass
from kina.codegen.target import Target
from kina.targets.cuda import passes
from kina.targets.cuda.axes import ExpandDeviceAxesPass
from kina.targets.cuda.calls import CudaCalls
from kina.targets.cuda.description import find_gpu
from kina.targets.cuda.simt.expand_math import ExpandDeviceMathPass
from kina.targets.cuda.tile import attention


def cuda_target(architecture: str | None) -> Target:
    gpu = find_gpu(architecture)
    options = gpu.architecture, gpu.has_tiles
    return Target(
        has_attention_kernel=partial(attention.has_kernel, gpu=gpu),
        prepare=[ExpandDeviceAxesPass(gpu.has_tiles)],
        select=[
            passes.SelectDeviceKernelsPass(*options),
            passes.ScheduleLaunchesPass(*options),
            passes.SpillTemporariesPass(*options),
        ],
        outline=[
            passes.OutlineDeviceKernelsPass(*options),
            LowerBF16Pass(),
            ExpandDeviceMathPass(),
        ],
        calls=CudaCalls,
        finish=[],
    )
