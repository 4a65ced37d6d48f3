"""Reads a `linalg.generic` as what it is in the plan: a view, a contraction or a nest."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast

from xdsl.dialects import memref, tensor
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.plan import View
from kina.dialects.plan.scalars import REDUCTIONS, identity_of
from kina.symbolic import Size
from kina.transforms.plan.bufferize.buffers import Buffers, fill_value
from kina.transforms.to_linalg.marks import CONTRACTION


class _Index(NamedTuple):
    """One result of an indexing map: `start + factors · loops`."""

    start: int
    factors: tuple[int, ...]


def _is_linear(expression: AffineExpr) -> bool:
    kinds = (part.kind for part in expression.dfs() if isinstance(part, AffineBinaryOpExpr))
    return all(kind in (AffineBinaryOpKind.Add, AffineBinaryOpKind.Mul) for kind in kinds)


@cache
def _indices(indexing: AffineMap) -> list[_Index]:
    loops = range(indexing.num_dims)

    def read(expression: AffineExpr) -> _Index:
        start = expression.eval([0 for _ in loops], [])
        steps = (expression.eval([int(n == loop) for n in loops], []) for loop in loops)
        index = _Index(start, tuple(step - start for step in steps))
        if not _is_linear(expression) or min((start, *index.factors)) < 0:
            raise DiagnosticException(f"cannot bufferize the index {expression}: it is no stride")
        return index

    return [read(expression) for expression in indexing.results]


def _over_loops(view: View, indexing: AffineMap, sizes: Sequence[Size]) -> View:
    """`view` with an axis for each loop of the generic."""
    offset, strides = view.offset, list[Size]([0] * len(sizes))
    for (start, factors), stride in zip(_indices(indexing), view.strides, strict=True):
        offset += start * stride
        strides = [old + factor * stride for old, factor in zip(strides, factors, strict=True)]
    return view._replace(offset=offset).with_axes(zip(sizes, strides, strict=True))


def _loop_sizes(op: linalg.GenericOp, maps: Sequence[AffineMap], buffers: Buffers) -> list[Size]:
    known = {
        expression.position: size
        for operand, indexing in zip(op.operands, maps, strict=True)
        for expression, size in zip(indexing.results, buffers.shape_of(operand), strict=True)
        if isinstance(expression, AffineDimExpr)
    }
    return [known[loop] for loop in range(len(op.iterator_types))]


def convert(op: linalg.GenericOp, buffers: Buffers) -> View:
    """Emits the work of `op`, if there is any, and gives the view of its result."""
    if len(op.results) != 1:
        raise DiagnosticException("cannot bufferize a linalg.generic unless it has one result")
    inputs = [buffers.view(value) for value in op.operands[:-1]]
    if CONTRACTION in op.attributes:
        result = buffers.like(op.results[0])
        buffers.emit(plan.ContractOp.product(inputs[0], inputs[1], result))
        return result

    maps = [indexing.data for indexing in op.indexing_maps]
    sizes, body = _loop_sizes(op, maps, buffers), op.body.block
    reads = [_over_loops(*pair, sizes) for pair in zip(inputs, maps, strict=False)]
    is_in_order = maps[-1] == AffineMap.identity(len(sizes))
    if inputs and is_in_order and cast(Operation, body.last_op).operands[0] is body.args[0]:
        return reads[0]
    result = buffers.like(op.results[0])
    buffers.emit(_nest(op, reads, _over_loops(result, maps[-1], sizes), buffers))
    return result


def _combiner(op: linalg.GenericOp) -> tuple[Operation | None, SSAValue]:
    """The op that accumulates, if there is one, and the value of each point."""
    body = op.body.block
    total, last = body.args[-1], cast(Operation, body.last_op).operands[0]
    if not total.uses:
        return None, last
    combine, start = last.owner, fill_value(op.operands[-1])
    name = combine.name.removeprefix("arith.") if isinstance(combine, Operation) else ""
    if name in REDUCTIONS and total.has_one_use() and start is not None:
        combine = cast(Operation, combine)
        terms = [operand for operand in combine.operands if operand is not total]
        if len(terms) == 1 and start.value.data == identity_of(name, total.type):
            return combine, terms[0]
    raise DiagnosticException(
        "cannot bufferize a linalg.generic that reads its output, unless it takes a sum, a maximum "
        "or a minimum from a linalg.fill of that op's identity"
    )


def _nest(
    op: linalg.GenericOp, reads: Sequence[View], write: View, buffers: Buffers
) -> plan.NestOp:
    old, body = op.body.block, Block()
    inputs, tables = list[View](), list[View]()

    def read(view: View) -> SSAValue:
        inputs.append(view.squeezed())
        return body.insert_arg(plan.element_of(view.buffer), len(inputs) - 1)

    def position(strides: Sequence[int], offset: Size = 0) -> SSAValue:
        axes = zip(write.shape, strides, strict=True)
        return read(View(buffers.positions(), (), (), offset).with_axes(axes))

    combine, value = _combiner(op)
    end = plan.YieldOp(value)
    for argument, view in zip(old.args, reads, strict=False):
        argument.replace_all_uses_with(read(view))
    for inner in list(old.ops)[:-1]:
        for number, operand in enumerate(inner.operands):
            if isinstance(size := operand.owner, plan.SizeOp):
                inner.operands[number] = position([0] * len(write.shape), size.size.data)
        if isinstance(inner, linalg.IndexOp):
            steps = [int(loop == inner.dim.value.data) for loop in range(len(write.shape))]
            inner.result.replace_all_uses_with(position(steps))
        elif isinstance(inner, tensor.ExtractOp):
            tables.append(table := buffers.view(inner.tensor))
            argument = body.insert_arg(plan.table_type(table), len(body.args))
            body.add_op(load := memref.LoadOp.get(argument, inner.indices))
            inner.result.replace_all_uses_with(load.res)
        elif inner is not combine:
            inner.detach()
            body.add_op(inner)
    body.add_op(end)
    # Over axes of size 1 a reduction still combines, so that a sum of -0.0 is 0.0 as in NumPy.
    combiners = [combine.name.removeprefix("arith.")] if combine else []
    return plan.NestOp.of(inputs, [write.squeezed()], body, combiners, tables)
