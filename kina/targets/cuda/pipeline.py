"""The GPU's passes, from top to bottom."""

from kina.codegen.bf16 import LowerBF16Pass
from kina.codegen.target import Target
from kina.targets.cuda.axes import ExpandDeviceAxesPass
from kina.targets.cuda.calls import CudaCalls
from kina.targets.cuda.outline import OutlineDeviceKernelsPass
from kina.targets.cuda.simt.expand_math import ExpandDeviceMathPass
from kina.targets.cuda.simt.temporaries import SpillTemporariesPass


def cuda_target() -> Target:
    return Target(
        has_attention_kernel=lambda _: False,
        prepare=[ExpandDeviceAxesPass()],
        select=[SpillTemporariesPass()],
        outline=[OutlineDeviceKernelsPass(), LowerBF16Pass(), ExpandDeviceMathPass()],
        calls=CudaCalls,
        finish=[],
    )
