"""The plan's op for each composite, in place of the function that defines it."""

from collections.abc import Callable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr, UnitAttr, i32
from xdsl.ir import Block
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import DType, SizeAttr
from kina.dialects.plan import View
from kina.symbolic import less, product
from kina.transforms.plan.bufferize import attention
from kina.transforms.plan.bufferize.buffers import Buffers
from kina.transforms.to_linalg.marks import Composite
from kina.transforms.to_linalg.scalars import as_i64


def _scatter_add(buffers: Buffers, call: func.CallOp, _: Composite) -> Sequence[View]:
    table, indices, updates = buffers.operands_of(call)
    result = buffers.duplicate(table)
    if indices.size:
        rows = buffers.reshaped(updates, (indices.size, *table.shape[1:]))
        buffers.emit(plan.ScatterAddOp.on(buffers.reshaped(indices, [indices.size]), rows, result))
    return [result]


def _distinct(view: View) -> View:
    """Without the axes that only repeat its elements. One that may be empty does more than that."""
    return view.with_axes((n, stride) for n, stride in view.axes if stride or not less(0, n))


def _largest_unsigned(buffers: Buffers, indices: View, dtype: DType) -> View:
    """As an unsigned number, a negative index is too large."""
    body = Block(arg_types=[plan.element_of(indices.buffer)])
    (index,) = body.args
    wide = index if index.type == i32 else as_i64(Builder.at_end(body), index, dtype)
    body.add_op(plan.YieldOp(wide))
    largest = buffers.allocate(wide.type, (), plan.space_of(indices.buffer))
    reduced = largest.with_axes((size, 0) for size in indices.shape)
    buffers.emit(plan.NestOp.of([indices], [reduced], body, ["maxui"]))
    return largest


def _check_index(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    indices, (dtype,) = buffers.view(call.operands[0]), composite.dtypes
    if indices.size:
        distinct = _distinct(indices)
        index = _largest_unsigned(buffers, distinct, dtype) if distinct.shape else distinct
        check = plan.CheckIndexOp.on(index, limit=SizeAttr(composite.size("limit")))
        check.unsigned = UnitAttr() if dtype.is_unsigned else None
        buffers.emit(check)
    return [indices]


def _along_axis(
    buffers: Buffers, call: func.CallOp, composite: Composite
) -> tuple[View, View, View]:
    """The operand and a new result as `[outer, length, inner]`, and the result in its own shape."""
    axis, result = composite.number("axis"), buffers.like(call.results[0])

    def folded(view: View) -> View:
        before, length, after = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :]
        return buffers.reshaped(view, (product(before), length, product(after)))

    return folded(buffers.view(call.operands[0])), folded(result), result


def _cumsum(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    source, sums, result = _along_axis(buffers, call, composite)
    buffers.emit(plan.CumsumOp.on(source, sums)).properties |= composite.flags("reverse")
    return [result]


def _argsort(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    keys, order, result = _along_axis(buffers, call, composite)
    buffers.emit(plan.ArgsortOp.on(keys, order)).properties |= composite.flags("descending")
    return [result]


def _print(buffers: Buffers, call: func.CallOp, composite: Composite) -> Sequence[View]:
    label, dtype = composite.attribute.data["label"], StringAttr(composite.dtypes[0].name)
    buffers.emit(plan.PrintOp.on(buffers.view(call.operands[0]), label=label, dtype=dtype))
    return []


CONVERSIONS: dict[str, Callable[[Buffers, func.CallOp, Composite], Sequence[View]]] = {
    "argsort": _argsort,
    "attention": attention.attention,
    "attention_gradient": attention.gradient,
    "check_index": _check_index,
    "cumsum": _cumsum,
    "print": _print,
    "scatter_add": _scatter_add,
}
"""By the name of the `kina` op. Each gives the views of the results."""


def convert(call: func.CallOp, buffers: Buffers) -> Sequence[View]:
    composite = Composite.of(call)
    if composite is None:
        raise DiagnosticException("cannot bufferize func.call: run kina-inline before lowering")
    if composite.name not in CONVERSIONS:
        raise DiagnosticException(f"cannot bufferize the composite {composite.name}")
    return CONVERSIONS[composite.name](buffers, call, composite)
