"""Running sums and sorts that the tile generator does not take are restated as plain ops."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.symbolic import fixed
from kina.targets.cuda.tile.memory import LONGEST_AXIS
from kina.transforms.decompose.axes import EXPAND_ARGSORT, EXPAND_CUMSUM, WIDEN_ALONG_AXIS
from kina.transforms.editing import apply_patterns
from kina.transforms.simplify.views import FoldEmpty

_LONGEST_SCAN = 1 << 16
"""One block scans a whole row, so a longer one is better summed in blocks of blocks."""


@dataclass
class _ExpandOnDevice(RewritePattern):
    has_tiles: bool

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, k.CumsumOp | k.ArgsortOp):
            return
        x, is_sort = k.Tensor.of(op.x), isinstance(op, k.ArgsortOp)
        if x.placement is k.Placement.HOST:
            return
        size, length = fixed(x.size), fixed(x.shape[op.axis.data])
        fits = size < LONGEST_AXIS and (is_sort or length <= _LONGEST_SCAN)
        if not (self.has_tiles and fits):
            expand = EXPAND_ARGSORT if is_sort else EXPAND_CUMSUM
            replace(expand, placement=k.Placement.DEVICE).match_and_rewrite(op, rewriter)


@dataclass(frozen=True)
class ExpandDeviceAxesPass(ModulePass):
    """Write the device's running sums and sorts as plain ops, unless they get tile kernels."""

    name = "kina-expand-device-axes"
    tiles: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op.body, [FoldEmpty(), WIDEN_ALONG_AXIS, _ExpandOnDevice(self.tiles)])
