"""Reductions, running sums, softmaxes and sorts."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from kina.torch.rules.indexing import taken_along
from kina.torch.rules.shapes import looked_up
from kina.torch.rules.table import Result, Results, axes_of, floating, rule
from kina.torch.sizes import Size, fixed, number, product
from kina.torch.tensors import Tensor, elementwise, full, iota, where
from kina.torch.terms import text

Dims: TypeAlias = int | Sequence[int] | None


def _numeric(x: Tensor) -> Tensor:
    return x.cast("U8") if x.dtype == "Bool" else x


def _summable(x: Tensor) -> Tensor:
    return x.cast("I32") if x.dtype in ("Bool", "I8", "U8") else x


def _accumulation(name: str, with_dims: str) -> None:
    @rule(f"{name}.{with_dims}")
    def along(out: Result, x: Tensor, dims: Dims, *_: object) -> Tensor:
        return _summable(x.cast(out.dtype)).reduce(name, axes_of(x, dims))

    @rule(name)
    def _(out: Result, x: Tensor, *_: object) -> Tensor:
        return along(out, x, None)


def _extreme(name: str) -> None:
    @rule(f"a{name} {name}")
    def _(out: Result, x: Tensor, dims: Dims = None, *_: object) -> Tensor:
        return _numeric(x).reduce(name, axes_of(x, dims))

    @rule(f"arg{name}")
    def position(out: Result, x: Tensor, dim: int | None, *_: object) -> Tensor:
        x = _numeric(x if dim is not None else x.reshape([product(x.shape)]))
        return x.reduce(f"arg{name}", [dim or 0], "I32")

    @rule(f"{name}.dim")
    def _(out: Results, x: Tensor, dim: int, *_: object) -> list[Tensor]:
        first = position(out[1], x, dim)
        return [taken_along(x, dim, first), first]  # so only the first of equals gets a gradient


def _truth(name: str) -> None:
    @rule(f"{name} {name}.dim {name}.dims")
    def _(out: Result, x: Tensor, dims: Dims = None, *_: object) -> Tensor:
        return x.cast("Bool").reduce(name, [] if dims == [] else axes_of(x, dims))


def _running(name: str) -> None:
    @rule(name)
    def _(out: Result, x: Tensor, dim: int, *_: object) -> Tensor:
        x = _summable(x.cast(out.dtype))
        return x.apply(f"{name}($, {x.place(dim)})") if x.rank else x


def _softmax(names: str, function: str) -> None:
    @rule(names)
    def _(out: Result, x: Tensor, dim: int, *_: object) -> Tensor:
        x = x.cast(out.dtype).with_rank(max(x.rank, 1))
        is_last = x.place(dim) == x.rank - 1 and function != "safe_softmax"
        template = f"{function}($)" if is_last else f"{function}($, {x.place(dim)})"
        return x if 0 in x.shape else x.apply(template)


_accumulation("sum", "dim_IntList")
_accumulation("mean", "dim")
_accumulation("prod", "dim_int")
_extreme("max")
_extreme("min")
_truth("any")
_truth("all")
_running("cumsum")
_running("cumprod")
_softmax("_softmax", "nn.softmax")
_softmax("_log_softmax", "nn.log_softmax")
_softmax("_safe_softmax", "safe_softmax")


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the differences from it, and the biased variance."""
    x = floating(x).wide()
    mean = x.reduce("mean", axes)
    centred = x - mean
    mean.array.hint, centred.array.hint = "average", "centred"
    return mean, centred, (centred * centred).reduce("mean", axes)


@rule("var_mean.correction")
def variance_and_mean(
    out: Results, x: Tensor, dims: Dims, correction: float | None, *_: object
) -> list[Tensor]:
    axes, correction = axes_of(x, dims), 1 if correction is None else correction
    mean, centred, biased = moments(x, axes)
    if correction == 0:
        return [biased, mean]
    count, squares = (
        product(x.shape[axis] for axis in axes),
        (centred * centred).reduce("sum", axes),
    )
    if isinstance(count, int):
        return [squares / max(count - correction, 0.0), mean]
    freedom = number(count), number(correction)
    return [squares.apply("$ / $", text("maximum($, 0)", text("$ - $", *freedom))), mean]


@rule("var.correction var.dim")
def variance(out: Result, x: Tensor, dims: Dims, correction: float | None, *_: object) -> Tensor:
    return variance_and_mean([], x, dims, None if correction is None else +correction)[0]


def _norm(x: Tensor, p: float, axes: Sequence[int]) -> Tensor:
    x = floating(x).wide()
    if p == 0:
        return x.differs(0).cast(x.dtype).reduce("sum", axes)
    sizes = x.apply("abs($)")
    if math.isinf(p):
        return sizes.reduce("max" if p > 0 else "min", axes)
    if p == 1:
        return sizes.reduce("sum", axes)
    powers = (
        x * x
        if p == 2
        else where(x.equals(0), 0 if p > 0 else math.inf, elementwise("pow($, $)", sizes, p))
    )
    total, exponent = powers.reduce("sum", axes), number(p, "power")
    return total.apply("root($, $)", exponent) if p > 0 else elementwise("pow($, $)", total, 1 / p)


@rule("linalg_vector_norm")
def vector_norm(out: Result, x: Tensor, p: float, dims: Dims, *_: object) -> Tensor:
    return _norm(x.cast(out.dtype), p, axes_of(x, dims))


@rule("_cdist_forward")
def distances(out: Result, a: Tensor, b: Tensor, p: float, *_: object) -> Tensor:
    if a.shape[-1] == 0:
        return full(out.dtype, out.shape, 0)
    rows = a.wide().reshape([*a.shape[:-1], 1, a.shape[-1]])
    return _norm(rows - b.wide().reshape([*b.shape[:-2], 1, *b.shape[-2:]]), p, [-1])


@rule("_pdist_forward")
def pairwise_distances(out: Result, x: Tensor, p: float) -> Tensor:
    count, pairs = fixed(x.shape[0], "number of rows"), iota(out.shape[0])
    if 0 in (*out.shape, *x.shape):
        return full(out.dtype, out.shape, 0)
    rows = iota(count)
    starts = rows * count - rows * (rows + 1) / 2
    first = (starts <= pairs.along(0, 2)).cast("I64").reduce("sum", [1]).reshape(out.shape) - 1
    second = pairs - looked_up(starts, 0, first) + first + 1
    return _norm(looked_up(x.wide(), 0, first) - looked_up(x.wide(), 0, second), p, [1])


def _sorted(x: Tensor, dim: int, descending: bool, count: Size | None = None) -> list[Tensor]:
    x = x.with_rank(max(x.rank, 1))
    template = f"argsort($, {x.place(dim)}{', descending = true' * descending})"
    order = _numeric(x).apply(template, dtype="I32")
    order = order if count is None else order.slice(dim, 0, count)
    return [taken_along(x, dim, order), order]


@rule("sort")
def sort(out: Results, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _sorted(x, dim, descending)


@rule("sort.stable")
def stable_sort(out: Results, x: Tensor, _: object, dim: int, descending: bool) -> list[Tensor]:
    return _sorted(x, dim, descending)


@rule("topk")
def top_k(out: Results, x: Tensor, k: Size, dim: int, largest: bool, _: bool) -> list[Tensor]:
    return _sorted(x, dim, largest, k if x.rank else None)
