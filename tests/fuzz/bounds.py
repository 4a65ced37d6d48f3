"""The least and the greatest value that the language's rules allow for each element of a result.

This is interval arithmetic over the reference evaluator. An op that the rules fix bit for bit keeps
an exact value exact. One that they leave free, such as a long sum, widens the interval by its worst
error, and later ops carry that forward. So an ill-conditioned or discontinuous step frees just the
elements that it could change, and every other element is still held to its last bit or so.
"""

import itertools
from functools import reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kina.dialects import kina as k
from kina.interpreter.tensors import compute, unrounded
from kina.runtime.arrays import numpy_dtype

_MATH = tuple(
    op
    for op in k.Kina.operations
    if getattr(op, "DTYPES", None) == k.FLOATS
    and op not in (k.SqrtOp, k.FloorOp, k.CeilOp, k.RoundOp)
)
_ARITHMETIC = (k.AddOp, k.SubOp, k.MulOp, k.DivOp, k.SqrtOp, k.CastOp)
_SUMS = (k.SumOp, k.MatmulOp, k.ScatterAddOp, k.CumsumOp, k.OverlapAddOp)
_MATH_ULPS = 5  # 4 are promised, and the reference is rounded too


class OutOfRange(Exception):
    """The program must fail."""


class Undecided(Exception):
    """A branch or an index depends on rounding."""


