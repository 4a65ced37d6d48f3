"""The device has no kernels of its own for running sums and sorts."""

from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from kina.dialects.kina import Placement
from kina.transforms.decompose.axes import EXPAND_ARGSORT, EXPAND_CUMSUM, WidenAlongAxis
from kina.transforms.editing import apply_patterns
from kina.transforms.simplify.views import FoldEmpty


class ExpandDeviceAxesPass(ModulePass):
    """Write the device's running sums and sorts as steps of elementwise ops."""

    name = "kina-expand-device-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expand = (replace(p, placement=Placement.DEVICE) for p in (EXPAND_CUMSUM, EXPAND_ARGSORT))
        apply_patterns(op.body, [FoldEmpty(), WidenAlongAxis(), *expand])
