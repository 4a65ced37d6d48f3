"""Reductions over sliding windows, such as a pool or a depthwise convolution."""

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import NestOp, View
from kina.symbolic import at_most, product, typical

_MOST_DISJOINT_TAPS = 64
"""In a window that overlaps no other."""


def _overlaps(view: View) -> bool:
    moving = product(size for size, stride in view.axes if stride)
    return not plan.is_positions(view.buffer) and typical(view.footprint) < typical(moving)


def window_axes(nest: NestOp) -> list[int]:
    """The axes that every output reduces, if they make windows, or else none."""
    if not nest.reduces or plan.STORE in nest.combiner_names:
        return []
    parallel, inputs = nest.parallel_axes, nest.inputs
    axes = [a for a, size in enumerate(nest.shape) if a not in parallel and size != 1]
    if not axes or any(view.strides[axis] for view in nest.outputs for axis in axes):
        return []
    windows = [view.permuted(axes) for view in inputs]
    is_small = at_most(product(nest.shape[axis] for axis in axes), _MOST_DISJOINT_TAPS)
    has_gaps = bool(windows) and is_small and len(plan.coalesced(windows)[0].shape) > 1
    return axes if has_gaps or any(map(_overlaps, inputs)) else []


class ReduceWindowsLate(RewritePattern):
    """Moves a window's loops next to the channels, so that its readers can join it pixel by pixel.

    A nest that reads a temporary of its own shape keeps its order, and so still joins the writer.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, NestOp) or not op.reduces or op.placement is not Placement.HOST:
            return
        axes, last = window_axes(op), len(op.shape) - 1
        if axes and last not in axes and not any(view.is_dense for view in op.inputs):
            pixels = [axis for axis in range(last) if axis not in axes]
            op.set_loop_views(plan.moved_to_front(op.loop_views, pixels))
