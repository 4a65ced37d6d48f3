"""What each op with one result means, in NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kina.dialects import kina as k
from kina.dialects.kina.semantics import FUNCTIONS
from kina.runtime.arrays import Array, numpy_dtype
from kina.symbolic import evaluate

Sizes = Mapping[str, int]
"""The value of each run-time size."""


def shape_at(tensor: k.Tensor, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in tensor.shape)


def compute(op: k.TensorOp, operands: Sequence[Array], sizes: Sizes) -> Array:
    """Floats are computed as F64 and rounded once, which is exact for `+ - * / %` and `sqrt`."""
    widened = [
        np.asarray(array, np.float64 if k.Tensor.of(operand).dtype.is_float else None)
        for operand, array in zip(op.operands, operands, strict=True)
    ]
    result = unrounded(op, widened, sizes)
    return np.asarray(result).astype(numpy_dtype(op.type.dtype.name), order="C")


def _saturate(x: Array, dtype: np.dtype[Any]) -> Array:
    """Floats as integers: truncated, held to the range of `dtype`, and 0 for NaN."""
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))


def _window(axis: int, start: Array, size: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(int(start), int(start) + size))


def _window_positions(op: k.SlidingOp, windows: tuple[int, ...]) -> Array:
    window, element = np.indices(windows[op.axis.data :][:2])
    return window * op.stride.data + element * op.dilation.data


def _overlap_add(op: k.OverlapAddOp, x: Array, shape: tuple[int, ...]) -> Array:
    axis, result = op.axis.data, np.zeros(shape, x.dtype)
    elements = np.moveaxis(x, (axis, axis + 1), (0, 1))
    np.add.at(np.moveaxis(result, axis, 0), _window_positions(op, x.shape), elements)
    return result


def _argsort(op: k.ArgsortOp, x: Array, shape: tuple[int, ...]) -> Array:
    axis = op.axis.data
    if op.descending is None:
        order = x.argsort(axis, stable=True)
    else:  # reversed before and after, so that equals keep their order
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
    return order.take(np.arange(shape[axis]), axis)


def unrounded(op: k.TensorOp, operands: Sequence[Array], sizes: Sizes) -> Any:
    dtype, shape = op.type.dtype, shape_at(op.type, sizes)
    match op, operands:
        case k.FullOp() as full, []:
            return np.full(shape, full.number)
        case k.SizeOp() as size, []:
            return np.full(shape, evaluate(size.size.data, sizes))
        case k.ConstantOp() as constant, []:
            return np.reshape(constant.elements.numbers, shape)
        case k.IotaOp() as iota, []:
            return np.indices(shape)[iota.axis.data]
        case k.CastOp(), [x] if x.dtype.kind == "f" and dtype.is_integer:
            return _saturate(x, numpy_dtype(dtype.name))
        case k.CastOp() | k.ToOp(), [x]:
            return x
        case k.BroadcastOp(), [x]:
            return np.broadcast_to(x, shape)
        case k.ReshapeOp(), [x]:
            return x.reshape(shape)
        case k.TransposeOp() as view, [x]:
            return x.transpose(view.permutation.data)
        case k.ConcatOp() as concat, parts:
            return np.concatenate(parts, concat.axis.data)
        case k.SliceOp() as view, [x, start]:
            return x[_window(view.axis.data, start, shape[view.axis.data])]
        case k.UpdateSliceOp() as write, [x, start, update]:
            result = x.copy()
            result[_window(write.axis.data, start, update.shape[write.axis.data])] = update
            return result
        case k.GatherOp(), [table, index]:
            return table[index]
        case k.ScatterAddOp(), [table, index, updates]:
            result = table.copy()
            np.add.at(result, index, updates)
            return result
        case k.TakeAlongAxisOp() as read, [x, index]:
            return np.take_along_axis(x, index, read.axis.data)
        case k.FlipOp() as flip, [x]:
            return np.flip(x, flip.axis.data)
        case k.WindowsOp() as view, [x]:
            return x.take(_window_positions(view, shape), view.axis.data)
        case k.OverlapAddOp() as overlap, [x]:
            return _overlap_add(overlap, x, shape)
        case k.CumsumOp() as sums, [x]:
            turned = () if sums.reverse is None else sums.axis.data
            return np.flip(np.flip(x, turned).cumsum(sums.axis.data), turned)
        case k.ArgsortOp() as order, [x]:
            return _argsort(order, x, shape)
        case k.SumOp() as reduction, [x]:
            return x.sum(reduction.axes.data)
        case k.MaxOp() as reduction, [x]:
            return x.max(reduction.axes.data)
        case k.MinOp() as reduction, [x]:
            return x.min(reduction.axes.data)
        case k.ArgmaxOp() as reduction, [x]:
            return x.argmax(reduction.axis.data)
        case k.MatmulOp(), [lhs, rhs]:
            return lhs @ rhs
        case _:
            return FUNCTIONS[type(op)](*operands)
