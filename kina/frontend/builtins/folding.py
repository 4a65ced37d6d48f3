"""Elementwise ops on compile-time values: exact integers, IEEE doubles and truth values."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kina import limits
from kina.dialects import kina as k
from kina.dialects.kina.semantics import FUNCTIONS
from kina.dialects.kina.types import BOOL, INTEGERS
from kina.frontend.builtins.run_time_folding import both, equal_truths, fold_at_run_time
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect, formulas
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import wrong_kind
from kina.frontend.elaborate.formulas import Op
from kina.frontend.elaborate.values import Arg, Formula, Operand, Value


def _too_large() -> v.TooLarge:
    return v.TooLarge(f"this integer has more than {limits.INTEGER_BITS} bits")


def _divide(a: int, b: int) -> v.Number:
    return a // b if a % b == 0 else a / b


def _remainder(a: int, b: int) -> int:
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


def _power(a: int, b: int) -> v.Number:
    if b < 0:
        return float(np.power(float(a), float(b)))
    if (abs(a).bit_length() - 1) * b > limits.INTEGER_BITS:
        raise _too_large()
    return a**b


def _shift_left(a: int, b: int) -> int:
    return a << min(b, limits.INTEGER_BITS + 1)


def _shift_right(a: int, b: int) -> int:
    return a >> min(b, limits.INTEGER_BITS + 1)


def _sign(x: v.Number) -> v.Number:
    return type(x)(1 if x > 0 else -1 if x < 0 else x)


# These take numbers of either kind, and keep integers exact.
_ON_NUMBERS: dict[Op, Callable[..., Any]] = {
    k.NegOp: operator.neg,
    k.AbsOp: abs,
    k.SignOp: _sign,
    k.AddOp: operator.add,
    k.SubOp: operator.sub,
    k.MulOp: operator.mul,
    k.FloorOp: math.floor,
    k.CeilOp: math.ceil,
    k.RoundOp: round,
    k.LtOp: operator.lt,
    k.LeOp: operator.le,
    k.GtOp: operator.gt,
    k.GeOp: operator.ge,
}
_ON_INTEGERS: dict[Op, Callable[..., Value]] = {
    k.DivOp: _divide,
    k.RemOp: _remainder,
    k.PowOp: _power,
    k.MaximumOp: max,
    k.MinimumOp: min,
    k.BitAndOp: int.__and__,
    k.BitOrOp: int.__or__,
    k.BitXorOp: int.__xor__,
    k.ShiftLeftOp: _shift_left,
    k.ShiftRightOp: _shift_right,
}


def fold(site: Site, op: Op, args: Sequence[Arg]) -> Value:
    if op in (k.EqOp, k.NeOp):
        site.ctx.spend(site.span, sum(v.size_of(arg.value) for arg in args))
        for arg in args:
            _require_comparable(arg)
        equal = _equal(site._replace(name="=="), args[0].value, args[1].value)
        if isinstance(equal, bool) or op is k.EqOp:
            return equal if op is k.EqOp else not equal
        return fold_at_run_time(site._replace(name="!"), k.NotOp, [equal])

    operands = [_operand(site, op, arg) for arg in args]
    if isinstance(last := operands[-1], v.Number):
        _require_defined(site, op, last)
    numbers = [operand for operand in operands if isinstance(operand, v.Number)]
    if len(numbers) < len(operands):
        return fold_at_run_time(site, op, operands)
    if op.DTYPES == BOOL:
        return bool(FUNCTIONS[op](*numbers))
    with np.errstate(all="ignore"):
        if op in _ON_NUMBERS:
            result = _ON_NUMBERS[op](*numbers)
        elif op in _ON_INTEGERS and all(isinstance(number, int) for number in numbers):
            result = _ON_INTEGERS[op](*numbers)
        else:
            result = float(FUNCTIONS[op](*(np.float64(float(number)) for number in numbers)))
    if isinstance(result, int) and result.bit_length() > limits.INTEGER_BITS:
        raise _too_large()
    return result


def _operand(site: Site, op: Op, arg: Arg) -> Operand:
    if op.DTYPES == BOOL:
        return arg.value if v.is_truth(arg.value) else expect.boolean(arg)
    if op.DTYPES == INTEGERS:
        is_whole = isinstance(arg.value, Formula) and formulas.is_integer(arg.value)
        return arg.value if is_whole and v.is_number(arg.value) else site.size(arg)
    if v.is_number(arg.value):
        return arg.value
    help = (
        "use `tree_map` to work on each leaf" if isinstance(arg.value, v.Tuple | v.Record) else ""
    )
    if isinstance(arg.value, v.List):
        help = "lists are joined by splicing: `[..a, ..b]`"
    raise wrong_kind(arg, "a tensor or a number", help)


def _require_defined(site: Site, op: Op, last: v.Number) -> None:
    if op in (k.DivOp, k.RemOp) and isinstance(last, int) and last == 0:
        message, help = "this divides by the integer 0", "guard it with `if`, or divide by `0.0`"
    elif op in (k.FloorOp, k.CeilOp, k.RoundOp) and not math.isfinite(last):
        message, help = f"no integer is the `{site.name}` of {last}", "guard it with `if`"
    elif op in (k.ShiftLeftOp, k.ShiftRightOp) and last < 0:
        message, help = f"this shifts a number by {last}", "shift the other way"
    else:
        return
    raise Failure.at(site.span, Code.ARITHMETIC, message, help)


def _require_comparable(arg: Arg) -> None:
    if isinstance(arg.value, v.Group):
        for item in arg.value.items:
            _require_comparable(Arg(item, arg.span))
    elif not isinstance(arg.value, Operand | str | v.Nothing | k.DType | k.Placement):
        help = "compare trees of tensors with `tree_map`; functions and modules do not compare"
        raise wrong_kind(arg, "a value that `==` can compare", help)


def _equal(site: Site, a: Value, b: Value) -> Operand:
    if isinstance(a, v.Group) and isinstance(b, v.Group):
        equal: Operand = a.layout == b.layout
        for pair in zip(a.items, b.items, strict=False):
            equal = equal and both(site, equal, _equal(site, *pair))
        return equal
    if isinstance(a, v.RunTimeNumber) or isinstance(b, v.RunTimeNumber):
        if v.is_number(a) and v.is_number(b):
            return fold_at_run_time(site, k.EqOp, [a, b])
        return v.is_truth(a) and v.is_truth(b) and equal_truths(site, a, b)
    return isinstance(a, bool) == isinstance(b, bool) and a == b