class Bounds(NamedTuple):
    """Floats are held as F64, with -0.0 below 0.0. From -inf to inf stands for NaN as well."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def exactly(cls, array):
        array = np.asarray(array)
        array = array if array.dtype.kind in "iub" else array.astype(np.float64)
        return cls(array, array)

    @property
    def is_exact(self):
        low, high = self
        if low is high:
            return np.ones(low.shape, bool)
        if low.dtype.kind != "f":
            return low == high
        return ((low == high) & (np.signbit(low) == np.signbit(high))) | np.isnan(low)

    @property
    def is_free(self):
        if self.low is self.high:
            return np.zeros(self.low.shape, bool)
        if self.low.dtype.kind != "f":
            return self.low != self.high
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def spans_zero(self):
        return (self.low <= 0) & (self.high >= 0) & ~self.is_exact

    def allow(self, array):
        (low, high), x = self, Bounds.exactly(array).low
        if x.dtype.kind != "f":
            return (x == low) | self.is_free
        right_sign = ~self.is_exact | (np.signbit(x) == np.signbit(low))
        inside = (low <= x) & (x <= high) & right_sign
        return inside | self.is_free | (np.isnan(x) & np.isnan(low))

    def freed(self, where):
        if not np.any(where):
            return self
        is_float = self.low.dtype.kind == "f"
        ends = (-np.inf, np.inf) if is_float else np.array([0, 1], self.low.dtype)
        return Bounds(np.where(where, ends[0], self.low), np.where(where, ends[1], self.high))


def evaluate(function, arguments, *, derivatives):
    """Bounds on the results of a function that has no calls or handlers left.

    With `derivatives`, every rounding is free to go either way, as sums of cotangents may reorder.
    """
    with np.errstate(all="ignore"):
        return _Evaluator(derivatives).block(function.body.block, map(Bounds.exactly, arguments))


class _Evaluator:
    def __init__(self, derivatives):
        self._derivatives = derivatives
        self._values = {}

    def block(self, block, arguments):
        self._values.update(zip(block.args, arguments, strict=True))
        *ops, end = block.ops
        for op in ops:
            results = self._op(op, [self._values[operand] for operand in op.operands])
            self._values.update(zip(op.results, results, strict=True))
        return [self._values[operand] for operand in end.operands]

    def _op(self, op, xs):
        if isinstance(op, k.ScanOp):
            return self._scan(op, xs)
        if isinstance(op, k.WhileOp):
            return self._while(op, xs)
        if isinstance(op, k.TensorOp):
            return [self._tensor_op(op, xs)]
        if xs[0].is_free.any():
            raise Undecided
        if isinstance(op, k.IfOp):
            return self.block((op.on_true if xs[0].low else op.on_false).block, [])
        assert isinstance(op, k.CheckIndexOp), op.name
        if ((xs[0].low < 0) | (xs[0].low >= op.limit.data)).any():
            raise OutOfRange
        return xs

    def _while(self, op, carry):
        while True:
            (goes_on,) = self.block(op.condition.block, carry)
            if goes_on.is_free:
                raise Undecided
            if not goes_on.low:
                return carry
            carry = self.block(op.body.block, carry)

    def _scan(self, op, xs):
        carried, iterations = op.carried.data, range(op.length.data)
        carry, items = xs[:carried], xs[carried:]
        types = map(k.Tensor.of, op.results[carried:])
        zeros = [Bounds.exactly(np.zeros(t.shape, numpy_dtype(t.dtype.name))).low for t in types]
        stacks = [Bounds(array, array.copy()) for array in zeros]
        for iteration in iterations if op.reverse is None else reversed(iterations):
            rows = [Bounds(low[iteration, ...], high[iteration, ...]) for low, high in items]
            ends = self.block(op.body.block, [*carry, *rows])
            carry = ends[:carried]
            for stack, row in zip(stacks, ends[carried:], strict=True):
                stack.low[iteration], stack.high[iteration] = row
        return [*carry, *stacks]

    def _tensor_op(self, op, xs):
        is_float = op.type.dtype.is_float
        if isinstance(op, _SUMS) and is_float:
            y = _sum(op, xs, self._derivatives)
        elif isinstance(op, k.ArgmaxOp):
            undecided = _undecided(xs[0], (op.axis.data,), largest=True)
            return _corner(op, [xs[0].low]).freed(undecided.any(op.axis.data))
        elif isinstance(op, k.ArgsortOp):
            _require_one_order(xs[0], op.axis.data)
            return _corner(op, [xs[0].low])
        elif isinstance(op, (k.ReduceOp, *_SUMS)) and not is_float:
            return _corner(op, [x.low for x in xs]).freed(
                _any_term(op, [x.is_free for x in xs], xs)
            )
        elif isinstance(op, k.ReduceOp):
            y = _any_zero(_ends(op, xs)).freed(xs[0].is_free.any(op.axes.data))
        elif isinstance(op, k.WhereOp):
            either = Bounds(
                *(_corner(op, [xs[0].low, a, b]).low for a, b in zip(*xs[1:], strict=True))
            )
            if not xs[0].is_free.any():
                return either
            y = _hull(
                [*either, *(np.where(xs[0].high, a, b) for a, b in zip(*xs[1:], strict=True))]
            )
        elif isinstance(op, k.ElementwiseOp | k.CastOp):
            y = self._elementwise(op, xs)
        else:
            # A derivative that is known to be 0 is a literal, where other sizes would compute it.
            y = _ends(op, xs)
            return _any_zero(y) if self._derivatives and is_float else y
        if not is_float:
            return y
        finite = np.isfinite(y.low) & np.isfinite(y.high)
        return y.freed(~finite if self._derivatives else ~finite & ~y.is_exact)

    def _elementwise(self, op, xs):
        ends = [x[:1] if x.low is x.high or x.is_exact.all() else x for x in xs]
        if len(xs) == 2 and op.operands[0] is op.operands[1] and not isinstance(op, k.MulOp):
            corners = [(end, end) for end in ends[0]]
        else:
            corners = itertools.product(*ends)
        y = _hull([_corner(op, corner).low for corner in corners])
        if isinstance(op, k.EqOp) and (winners := self._winners(op)):
            return winners
        if not op.type.dtype.is_float:
            return y.freed(_turns_between_corners(op, xs))
        if isinstance(op, k.AbsOp):
            y = Bounds(np.where(xs[0].spans_zero, 0.0, y.low), y.high)
        elif isinstance(op, k.CoshOp):
            y = Bounds(np.where(xs[0].spans_zero, 1.0, y.low), y.high)
        elif isinstance(op, k.LgammaOp):  # the reference is itself a difference of such terms
            y = _widened(y, 1e-14 * (1 + abs(y.high))).freed(~xs[0].is_exact & (xs[0].low < 1.47))
        elif isinstance(op, k.SigmoidDerivativeOp):
            y = Bounds(y.low, np.where(xs[0].spans_zero, 0.25, y.high))
        elif isinstance(op, k.SinOp | k.CosOp):
            width = np.where(xs[0].is_exact, 0, xs[0].high - xs[0].low)
            y = _widened(y, width)
        if isinstance(op, _MATH):
            ulps = 1 if op.type.dtype.is_half else _MATH_ULPS
            at_zero = (xs[0].low == 0) & (xs[0].high == 0) & (y.low == 0)
            y = _widened(y, np.where(at_zero, 0, _ulps(y, op.type.dtype, ulps)))
        elif self._derivatives and isinstance(op, _ARITHMETIC):
            whole = reduce(np.logical_and, map(_is_small_and_whole, [y, *xs]))
            dtypes = {op.type.dtype, k.Tensor.of(op.operands[0]).dtype}
            error = reduce(np.maximum, [_ulps(y, dtype, 1) for dtype in dtypes if dtype.is_float])
            y = _widened(y, np.where(whole, 0, error))
        if self._derivatives or isinstance(op, k.MaximumOp | k.MinimumOp):
            y = _any_zero(y)
        return y.freed(_turns_between_corners(op, xs))

    def _winners(self, op):
        """`x == max(x)` is certain for a clear winner, however uncertain its value."""
        extreme = op.operands[1].owner
        while isinstance(extreme, k.BroadcastOp | k.ReshapeOp):
            extreme = extreme.operands[0].owner
        if not isinstance(extreme, k.MaxOp | k.MinOp) or extreme.x is not op.operands[0]:
            return None
        x, largest, axes = self._values[extreme.x], isinstance(extreme, k.MaxOp), extreme.axes.data
        best = (np.max if largest else np.min)(x.low, axes, keepdims=True)
        if not np.array_equal(np.broadcast_to(best, x.low.shape), self._values[op.operands[1]].low):
            return None
        return Bounds.exactly(x.low == best).freed(_undecided(x, axes, largest))


def _corner(op, operands):
    return Bounds.exactly(compute(op, list(operands), {}))


def _ends(op, xs):
    """For an op that only moves elements, or rises with each of them."""
    if all(x.low is x.high for x in xs):
        return _corner(op, [x.low for x in xs])
    return Bounds(*(_corner(op, ends).low for ends in zip(*xs, strict=True)))


def _hull(corners):
    if len(corners) == 1:
        return Bounds(corners[0], corners[0])
    corners = np.array(corners)
    low, high = corners.min(0), corners.max(0)
    if low.dtype.kind != "f":
        return Bounds(np.asarray(low), np.asarray(high))
    signs, nans = np.signbit(corners), np.isnan(corners)
    low = np.where(low == 0, np.where(signs.any(0), -0.0, 0.0), low)
    high = np.where(high == 0, np.where(signs.all(0), -0.0, 0.0), high)
    return Bounds(low, high).freed(nans.any(0) & ~nans.all(0))


def _turns_between_corners(op, xs):
    """Where the corners of the operands' intervals may not bound the result."""
    free = reduce(np.logical_or, [x.is_free for x in xs])
    inexact = reduce(np.logical_or, [~x.is_exact for x in xs])
    if not inexact.any():
        return False
    match op:
        case k.EqOp() | k.NeOp() if op.operands[0] is not op.operands[1]:
            a, b = xs
            both_points = (a.low == a.high) & (b.low == b.high)
            return free | ((a.low <= b.high) & (b.low <= a.high) & ~both_points)
        case k.CastOp() if op.type.dtype is k.DType.Bool:
            return free | (xs[0].spans_zero & (xs[0].low != xs[0].high))
        case k.MulOp():  # 0 times infinity
            return free | (inexact & (np.isinf(xs[0].low) | np.isinf(xs[1].low)))
        case k.DivOp():
            return free | xs[1].spans_zero | (xs[0].spans_zero & (xs[1].low == 0))
        case k.TanOp():
            low, high = (np.floor(end / np.pi + 0.5) for end in xs[0])
            return free | (inexact & (low != high))
        case k.Atan2Op():
            return free | xs[0].spans_zero | (xs[1].spans_zero & (xs[0].low == 0))
        case k.RsqrtOp():
            return free | xs[0].spans_zero
        case k.PowOp():
            return free | xs[0].spans_zero | (~xs[1].is_exact & (xs[0].low <= 0))
        case k.RemOp():
            quotients = [a / b for a, b in itertools.product(*xs)]
            least, most = np.min(quotients, 0), np.max(quotients, 0)
            steady = np.floor(least - 1e-9 * abs(least)) == np.floor(most + 1e-9 * abs(most))
            return free | (inexact & (~steady | xs[1].spans_zero))
    return free


