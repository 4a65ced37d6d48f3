"""Reads a value as the kind that its place needs, or says why it is not."""

from kina import limits
from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement, Shape, Tensor
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context, require_within_limits
from kina.frontend.elaborate.describe import NUMBER_HELP, blame, describe, show, wrong_kind
from kina.frontend.elaborate.values import Arg
from kina.frontend.source import Span
from kina.frontend.typed import Var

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


def integer(arg: Arg) -> int:
    if type(arg.value) is int:
        return arg.value
    raise wrong_kind(arg, "a compile-time integer", _INTEGER_HELP.get(type(arg.value), ""))


def boolean(arg: Arg) -> bool:
    if isinstance(arg.value, bool):
        return arg.value
    raise wrong_kind(arg, "`true` or `false`")


def condition(arg: Arg) -> Var:
    value = arg.value
    if isinstance(value, Var) and value.type[:2] == (DType.Bool, ()):
        return value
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


def shape(arg: Arg, least: int = 0) -> Shape:
    sizes = items(arg)
    if len(sizes) > limits.RANK:
        message = f"this shape has {len(sizes)} axes, and the limit is {limits.RANK}"
        raise Failure.at(arg.span, Code.TENSOR_SIZE, message, "merge some axes")
    for size, _ in sizes:
        if type(size) is not int or size < least:
            message = f"the shape {show(arg.value)} has {describe(size)} for a size"
            help = "a size is a compile-time integer, 0 or more"
            if isinstance(size, float):
                help = "`/` gives a double unless it divides exactly: use `floor` or `ceil`"
            raise Failure.at(arg.span, Code.SHAPE, message, help)
    return tuple(map(integer, sizes))


def tensor_type(ctx: Context, element: Arg, sizes: Arg, place: Arg | None) -> Tensor:
    result = Tensor(dtype(element), shape(sizes), placement(ctx, place))
    require_within_limits(result, sizes.span)
    return result


def axis(arg: Arg, of: Arg, rank: int) -> int:
    """An axis of `of`, counted from 0."""
    number = integer(arg)
    if not -rank <= number < rank:
        help = f"the axes are {-rank} to {rank - 1}" if rank else "rank 0 has no axes"
        raise blame(arg, Code.AXIS, f"axis {number} is out of range for rank {rank}", help, of)
    return number % rank


def element(arg: Arg, of: DType) -> float:
    """A number, or `true` or `false`, as an element of a tensor."""
    value = arg.value
    if not isinstance(value, int | float):
        raise wrong_kind(arg, "a number")
    if of is DType.Bool:
        if isinstance(value, bool):
            return value
        help = "write `true` or `false`, or `cast` the tensor"
    elif isinstance(value, bool):
        help = "write a number"
    elif of.is_float or (isinstance(value, int) and value in of.integers):
        return value
    elif isinstance(value, int):
        help = f"{of.name} holds {of.integers[0]} to {of.integers[-1]}: `cast` to a wider dtype"
    else:
        help = "`cast` the tensor to a floating dtype, or write an integer"
    message = f"{describe(value)} is not a value of {of.name}"
    raise Failure.at(arg.span, Code.NUMBER_DOES_NOT_FIT, message, help)


def full(ctx: Context, span: Span, result: Tensor, number: float) -> Var:
    return ctx.emit(span, k.FullOp, tensor=result, number=number)


def beside(ctx: Context, arg: Arg, other: Tensor) -> Var:
    """A tensor as it is, or a number as a tensor of the type `other`."""
    if isinstance(arg.value, int | float):
        return full(ctx, arg.span, other, element(arg, other.dtype))
    return tensor(arg)
