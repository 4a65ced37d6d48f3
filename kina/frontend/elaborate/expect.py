"""Reads a value as the kind that its place needs, or says why it is not."""

from kina import limits
from kina.dialects.kina import DType, Placement, Shape, Tensor
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import formulas, scalars
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.describe import (
    NUMBER_HELP,
    blame,
    describe,
    known_too_late,
    show,
    wrong_kind,
)
from kina.frontend.elaborate.values import Arg, Formula, Operand
from kina.frontend.typed import Var
from kina.symbolic import Polynomial, Size

_INTEGER_HELP: dict[type, str] = {
    float: "round it with `floor` or `ceil`",
    Var: "sizes and axes are fixed at compile time, and a tensor is known only at run time",
}


def tensor(arg: Arg) -> Var:
    if isinstance(arg.value, Var):
        return arg.value
    if isinstance(arg.value, v.Tuple | v.Record):
        help = "take it apart with a pattern, or use `tree_map`"
        if isinstance(arg.value, v.Tuple):
            help += "; to apply layers in turn, write `fold(f, x, [..layers])`"
        raise wrong_kind(arg, "a tensor", help)
    if isinstance(arg.value, v.List):
        raise wrong_kind(arg, "a tensor", "make a tensor of a list with `constant(F32, [1, 2])`")
    raise wrong_kind(arg, "a tensor", NUMBER_HELP if v.is_number(arg.value) else "")


def integer(arg: Arg, what: str = "this integer", help: str = "write a fixed one") -> int:
    """One that shapes the program itself, as an axis does. `what` and `help` are for a size."""
    if type(arg.value) is int:
        return arg.value
    if isinstance(arg.value, v.RunTimeNumber):
        raise known_too_late(arg, what, help)
    raise wrong_kind(arg, "a compile-time integer", _INTEGER_HELP.get(type(arg.value), ""))


def size(ctx: Context, arg: Arg) -> Size:
    """An integer, which may depend on run-time sizes."""
    value = arg.value
    if isinstance(value, Polynomial):
        return value
    if not isinstance(value, Formula):
        return integer(arg)
    if (found := _as_size(ctx, value, arg)) is None:
        help = "a size is made with `+ - * / %`, `minimum`, `maximum`, and `floor` or `ceil` of "
        help += "one division of integers, as in `floor(4 * n / 5)`"
        raise known_too_late(arg, "a size", help)
    return found


def _as_size(ctx: Context, formula: Formula, arg: Arg) -> Size | None:
    def inexact() -> Failure:
        message = f"`{formula}` must be an integer here, but the division is not exact"
        return Failure.at(arg.span, Code.SHAPE, message, _INTEGER_HELP[float])

    return formulas.as_size(ctx.facts, formula, lambda rest: ctx.require_zero(inexact, rest))


def boolean(arg: Arg) -> bool:
    if isinstance(arg.value, bool):
        return arg.value
    if v.is_truth(arg.value):
        raise known_too_late(arg, "this choice", "write `true` or `false`")
    raise wrong_kind(arg, "`true` or `false`")


def condition(arg: Arg) -> Var:
    value = arg.value
    if isinstance(value, Var) and value.type[:2] == (DType.Bool, ()):
        return value
    if isinstance(value, Formula) and value.is_condition:
        help = "choose with `where(c, a, b)`, or between branches of one type with "
        help += f"`if full(Bool, [], {show(value, 60)})`, or require it with `static_assert`"
        raise known_too_late(arg, "a condition", help)
    message = f"a condition is a Bool of rank 0, but this is {describe(value)}"
    help = "compare it: `x != 0`"
    if isinstance(value, Var) and value.type.dtype is DType.Bool:
        help = "choose each element with `where(c, a, b)`, or reduce it with `any` or `all`"
    elif isinstance(value, bool):
        help = "it is known at compile time: let it depend on a tensor"
    raise blame(arg, Code.CONDITION, message, help)


def dtype(arg: Arg) -> DType:
    if isinstance(arg.value, DType):
        return arg.value
    raise wrong_kind(arg, "a dtype", f"the dtypes are {', '.join(DType.__members__)}")


