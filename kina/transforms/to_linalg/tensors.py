"""The lowering of each op that has no region."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from xdsl.dialects import arith, cf
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseIntOrFPElementsAttr,
    IntegerType,
    PackableType,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.dialects.linalg.ops import CopyOp, GenericOp, IndexOp, YieldOp
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr

from kina.dialects import kina as k
from kina.dialects.builder import Builder
from kina.dialects.kina import DType, Tensor
from kina.dialects.plan.scalars import identity_of
from kina.symbolic import Size
from kina.transforms.editing import inverse_permutation
from kina.transforms.to_linalg import scalars
from kina.transforms.to_linalg.builder import (
    Axes,
    LinalgBuilder,
    identity,
    indexing_map,
    iterators,
    lowered,
    window,
)
from kina.transforms.to_linalg.marks import CONTRACTION
from kina.transforms.to_linalg.scalars import COMPUTED, STORED, narrow, widen

REASSOCIATE = arith.FastMathFlagsAttr([FastMathFlag.REASSOC])


def _read(value: SSAValue, axes: Axes | None = None) -> tuple[SSAValue, Tensor, Axes]:
    type = Tensor.of(value)
    return value, type, identity(type.rank) if axes is None else axes


def _position(e: Builder, loop: int) -> SSAValue:
    return e.add(IndexOp(loop)).result


def _as_i64(e: Builder, size: SSAValue | int) -> SSAValue:
    return e.constant(size, i64) if isinstance(size, int) else e.convert("index_cast", size, i64)


def _size_element(b: LinalgBuilder, e: Builder, op: k.SizeOp) -> SSAValue:
    """As it is stored. `e` builds a payload."""
    return narrow(
        e,
        scalars.cast(e, _as_i64(e, b.index(op.size.data)), DType.I64, op.type.dtype),
        op.type.dtype,
    )


def _size(b: LinalgBuilder, op: k.SizeOp) -> SSAValue:
    scalar = op.type.with_shape(())
    one = b.map(scalar, [], lambda e, _: _size_element(b, e, op))
    return b.map(op.type, [(one, scalar, ())], lambda _, xs: xs[0]) if op.type.rank else one


def _elementwise(b: LinalgBuilder, op: k.ElementwiseOp) -> SSAValue:
    varying = (x for x in op.operands if not isinstance(x.owner, k.FullOp | k.SizeOp))
    tensors = list(dict.fromkeys(varying))
    dtype, result = Tensor.of(op.operands[-1]).dtype, op.type.dtype

    def payload(e: Builder, elements: Sequence[SSAValue]) -> SSAValue:
        def operand(x: SSAValue) -> SSAValue:
            own, number = Tensor.of(x).dtype, k.number_of(x)
            if isinstance(x.owner, k.SizeOp):
                return widen(e, _size_element(b, e, x.owner), own)
            if number is None:
                return widen(e, elements[tensors.index(x)], own)
            return e.constant(number, COMPUTED[own])

        xs = [operand(x) for x in op.operands]
        if isinstance(op, k.CastOp):
            return narrow(e, scalars.cast(e, xs[0], dtype, result), result)
        return narrow(e, scalars.RULES[type(op)](e, dtype, xs), result)

    return b.map(op.type, [_read(x) for x in tensors], payload)


def _constant(b: LinalgBuilder, op: k.ConstantOp) -> SSAValue:
    # Floats travel as their bits: xDSL misprints dense infinities, NaNs and signed zeros.
    type, dtype = op.type, op.type.dtype
    bits_type = TensorType(
        IntegerType(8 * dtype.itemsize), lowered(type).shape, lowered(type).encoding
    )
    contents = cast(PackableType[float], dtype.value).pack(op.elements.numbers)
    dense = DenseIntOrFPElementsAttr(bits_type, BytesAttr(contents))
    bits = b.value("arith.constant", [], bits_type, value=dense)
    if isinstance(STORED[dtype], IntegerType):
        return bits
    body = Block(arg_types=[bits_type.element_type, STORED[dtype]])
    body.add_op(YieldOp(Builder.at_end(body).convert("bitcast", body.args[0], STORED[dtype])))
    maps = [indexing_map(type.rank, identity(type.rank))] * 2
    loops = iterators(type.rank, identity(type.rank))
    generic = GenericOp([bits], [b.empty(type)], Region(body), maps, loops, [lowered(type)])
    return b.add(generic).results[0]


def _to(b: LinalgBuilder, op: k.ToOp) -> SSAValue:
    if Tensor.of(op.x) == op.type:
        return op.x
    target = b.empty(op.type)
    body = CopyOp.get_hidden_region([target], [target])  # `op.x` has yet to get its stored type
    copy = CopyOp.build(operands=[[op.x], [target]], result_types=[[target.type]], regions=[body])
    return b.add(copy).results[0]


def _iota(b: LinalgBuilder, op: k.IotaOp) -> SSAValue:
    dtype, axis = op.type.dtype, op.axis.data
    counter = k.index_dtype(op.type.shape[axis])

    def payload(e: Builder, _: Sequence[SSAValue]) -> SSAValue:
        position = e.convert("index_cast", _position(e, axis), STORED[counter])
        return narrow(e, scalars.cast(e, position, counter, dtype), dtype)

    return b.map(op.type, [], payload)


def _broadcast(b: LinalgBuilder, op: k.BroadcastOp) -> SSAValue:
    shape = Tensor.of(op.x).shape
    added = op.type.rank - len(shape)
    axes = tuple(None if size == 1 else added + axis for axis, size in enumerate(shape))
    return b.map(op.type, [_read(op.x, axes)], lambda _, xs: xs[0])


def _transpose(b: LinalgBuilder, op: k.TransposeOp) -> SSAValue:
    axes = tuple(inverse_permutation(op))
    return b.map(op.type, [_read(op.x, axes)], lambda _, xs: xs[0])


def _windows(b: LinalgBuilder, op: k.WindowsOp) -> SSAValue:
    axis, loop = op.axis.data, AffineExpr.dimension
    position = loop(axis) * op.stride.data + loop(axis + 1) * op.dilation.data
    axes = (*range(axis), position, *range(axis + 2, op.type.rank))
    return b.map(op.type, [_read(op.x, axes)], lambda _, xs: xs[0])


def _flip(b: LinalgBuilder, op: k.FlipOp) -> SSAValue:
    """A look-up, since no stride is negative."""
    axis = op.axis.data

    def payload(e: Builder, _: Sequence[SSAValue]) -> SSAValue:
        at = [_position(e, loop) for loop in range(op.type.rank)]
        at[axis] = e("subi", b.index(op.type.shape[axis] - 1), at[axis])
        return e.value("tensor.extract", [op.x, *at], STORED[op.type.dtype])

    return b.map(op.type, [], payload)


def _concat(b: LinalgBuilder, op: k.ConcatOp) -> SSAValue:
    result, axis, start = b.empty(op.type), op.axis.data, 0
    for part in op.parts:
        if size := Tensor.of(part).shape[axis]:
            result = b.insert(part, result, window(op.type, axis, start, size), op.type)
            start += size
    return result


def _start(b: LinalgBuilder, start: SSAValue) -> SSAValue | Size:
    if (size := k.size_in(start)) is not None:
        return size
    type = Tensor.of(start)
    return scalars.as_index(b, b.element(start, type), type.dtype)


def _slice(b: LinalgBuilder, op: k.SliceOp) -> SSAValue:
    axis = op.axis.data
    where = window(Tensor.of(op.x), axis, _start(b, op.start), op.type.shape[axis])
    return b.extract(op.x, where, op.type)


def _update_slice(b: LinalgBuilder, op: k.UpdateSliceOp) -> SSAValue:
    axis = op.axis.data
    if not (size := Tensor.of(op.update).shape[axis]):
        return op.x
    return b.insert(op.update, op.x, window(op.type, axis, _start(b, op.start), size), op.type)


def _look_up(
    b: LinalgBuilder, op: k.GatherOp | k.TakeAlongAxisOp, loops: Sequence[int | None]
) -> SSAValue:
    """Reads the first operand, at these loops' positions and at the index where there is None."""
    table, dtype = op.operands[0], Tensor.of(op.index).dtype

    def payload(e: Builder, xs: Sequence[SSAValue]) -> SSAValue:
        at = [scalars.as_index(e, xs[0], dtype) if n is None else _position(e, n) for n in loops]
        return e.value("tensor.extract", [table, *at], STORED[op.type.dtype])

    return b.map(op.type, [_read(op.index)], payload)


