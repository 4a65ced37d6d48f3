"""The call of an attention kernel, with the table that `attention.h` declares."""

from xdsl.dialects.builtin import bf16, f16, f32
from xdsl.ir import Attribute

from kina.codegen.host_calls import Frame, unknown
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.targets.cpu.attention.schedule import Schedule, Sizes, schedule
from kina.targets.cpu.entries import entry
from kina.transforms.plan.masks import Mask

_ELEMENTS: dict[Attribute, int] = {f32: 0, f16: 1, bf16: 2}


def _operands(op: plan.ScoredOp) -> list[View]:
    """Matrices, after axes of heads that count first the groups and then the heads in each."""
    rows = [view.with_axes([*view.axes, (1, 0)]) for view in (op.peak, op.total)]
    views = [op.q, op.k, op.v, op.result, *rows]
    if isinstance(op, plan.AttentionGradientOp):
        views += [op.cotangent, op.dq, op.dk, op.dv]
    heads = op.q.shape[:-2]
    order = sorted(range(len(heads)), key=lambda axis: op.k.shape[axis] == 1)

    def arranged(view: View) -> View:
        axes = ((heads[axis], view.strides[axis]) for axis in order)
        return view.with_axes([*axes, *view.axes[-2:]])

    merged = plan.coalesced([*map(arranged, views + op.beside_scores)], 0, len(heads))
    if len(merged[0].shape) == 2:
        return [view.with_axes([(1, 0), *view.axes]) for view in merged]
    return merged


def _stored_mask(op: plan.ScoredOp) -> int:
    """Which input is a mask in rows of bytes, which the kernel can search. -1 if none is."""
    for position in Mask(op).stored:
        view = op.inputs[position]
        if plan.itemsize(view.buffer) == 1 and view.strides[-1] == 1:
            return position
    return -1


def call_attention(frame: Frame, e: Builder, op: plan.ScoredOp) -> Schedule:
    if op.functions is None:
        raise unknown(op)
    views, tiles = _operands(op), schedule(op)
    heads = views[0].shape[:-2]
    zero_if_masked = isinstance(op, plan.AttentionOp) and op.zero_if_masked is not None
    counts = len(heads), len(views), len(op.inputs)
    table = [*Sizes.of(op), *counts, zero_if_masked, _stored_mask(op), *tiles, *heads]
    for view in views:
        *between_heads, row, column = (s * plan.itemsize(view.buffer) for s in view.strides)
        element = _ELEMENTS.get(plan.element_of(view.buffer), 0)  # only regions read the others
        table += [*frame.place(e, view), element, row, column, *between_heads]
    functions = [entry(frame.symbols, e, name.string_value()) for name in op.functions]
    frame.run(e, f"kina_{kernel_of(op)}", frame.symbols.table(e, table), *functions)
    return tiles


def kernel_of(op: plan.ScoredOp) -> str:
    """The name of its C file."""
    return op.name.removeprefix("plan.")