def items(arg: Arg) -> list[Arg]:
    if isinstance(arg.value, v.List):
        return [Arg(item, arg.span) for item in arg.value.items]
    raise wrong_kind(arg, "a list", "a list is written in square brackets")


def placement(ctx: Context, arg: Arg | None) -> Placement:
    if arg is None:
        return ctx.placement
    if isinstance(arg.value, Placement):
        return arg.value
    help = f"change a dtype with `cast(x, {show(arg.value)})`" if type(arg.value) is DType else ""
    raise wrong_kind(arg, "`@host` or `@device`", help)


def shape(ctx: Context, arg: Arg, least: int = 0) -> Shape:
    sizes = items(arg)
    if len(sizes) > limits.RANK:
        message = f"this shape has {len(sizes)} axes, and the limit is {limits.RANK}"
        raise Failure.at(arg.span, Code.TENSOR_SIZE, message, "merge some axes")
    return tuple([_axis_size(ctx, item, arg, least) for item in sizes])


def _axis_size(ctx: Context, item: Arg, shape: Arg, least: int) -> Size:
    def failure(fault: str = "") -> Failure:
        message = f"the shape {show(shape.value)} has {describe(item.value)} for a size{fault}"
        help = "a size is a compile-time integer, 0 or more"
        if isinstance(item.value, float):
            help = "`/` gives a double unless it divides exactly: use `floor` or `ceil`"
        return Failure.at(shape.span, Code.SHAPE, message, help)

    if type(item.value) is int and item.value >= least:
        return item.value
    if not isinstance(item.value, v.RunTimeNumber):
        raise failure()
    found = size(ctx, item)
    ctx.require(lambda: failure(", which is negative"), found)
    return ctx.facts.canonical(found)


def tensor_type(ctx: Context, element: Arg, sizes: Arg, place: Arg | None) -> Tensor:
    result = Tensor(dtype(element), shape(ctx, sizes), placement(ctx, place))
    ctx.require_within_limits(result, sizes.span)
    return result


def axis(arg: Arg, of: Arg, rank: int) -> int:
    """An axis of `of`, counted from 0."""
    number = integer(arg, "an axis")
    if not -rank <= number < rank:
        help = f"the axes are {-rank} to {rank - 1}" if rank else "rank 0 has no axes"
        raise blame(arg, Code.AXIS, f"axis {number} is out of range for rank {rank}", help, of)
    return number % rank


def element(ctx: Context, arg: Arg, of: DType) -> Operand:
    """A number, or `true` or `false`, as an element of a tensor."""
    value = arg.value
    if not isinstance(value, Operand):
        raise wrong_kind(arg, "a number")

    def failure(help: str) -> Failure:
        message = f"{describe(value)} is not a value of {of.name}"
        return Failure.at(arg.span, Code.NUMBER_DOES_NOT_FIT, message, help)

    if of is DType.Bool and not v.is_truth(value):
        raise failure("write `true` or `false`, or `cast` the tensor")
    if of is not DType.Bool and v.is_truth(value):
        raise failure("write a number")
    if not of.is_integer:
        return value
    number = _as_size(ctx, value, arg) if isinstance(value, Formula) else value
    if number is None and formulas.is_integer(value):
        return value
    if not isinstance(number, int | Polynomial):
        raise failure("`cast` the tensor to a floating dtype, or write an integer")
    if isinstance(number, int) or of is not DType.I64:  # a call refuses a size that overflows I64
        least, most = of.integers[0], of.integers[-1]
        help = f"{of.name} holds {least} to {most}: `cast` to a wider dtype"
        ctx.require(lambda: failure(help), number - least, most - number)
    return number


def beside(ctx: Context, arg: Arg, other: Tensor) -> Var:
    """A tensor as it is, or a number as a tensor of the type `other`."""
    if isinstance(arg.value, Operand):
        return scalars.full(ctx, arg.span, other, element(ctx, arg, other.dtype))
    return tensor(arg)
