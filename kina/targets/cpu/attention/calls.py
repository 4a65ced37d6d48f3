"""The tables of `kina_attention` and `kina_attention_gradient`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from xdsl.dialects.builtin import AnyFloat

from kina.codegen.host_calls import Frame
from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.symbolic import Polynomial, Size, product
from kina.targets.cpu.tables import Dtype
from kina.transforms.plan.masks import Mask
from kina.transforms.plan.rewriting import readers


class AttentionSizes(NamedTuple):
    queries: Size
    keys: Size
    key_width: Size
    value_width: Size
    groups: Size
    heads: Size
    """In each group. They share their keys and values."""


class AttentionOperand(NamedTuple):
    """A matrix for each head. Its strides count bytes."""

    start: Place
    dtype: Dtype
    head_strides: Sequence[Size]
    row_stride: Size
    column_stride: Size


class AttentionTable(NamedTuple):
    sizes: AttentionSizes
    head_sizes: Sequence[Size]
    """The axes that count the groups, and then those that count the heads in each."""
    q: AttentionOperand
    k: AttentionOperand
    v: AttentionOperand
    result: AttentionOperand
    peak: AttentionOperand
    total: AttentionOperand
    beside_scores: Sequence[AttentionOperand]
    """What the regions read or write: the inputs, and then any of their gradients."""
    region_sizes: Sequence[Size]
    inputs: int
    stored_mask: int
    """Which input is a mask in rows of bytes, which the kernel can search. -1 if none is."""
    zero_if_masked: bool
    may_stream: bool
    """Whether the keys and values may be read in place."""


class GradientTable(NamedTuple):
    forward: AttentionTable
    cotangent: AttentionOperand
    dq: AttentionOperand
    dk: AttentionOperand
    dv: AttentionOperand


class RegionArgument(IntEnum):
    """Those of an outlined region: two tiles, where they start, and each operand from there on.

    The sizes of `region_sizes` follow.
    """

    FIRST_TILE, SECOND_TILE, QUERY, KEY, FIRST_INPUT = range(5)


class ScoreTile(IntEnum):
    MOST_KEYS = 512
    PITCH = MOST_KEYS + 16
    """The room for a row. A power of two would crowd the rows into few sets of the cache."""
    STREAMED_ROWS = 4
    """The most queries that share one read of the keys and values in place."""


def region_sizes(op: plan.ScoredOp) -> list[Polynomial]:
    """The run-time sizes that the outlined regions need: the count of keys, and strides."""
    sizes = op.k.shape[-2], *(stride for view in op.beside_scores for stride in view.strides[-2:])
    return list(dict.fromkeys(size for size in sizes if isinstance(size, Polynomial)))


def _by_head(op: plan.ScoredOp, views: list[View]) -> list[View]:
    """The same matrices, after the axes of `head_sizes`."""
    heads = op.q.shape[:-2]
    order = sorted(range(len(heads)), key=lambda axis: op.k.shape[axis] == 1)

    def arranged(view: View) -> View:
        axes = ((heads[axis], view.strides[axis]) for axis in order)
        return view.with_axes([*axes, *view.axes[-2:]])

    merged = plan.coalesced([*map(arranged, views)], 0, len(heads))
    if len(merged[0].shape) == 2:
        return [view.with_axes([(1, 0), *view.axes]) for view in merged]
    return merged


def _operand(frame: Frame, e: Builder, view: View) -> AttentionOperand:
    *heads, row, column = (stride * plan.itemsize(view.buffer) for stride in view.strides)
    is_float = isinstance(plan.element_of(view.buffer), AnyFloat)
    dtype = Dtype.of(view) if is_float else Dtype.I32  # only the regions read such an input
    return AttentionOperand(frame.place(e, view), dtype, heads, row, column)


def _stored_mask(op: plan.ScoredOp) -> int:
    for position in Mask(op).stored:
        view = op.inputs[position]
        is_bytes = plan.itemsize(view.buffer) == 1 and not plan.is_positions(view.buffer)
        if is_bytes and view.strides[-1] == 1:
            return position
    return -1


def _may_stream(op: plan.ScoredOp) -> bool:
    """Streaming sums a score in another order, and a gradient must find the very same peak."""
    peak = op.peak.buffer
    saves_peak = not isinstance(peak.owner, plan.AllocOp) or any(readers(peak, op))
    return not saves_peak and op.k.strides[-1] == op.v.strides[-1] == 1


def attention_table(frame: Frame, e: Builder, op: plan.ScoredOp) -> AttentionTable | GradientTable:
    rows = [view.with_axes([*view.axes, (1, 0)]) for view in (op.peak, op.total)]
    own = [op.cotangent, op.dq, op.dk, op.dv] if isinstance(op, plan.AttentionGradientOp) else []
    views = _by_head(op, [op.q, op.k, op.v, op.result, *rows, *own, *op.beside_scores])
    q, k, v, result, peak, total, *others = (_operand(frame, e, view) for view in views)
    (*heads, queries, key_width), (*groups, keys, value_width) = op.q.shape, op.v.shape
    in_group = product(size for size, own in zip(heads, groups, strict=True) if own == 1)
    table = AttentionTable(
        AttentionSizes(queries, keys, key_width, value_width, product(groups), in_group),
        views[0].shape[:-2],
        *(q, k, v, result, peak, total),
        beside_scores=others[len(own) :],
        region_sizes=region_sizes(op),
        inputs=len(op.inputs),
        stored_mask=_stored_mask(op),
        zero_if_masked=isinstance(op, plan.AttentionOp) and op.zero_if_masked is not None,
        may_stream=_may_stream(op),
    )
    return GradientTable(table, *others[: len(own)]) if own else table
