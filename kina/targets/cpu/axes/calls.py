"""The tables of `kina_cumsum` and `kina_argsort`."""

from typing import NamedTuple

from xdsl.dialects.builtin import f32, f64, i32, i64

from kina.codegen.host_calls import Frame, unknown
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View

_ELEMENTS = (f32, f64, i32, i64)
"""In the order of `axes.h`."""
_CUMSUM_TASK_ELEMENTS = 1 << 16


class AxisCall(NamedTuple):
    name: str
    """Of its C file. The function has `kina_` before that."""
    tasks: int
    table: list[int]


def _view(frame: Frame, e: Builder, view: View, is_reversed: bool = False) -> list[int]:
    outer, step, inner = view.strides
    if is_reversed:
        view, step = view._replace(offset=view.offset + (view.shape[1] - 1) * step), -step
    return [*frame.place(e, view), outer, step, inner]


def _cumsum(frame: Frame, e: Builder, op: plan.CumsumOp) -> AxisCall:
    views = op.views
    if op.sums.shape[2] == 1:  # the sums that advance together are those of the inner axis
        views = [view.permuted([2, 1, 0]) for view in views]
    outer, length, inner = views[0].shape
    tasks = max(min(op.sums.size // _CUMSUM_TASK_ELEMENTS, outer * inner), 1)
    table = [_ELEMENTS.index(plan.element_of(op.sums.buffer)), tasks, outer, length, inner]
    for view in views:
        table += _view(frame, e, view, op.reverse is not None)
    return AxisCall("cumsum", tasks, table)


def _argsort(frame: Frame, e: Builder, op: plan.ArgsortOp) -> AxisCall:
    if not op.work:
        raise unknown(op)
    tasks, capacity, _ = op.work[0].shape
    table = [_ELEMENTS.index(plan.element_of(op.keys.buffer)), tasks, *op.keys.shape]
    table += [op.order.shape[1], op.descending is not None, capacity]
    for view in op.views:
        table += _view(frame, e, view)
    return AxisCall("argsort", tasks, table)


def axis_call(frame: Frame, e: Builder, op: plan.CumsumOp | plan.ArgsortOp) -> AxisCall:
    return _cumsum(frame, e, op) if isinstance(op, plan.CumsumOp) else _argsort(frame, e, op)
