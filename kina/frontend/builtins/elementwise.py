"""Operators, elementwise functions and conversions."""

import math
from collections.abc import Callable, Sequence

from kina.dialects import kina as k
from kina.dialects.kina import DType
from kina.dialects.kina.types import BOOL, NUMERIC
from kina.frontend.builtins.compose import applied, broadcast_to, converted, moved, widened
from kina.frontend.builtins.folding import fold
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect, scalars
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import require_same
from kina.frontend.elaborate.formulas import Op
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Polynomial

UNARY_OPERATORS: dict[str, Op] = {"-": k.NegOp, "!": k.NotOp}
BINARY_OPERATORS: dict[str, Op] = {
    "+": k.AddOp,
    "-": k.SubOp,
    "*": k.MulOp,
    "/": k.DivOp,
    "%": k.RemOp,
    "==": k.EqOp,
    "!=": k.NeOp,
    "<": k.LtOp,
    "<=": k.LeOp,
    ">": k.GtOp,
    ">=": k.GeOp,
    "&&": k.AndOp,
    "||": k.OrOp,
}

# Every other unary or binary op is the built-in of its name.
_NOT_PLAIN_FUNCTIONS = {
    *UNARY_OPERATORS.values(),
    *BINARY_OPERATORS.values(),
    k.SigmoidDerivativeOp,
    k.StopGradientOp,
}


def elementwise(site: Site, op: Op, *args: Arg) -> Value:
    if op in (k.EqOp, k.NeOp) and any(arg.value is v.NONE for arg in args):
        return (args[0].value is args[1].value) == (op is k.EqOp)
    tensors = [arg for arg in args if isinstance(arg.value, Var)]
    if not tensors:
        return fold(site, op, args)
    fitting = (dtype for arg in tensors if (dtype := expect.tensor(arg).type.dtype) in op.DTYPES)
    beside = next(fitting, None)
    for arg in tensors:
        site.tensor(arg, op.DTYPES, beside)
    first = expect.tensor(tensors[0])
    if any(_needs_f32(site, arg.value, first.type.dtype) for arg in args):
        wide = widened(site, first)
        operands = [wide if arg is tensors[0] else _beside_half(site, arg, first) for arg in args]
        return converted(site, applied(site, op, *operands), op.result_for(first.type).dtype)
    return applied(site, op, *_agreeing(site, args, tensors))


def _needs_f32(site: Site, value: Value, dtype: DType) -> bool:
    """Whether `value` is a number that may overflow a half type, or lose digits in it."""
    if not dtype.is_half or not v.is_number(value):
        return False
    least, greatest = dtype.normal_range
    if isinstance(value, Polynomial):
        margins = int(greatest) - value, int(greatest) + value
        return dtype is DType.F16 and not all(map(site.ctx.facts.holds, margins))
    if isinstance(value, v.Formula):
        return True
    return value != 0 and math.isfinite(value) and not least <= abs(value) <= greatest


def _beside_half(site: Site, number: Arg, half: Var) -> Var:
    """A number as the F32 operand of an op on `half`."""
    if not isinstance(number.value, v.RunTimeNumber):
        return expect.beside(site.ctx, number, half.type.with_dtype(DType.F32))
    scalar = scalars.beside_half(site.ctx, number.span, half.type.dtype, number.value)
    return broadcast_to(site, scalar, half.type.shape)


def _agreeing(site: Site, args: Sequence[Arg], tensors: Sequence[Arg]) -> list[Var]:
    """`args` as tensors of one type, which a number among them takes."""
    if len(tensors) == 2:
        require_same(tensors[0], tensors[1], f"the operands of `{site.name}`", fix_either=True)
    tensor = expect.tensor(tensors[0]).type
    return [expect.beside(site.ctx, arg, tensor) for arg in args]


def _function(op: Op) -> Callable[..., Value]:
    def unary(site: Site, x: Arg) -> Value:
        return elementwise(site, op, x)

    def binary(site: Site, a: Arg, b: Arg) -> Value:
        return elementwise(site, op, a, b)

    return unary if issubclass(op, k.UnaryOp) else binary


def where(site: Site, c: Arg, a: Arg, b: Arg) -> Value:
    tensors = [arg for arg in (a, b) if isinstance(arg.value, Var)]
    if not tensors:
        message = "one of the two choices of `where` must be a tensor, to give the dtype"
        help = "make one with `full(F32, shape(c), n)`, or write `c.cast(F32)`"
        raise Failure.at(site.span, Code.WRONG_KIND, message, help)
    choices = _agreeing(site, (a, b), tensors)
    mask = choices[0].type.with_dtype(DType.Bool)
    if isinstance(c.value, bool):
        return choices[0 if c.value else 1]
    if v.is_truth(c.value):
        return site.emit(k.WhereOp, site.full(mask, c.value), *choices)
    condition = site.tensor(c, BOOL)
    like = Arg(Var(mask, choices[0].origin), tensors[0].span)
    require_same(c, like, "the condition and the choices of `where`")
    return site.emit(k.WhereOp, condition, *choices)


def isnan(site: Site, x: Arg) -> Value:
    if v.is_number(x.value):
        return fold(site._replace(name="!="), k.NeOp, [x, x])
    var = site.tensor(x, NUMERIC)
    return applied(site, k.NeOp, var, var)


def isfinite(site: Site, x: Arg) -> Value:
    if v.is_number(x.value):
        size = Arg(fold(site._replace(name="abs"), k.AbsOp, [x]), x.span)
        return fold(site._replace(name="<"), k.LtOp, [size, Arg(math.inf, x.span)])
    var = site.tensor(x, NUMERIC)
    if not var.type.dtype.is_float:
        return site.full(var.type.with_dtype(DType.Bool), True)
    return applied(site, k.LtOp, applied(site, k.AbsOp, var), math.inf)


def cast(site: Site, x: Arg, T: Arg) -> Value:
    return converted(site, expect.tensor(x), expect.dtype(T))


def to(site: Site, x: Arg, placement: Arg) -> Value:
    return moved(site, expect.tensor(x), expect.placement(site.ctx, placement))


def stop_gradient(site: Site, tree: Arg) -> Value:
    stopped = (
        site.emit(k.StopGradientOp, var) if var.type.dtype.is_float else var
        for var in v.vars_of(tree.value)
    )
    return v.with_vars(tree.value, stopped)


BUILTINS = {
    **{
        op.name.removeprefix("kina."): _function(op)
        for op in k.Kina.operations
        if issubclass(op, k.UniformOp) and op not in _NOT_PLAIN_FUNCTIONS
    },
    "isnan": isnan,
    "isfinite": isfinite,
    "where": where,
    "cast": cast,
    "to": to,
    "stop_gradient": stop_gradient,
}
