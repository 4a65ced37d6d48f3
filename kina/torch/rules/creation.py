"""Ops that make or copy tensors, and those that draw random numbers."""

from collections.abc import Sequence

from kina.torch.arrays import Array, shape_term
from kina.torch.rules.arithmetic import scaled
from kina.torch.rules.table import Result, Results, require, rule
from kina.torch.sizes import Scalar, Shape, element, number
from kina.torch.tensors import Tensor, full, iota, is_floating
from kina.torch.terms import Key, Literal


@rule("clone alias lift_fresh_copy _to_copy")
def same(out: Result, x: Tensor, *_: object) -> Tensor:
    return x


@rule("copy")
def copy(out: Result, _: Tensor, source: Tensor, *__: object) -> Tensor:
    return source.reshape(source.shape[-len(out.shape) :] if out.shape else []).broadcast(out.shape)


@rule("detach")
def detach(out: Result, x: Tensor) -> Tensor:
    return x.apply("stop_gradient($)") if is_floating(x.dtype) and x.array.fill is None else x


@rule("full full_like fill.Scalar")
def filled(out: Result, _: object, value: Scalar, *__: object) -> Tensor:
    return full(out.dtype, out.shape, value)


@rule("scalar_tensor")
def scalar(out: Result, value: Scalar, *_: object) -> Tensor:
    return full(out.dtype, out.shape, value)


@rule("empty.memory_format empty_strided empty_like empty_permuted")
def empty(out: Result, *_: object) -> Tensor:
    return full(out.dtype, out.shape, 0)


def constant(dtype: str, shape: Shape, values: Sequence[Scalar]) -> Tensor:
    if len(values) < 2:
        return full(dtype, shape, values[0] if values else 0)
    items = ", ".join(element(value, dtype).template for value in values)
    vector = Array(dtype, [len(values)], f"constant({dtype}, $)", Literal(f"[{items}]", "values"))
    return Tensor.of(vector).reshape(shape)


@rule("arange.start_step")
def arange(out: Result, start: Scalar, _: Scalar, step: Scalar, *__: object) -> Tensor:
    is_whole = not isinstance(start, float) and not isinstance(step, float)
    steps = scaled(iota(out.shape[0], "I64" if is_whole else "F64"), step)
    return steps if start == 0 else steps + start


def _drawn(function: str, dtype: str, shape: Shape) -> Tensor:
    template = f"random.{function}($, {dtype}, $)"
    return Tensor.of(Array(dtype, shape, template, Key(), shape_term(shape, None), hint="noise"))


@rule("rand rand_like")
def uniform(out: Result, *_: object) -> Tensor:
    return _drawn("uniform", out.dtype, out.shape)


@rule("randn randn_like")
def normal(out: Result, *_: object) -> Tensor:
    return _drawn("normal", out.dtype, out.shape)


@rule("randperm")
def permutation(out: Result, *_: object) -> Tensor:
    return _drawn("uniform", "F64", out.shape).apply("argsort($)", dtype="I32")


@rule("bernoulli.p bernoulli")
def bernoulli(out: Result, x: Tensor, *rest: float | None) -> Tensor:
    *probability, generator = rest
    require(generator is None, "with a generator")
    (p,) = probability or [None]
    noise = _drawn("uniform", "F64" if x.dtype == "F64" else "F32", out.shape)
    return noise < (x.cast(noise.dtype).apply("stop_gradient($)") if p is None else p)


def dropped(x: Tensor, rate: float) -> Tensor:
    template, operands = "nn.dropout($, $, $)", (Key(), x.array, number(rate, "rate"))
    return Tensor(Array(x.dtype, x.array.shape, template, *operands), x.order)


@rule("native_dropout")
def dropout(out: Results, x: Tensor, rate: float, train: bool | None) -> list[Tensor | None]:
    if train is False or rate == 0:
        return [x, full("Bool", x.shape, True)]
    if not out[1].is_used:
        return [dropped(x, rate), None]
    kept = Tensor(_drawn("uniform", "F32", x.array.shape).array, x.order) >= rate
    return [x.wide() * kept.cast(x.wide().dtype) * (1 / (1 - rate) if rate < 1 else 0), kept]
