"""The tables of `kina_cumsum` and `kina_argsort`."""

from typing import NamedTuple

from kina.codegen.host_calls import Frame
from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.symbolic import Size
from kina.targets.cpu.tables import Dtype


class AxisView(NamedTuple):
    """Its strides count elements."""

    start: Place
    outer: Size
    step: Size
    inner: Size


class AxisSizes(NamedTuple):
    outer: Size
    length: Size
    inner: Size


class CumsumTable(NamedTuple):
    """The views start at the first element to be added, and `step` may be negative."""

    dtype: Dtype
    sizes: AxisSizes
    x: AxisView
    y: AxisView


class ArgsortTable(NamedTuple):
    dtype: Dtype
    sizes: AxisSizes
    kept: Size
    """How many positions of each row are wanted."""
    descending: bool
    keys: AxisView
    order: AxisView


def _view(frame: Frame, e: Builder, view: View, is_reversed: bool = False) -> AxisView:
    outer, step, inner = view.strides
    if is_reversed:
        view, step = view._replace(offset=view.offset + (view.shape[1] - 1) * step), -step
    return AxisView(frame.place(e, view), outer, step, inner)


def cumsum_table(frame: Frame, e: Builder, op: plan.CumsumOp) -> CumsumTable:
    views = op.views
    if op.sums.shape[2] == 1:  # the sums that advance together are those of the inner axis
        views = [view.permuted([2, 1, 0]) for view in views]
    x, y = (_view(frame, e, view, op.reverse is not None) for view in views)
    return CumsumTable(Dtype.of(op.sums), AxisSizes(*views[0].shape), x, y)


def argsort_table(frame: Frame, e: Builder, op: plan.ArgsortOp) -> ArgsortTable:
    sizes, descending = AxisSizes(*op.keys.shape), op.descending is not None
    keys, order = (_view(frame, e, view) for view in op.views)
    return ArgsortTable(Dtype.of(op.keys), sizes, op.order.shape[1], descending, keys, order)