def _gather(b: LinalgBuilder, op: k.GatherOp) -> SSAValue:
    return _look_up(b, op, [None, *range(Tensor.of(op.index).rank, op.type.rank)])


def _take_along_axis(b: LinalgBuilder, op: k.TakeAlongAxisOp) -> SSAValue:
    return _look_up(b, op, [None if n == op.axis.data else n for n in range(op.type.rank)])


def _check_index(b: LinalgBuilder, op: k.CheckIndexOp) -> SSAValue:
    type = Tensor.of(op.index)

    def unsigned(e: Builder, index: SSAValue) -> SSAValue:
        """As an unsigned number, a negative index is too large."""
        return scalars.as_i64(e, index, type.dtype)

    if type.size == 0:
        return op.index
    if type.rank == 0:
        largest = unsigned(b, b.element(op.index, type))
    else:
        scalar = Tensor(DType.I64, (), type.placement)
        reduced = b.generic(
            type.rank,
            [_read(op.index)],
            (b.fill(scalar, 0), scalar, ()),
            lambda e, xs: e("maxui", xs[1], unsigned(e, xs[0])),
        )
        largest = b.element(reduced, scalar)
    limit = _as_i64(b, b.index(op.limit.data))
    b.add(cf.AssertOp(b.compare("ult", largest, limit), "index out of range"))
    return op.index