def _undecided(x, axes, largest):
    """The elements of each reduction in which rounding could change the winner."""
    if x.low.dtype.kind != "f":
        return np.broadcast_to(x.is_free.any(axes, keepdims=True), x.low.shape)
    low, high = x if largest else (-x.high, -x.low)
    close = high >= low.max(axes, keepdims=True)
    unsure = (close & (low != high)).any(axes, keepdims=True) & (close.sum(axes, keepdims=True) > 1)
    return np.broadcast_to(unsure | x.is_free.any(axes, keepdims=True), low.shape)


def _require_one_order(x, axis):
    if x.low.dtype.kind != "f":
        overlaps = x.is_free
    else:
        order = x.low.argsort(axis)
        low, high = (np.moveaxis(np.take_along_axis(end, order, axis), axis, 0) for end in x)
        is_wide = low < high
        overlaps = (high[:-1] >= low[1:]) & (is_wide[:-1] | is_wide[1:])
    if overlaps.any() or (x.is_free.any() and x.low.shape[axis] > 1):
        raise Undecided


def _is_small_and_whole(x):
    return (x.low == x.high) & (x.low == np.round(x.low)) & (abs(x.low.astype(float)) <= 32)


def _ulps(y, dtype, count):
    limits = ml_dtypes.finfo(numpy_dtype(dtype.name))
    size = np.maximum(abs(y.low), abs(y.high))
    error = count * np.maximum(size * float(limits.eps), float(limits.smallest_subnormal))
    return np.where(np.isfinite(size), error, 0)


