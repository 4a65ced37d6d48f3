"""What each elementwise op means, in NumPy. Floats arrive as F64, and are rounded afterwards.

The reference evaluator and the frontend's numbers use this. No pass may, or it would be checked
against itself.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Operation

from kina.dialects import kina as k

Array = NDArray[Any]


def _remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    # Dividing by 1 in place of -1 gives the same 0, and cannot overflow.
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), 1, b)))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _sigmoid_derivative(x: Array) -> Array:
    return _sigmoid(x) * _sigmoid(-x)


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))


def _rsqrt(x: Array) -> Array:
    return np.reciprocal(np.sqrt(x))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or beyond the greatest float
        return math.inf


FUNCTIONS: dict[type[Operation], Callable[..., Any]] = {
    k.NegOp: np.negative,
    k.AbsOp: np.abs,
    k.SignOp: _sign,
    k.SqrtOp: np.sqrt,
    k.RsqrtOp: _rsqrt,
    k.ExpOp: np.exp,
    k.Expm1Op: np.expm1,
    k.LogOp: np.log,
    k.Log1pOp: np.log1p,
    k.Log2Op: np.log2,
    k.SinOp: np.sin,
    k.CosOp: np.cos,
    k.TanOp: np.tan,
    k.AsinOp: np.arcsin,
    k.AcosOp: np.arccos,
    k.AtanOp: np.arctan,
    k.SinhOp: np.sinh,
    k.CoshOp: np.cosh,
    k.TanhOp: np.tanh,
    k.ErfOp: np.vectorize(math.erf, otypes=[float]),
    k.ErfcOp: np.vectorize(math.erfc, otypes=[float]),
    k.LgammaOp: np.vectorize(_lgamma, otypes=[float]),
    k.SigmoidOp: _sigmoid,
    k.SigmoidDerivativeOp: _sigmoid_derivative,
    k.FloorOp: np.floor,
    k.CeilOp: np.ceil,
    k.RoundOp: np.rint,
    k.NotOp: np.logical_not,
    k.StopGradientOp: np.asarray,
    k.AddOp: np.add,
    k.SubOp: np.subtract,
    k.MulOp: np.multiply,
    k.DivOp: _divide,
    k.RemOp: _remainder,
    k.PowOp: np.float_power,
    k.Atan2Op: np.arctan2,
    k.MaximumOp: np.maximum,
    k.MinimumOp: np.minimum,
    k.AndOp: np.logical_and,
    k.OrOp: np.logical_or,
    k.BitAndOp: np.bitwise_and,
    k.BitOrOp: np.bitwise_or,
    k.BitXorOp: np.bitwise_xor,
    # NumPy too shifts every bit out for a count that is negative, or the width or more.
    k.ShiftLeftOp: np.left_shift,
    k.ShiftRightOp: np.right_shift,
    k.EqOp: np.equal,
    k.NeOp: np.not_equal,
    k.LtOp: np.less,
    k.LeOp: np.less_equal,
    k.GtOp: np.greater,
    k.GeOp: np.greater_equal,
    k.WhereOp: np.where,
}