def _reduce(b: LinalgBuilder, op: k.ReduceOp) -> SSAValue:
    loops = Tensor.of(op.x).rank
    kept = tuple(axis for axis in range(loops) if axis not in op.axes.data)
    name = scalars.combiner(op)
    start = identity_of(name, STORED[op.type.dtype])

    def payload(e: Builder, xs: Sequence[SSAValue]) -> SSAValue:
        flags = {"fastmath": REASSOCIATE} if name == "addf" else {}
        return e.value(f"arith.{name}", [xs[1], xs[0]], xs[0].type, **flags)

    return b.generic(loops, [_read(op.x)], (b.fill(op.type, start), op.type, kept), payload)


def _matmul(b: LinalgBuilder, op: k.MatmulOp) -> SSAValue:
    *batch, m, n, inner = range(op.type.rank + 1)
    inputs = [_read(op.lhs, (*batch, m, inner)), _read(op.rhs, (*batch, inner, n))]
    output = (b.fill(op.type, 0), op.type, (*batch, m, n))
    times = "mulf" if op.type.dtype.is_float else "muli"

    def payload(e: Builder, xs: Sequence[SSAValue]) -> SSAValue:
        return scalars.add(e, xs[2], e(times, xs[0], xs[1]))

    product = b.generic(inner + 1, inputs, output, payload)
    cast(Operation, product.owner).attributes[CONTRACTION] = UnitAttr()
    return product


Lowering = Callable[[LinalgBuilder, Any], SSAValue]

LOWERINGS: dict[type, Lowering] = {
    **dict.fromkeys((*scalars.RULES, k.CastOp), _elementwise),
    **dict.fromkeys((k.SumOp, k.MaxOp, k.MinOp), _reduce),
    k.StopGradientOp: lambda _, op: op.x,
    k.ToOp: _to,
    k.FullOp: lambda b, op: b.fill(op.type, op.number),
    k.SizeOp: _size,
    k.ConstantOp: _constant,
    k.IotaOp: _iota,
    k.BroadcastOp: _broadcast,
    k.TransposeOp: _transpose,
    k.ReshapeOp: lambda b, op: b.reshape(op.x, op.type),
    k.WindowsOp: _windows,
    k.FlipOp: _flip,
    k.ConcatOp: _concat,
    k.SliceOp: _slice,
    k.UpdateSliceOp: _update_slice,
    k.GatherOp: _gather,
    k.TakeAlongAxisOp: _take_along_axis,
    k.CheckIndexOp: _check_index,
    k.MatmulOp: _matmul,
}