def _widened(y, error):
    # Adding 0 would lose the sign of a zero, which subtracting it keeps.
    return Bounds(np.asarray(y.low - error), np.where(error == 0, y.high, y.high + error))


def _any_zero(y):
    """The sign of a zero is free."""
    if y.low.all() and y.high.all():
        return y
    return Bounds(np.where(y.low == 0, -0.0, y.low), np.where(y.high == 0, 0.0, y.high))


def _in_f64(op, arrays, xs):
    """A sum, product or scatter of `arrays` in place of its operands, without the last rounding."""
    if isinstance(op, k.MatmulOp):
        return arrays[0] @ arrays[1]
    if isinstance(op, k.ReduceOp):
        return np.sum(arrays[0], op.axes.data, np.float64)
    if isinstance(op, k.AxisOp):
        return unrounded(op, [np.asarray(arrays[0], np.float64)], {})
    total = np.array(arrays[0], np.float64)
    np.add.at(total, xs[1].low, arrays[2])
    return total


def _any_term(op, masks, xs):
    """The results to which some masked element contributes."""
    if not any(mask.any() for mask in masks):
        return np.zeros(op.type.shape, bool)
    if isinstance(op, k.MatmulOp):
        return masks[0].any(-1, keepdims=True) | masks[1].any(-2, keepdims=masks[0].ndim > 1)
    return _in_f64(op, masks, xs) > 0


def _sum(op, xs, derivatives):
    """In any order, `n` terms err by at most `n` roundings of the sum of their magnitudes."""
    dtype = op.type.dtype
    wide = k.DType.F32 if dtype.is_half and not derivatives else dtype
    limits = ml_dtypes.finfo(numpy_dtype(wide.name))
    middles = [np.where(x.low == x.high, x.low, x.low / 2 + x.high / 2) for x in xs]
    radii = [np.where(x.low < x.high, x.high - x.low, 0) / 2 for x in map(_as_float, xs)]
    sizes = [abs(middle) + radius for middle, radius in zip(middles, radii, strict=True)]
    middle, size = _in_f64(op, middles, xs), _in_f64(op, sizes, xs)
    if isinstance(op, k.MatmulOp):
        error, terms = radii[0] @ sizes[1] + sizes[0] @ radii[1], sizes[0].shape[-1]
    else:
        error = _in_f64(op, radii, xs)
        terms = _in_f64(op, [np.ones(size.shape) for size in sizes], xs)
    # Whole numbers add up exactly in any order, so a single lost term shows however long the sum.
    fractional = [(m != np.round(m)) | (r != 0) for m, r in zip(middles, radii, strict=True)]
    rounds = _any_term(op, fractional, xs) | (size * float(limits.eps) >= 1)
    unit = min(float(limits.eps), float(np.finfo(np.float32).eps))
    each = size * unit + float(limits.smallest_subnormal) * (size > 0)
    error = error + np.where(rounds, (terms + 1) * each + size * float(limits.eps) * derivatives, 0)
    error = np.where(np.isfinite(middle), error, 0)
    ends = (
        np.asarray(end).astype(numpy_dtype(dtype.name)) for end in (middle - error, middle + error)
    )
    y = _any_zero(Bounds(*(end.astype(np.float64) for end in ends)))
    finite_sizes = _in_f64(op, [np.where(np.isfinite(size), size, 0) for size in sizes], xs)
    # An infinity times an uncertain factor may be NaN, and a partial sum may overflow.
    unsure = _any_term(op, [x.spans_zero for x in xs], xs) & ~np.isfinite(size)
    overflows = finite_sizes > float(limits.max) / 2
    return y.freed(_any_term(op, [x.is_free for x in xs], xs) | unsure | overflows)


def _as_float(x):
    return Bounds(*(np.asarray(end, np.float64) for end in x))
