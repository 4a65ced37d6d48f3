"""Matrix products."""

from kina.torch.arrays import reshaped
from kina.torch.rules.arithmetic import scaled
from kina.torch.rules.table import Result, require, rule
from kina.torch.sizes import Scalar, product
from kina.torch.tensors import Tensor, call, is_floating
from kina.torch.terms import Term


def _rows_times(function: str, x: Tensor, matrix: Tensor, *rest: Term) -> Tensor:
    """The leading axes of `x` keep their order, and those that were just merged stay apart."""
    order = x.order if x.order[-1] == x.rank - 1 else tuple(range(x.rank))
    rows = x.in_order(order)
    source = rows.before("reshape")
    if x.rank == 2 and len(source.shape) > 2 and source.shape[-1] == x.shape[-1]:
        y = _rows_times(function, Tensor.of(source), matrix, *rest).array
        return Tensor.of(reshaped(y, (product(x.shape[:-1]), matrix.shape[1])))
    shape = [*x.shape[:-1], matrix.shape[1]]
    return call(function, x, shape, order, rows, matrix.in_order(), *rest)


@rule("mm bmm")
def multiply(out: Result | None, a: Tensor, b: Tensor) -> Tensor:
    if not is_floating(a.dtype) and a.dtype != "I32":
        require(a.dtype != "Bool", "of Bool")
        rows = a.reshape([*a.shape, 1]).cast("I64")
        columns = b.reshape([*b.shape[:-2], 1, *b.shape[-2:]]).cast("I64")
        return (
            (rows * columns).reduce("sum", [-2]).reshape([*a.shape[:-1], b.shape[-1]]).cast(a.dtype)
        )
    if b.rank == 2:
        return _rows_times("matmul", a, b)
    left, right = a.in_order(), b.in_order()
    sources = left.before("reshape"), right.before("reshape")
    if sources[0].shape[:-2] == sources[1].shape[:-2] and all(
        source.shape[-2:] == x.shape[-2:] for source, x in zip(sources, (a, b), strict=True)
    ):
        left, right = sources
    shape = [*left.shape[:-1], b.shape[-1]]
    return call("matmul", a, shape, range(len(shape)), left, right).reshape(
        [*a.shape[:-1], shape[-1]]
    )


@rule("addmm")
def add_product(
    out: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    if beta == alpha == 1 and bias.shape == b.shape[1:] and is_floating(a.dtype):
        return _rows_times("nn.linear", a, b, bias.array)
    y = scaled(multiply(out, a, b).wide(), alpha)
    return y if beta == 0 else y + scaled(bias.wide(), beta)


@rule("linear")
def linear(out: Result, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = weight.with_rank(2).permute([1, 0])
    if bias and bias.shape == matrix.shape[1:] and is_floating(x.dtype):
        return _rows_times("nn.linear", x, matrix, bias.array)
    y = multiply(out, x, matrix).reshape(out.shape)
    return y + bias if bias else y
