"""Built-ins that make tensors."""

from collections.abc import Callable

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.frontend.builtins.compose import concatenated, reshaped
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import require_run_time
from kina.frontend.elaborate.values import Arg, Formula, Operand, Value
from kina.symbolic import Polynomial


def element(site: Site, arg: Arg, dtype: DType) -> Operand:
    """Where the dtype is written out, 0 and 1 also spell a Bool."""
    if dtype is DType.Bool and type(arg.value) is int and arg.value in (0, 1):
        return arg.value
    if dtype is DType.Bool and isinstance(size := arg.value, Polynomial):
        message = f"the run-time size `{size}` is not a value of Bool"
        failure = Failure.at(arg.span, Code.NUMBER_DOES_NOT_FIT, message, "compare it")
        site.require(lambda: failure, size, 1 - size)
        return Formula(k.GtOp, (size, 0), f"{size} > 0")
    return expect.element(site.ctx, arg, dtype)


def full(site: Site, T: Arg, shape: Arg, n: Arg, placement: Arg | None = None) -> Value:
    tensor = expect.tensor_type(site.ctx, T, shape, placement)
    return site.full(tensor, element(site, n, tensor.dtype))


def _like(site: Site, tree: Value, number: int, placement: Arg | None) -> Value:
    tensors = [var.type for var in v.vars_of(tree)]
    if placement:
        place = expect.placement(site.ctx, placement)
        tensors = [tensor.with_placement(place) for tensor in tensors]
    return v.with_vars(tree, (site.full(tensor, number) for tensor in tensors))


def _filled(number: int) -> Callable[..., Value]:
    def run(site: Site, T: Arg, shape: Arg | None = None, placement: Arg | None = None) -> Value:
        if isinstance(T.value, v.Type) and not (shape and placement):
            return _like(site, T.value.example, number, shape or placement)
        if shape is None:
            message = f"`{site.name}` takes a dtype and a shape, or an alias without generics"
            raise Failure.at(
                site.span, Code.ARGUMENTS, message, f"write `{site.name}(F32, [2, 3])`"
            )
        return site.full(expect.tensor_type(site.ctx, T, shape, placement), number)

    return run


def _filled_like(number: int) -> Callable[..., Value]:
    def run(site: Site, x: Arg, placement: Arg | None = None) -> Value:
        require_run_time(x, f"the argument of `{site.name}`")
        return _like(site, x.value, number, placement)

    return run


def iota(site: Site, T: Arg, shape: Arg, axis: Arg, placement: Arg | None = None) -> Value:
    tensor = expect.tensor_type(site.ctx, T, shape, placement)
    if tensor.dtype is DType.Bool:
        message = "`iota` needs a floating or integer dtype"
        raise Failure.at(T.span, Code.WRONG_DTYPE, message, "write `I32`, and compare the result")
    return site.emit(k.IotaOp, tensor=tensor, axis=expect.axis(axis, shape, tensor.rank))


def constant(site: Site, T: Arg, values: Arg, placement: Arg | None = None) -> Value:
    dtype, shape, level = expect.dtype(T), list[int](), [values.value]
    while rows := [row.items for row in level if isinstance(row, v.List)]:
        if len(rows) < len(level) or any(len(row) != len(rows[0]) for row in rows):
            message = f"the lists of this constant differ in length along axis {len(shape)}"
            raise Failure.at(values.span, Code.SHAPE, message, "give every row the same length")
        shape.append(len(rows[0]))
        level = [item for row in rows for item in row]
    tensor = Tensor(dtype, tuple(shape), expect.placement(site.ctx, placement))
    elements = [element(site, Arg(item, values.span), dtype) for item in level]
    if any(isinstance(each, v.RunTimeNumber) for each in elements):
        parts = [site.full(tensor.with_shape([1]), each) for each in elements]
        return reshaped(site, concatenated(site, parts, 0), shape)
    return site.emit(k.ConstantOp, tensor=tensor, numbers=elements)


BUILTINS = {
    "full": full,
    "zeros": _filled(0),
    "ones": _filled(1),
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "iota": iota,
    "constant": constant,
}
