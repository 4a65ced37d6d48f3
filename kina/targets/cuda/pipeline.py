"""Where the device's passes go among the others. Only a program that uses it imports this."""

from collections.abc import Iterator, Sequence

from xdsl.passes import ModulePass

from kina.targets.cuda.outline import OutlineDeviceKernelsPass
from kina.targets.cuda.simt.expand_math import ExpandDeviceMathPass
from kina.targets.cuda.simt.temporaries import SpillTemporariesPass
from kina.transforms.plan.arena import PlanBuffersPass

DEVICE_PASSES = (SpillTemporariesPass, OutlineDeviceKernelsPass, ExpandDeviceMathPass)


def with_device_passes(passes: Sequence[type[ModulePass]]) -> Iterator[type[ModulePass]]:
    """The host's outlining comes later, and takes the kernels that are left."""
    for kind in passes:
        if kind is PlanBuffersPass:
            yield from (SpillTemporariesPass, kind, OutlineDeviceKernelsPass, ExpandDeviceMathPass)
        else:
            yield kind
