"""Convolutions and resizing, with the channels last."""

from collections.abc import Sequence
from typing import NamedTuple

from kina.torch.rules.table import Result, Results, floating, require, rule
from kina.torch.sizes import Shape, Size, fixed, numbers, spell, spell_list
from kina.torch.tensors import Tensor, call, channels_last, full, pullback
from kina.torch.terms import Option, text


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    @staticmethod
    def of(
        x: Tensor,
        stride: Sequence[Size],
        padding: Sequence[Size],
        dilation: Sequence[Size],
        is_transposed: bool,
        output_padding: Sequence[Size],
        groups: Size,
    ) -> "_Geometry":
        stride, padding, dilation, output_padding = (
            for_each_axis(option, x.rank - 2)
            for option in (stride, padding, dilation, output_padding)
        )
        return _Geometry(
            stride, padding, dilation, is_transposed, output_padding, fixed(groups, "group count")
        )

    def options(self) -> list[Option]:
        named = [("stride", self.stride, 1), ("padding", self.padding, 0)]
        named += [("output_padding", self.output_padding, 0)] * self.is_transposed
        named += [("dilation", self.dilation, 1), ("groups", [self.groups], 1)]
        return [
            Option(name, spell(n[0]) if len(set(n)) == 1 else spell_list(n), spell(default))
            for name, n, default in named
        ]


def for_each_axis(option: Sequence[Size], count: int) -> list[int]:
    return [fixed(n, "window") for n in option] * (count if len(option) == 1 else 1)


def _convolved(x: Tensor, weight: Tensor, shape: Shape, geometry: _Geometry) -> Tensor:
    order, kernel = channels_last(x.rank), weight.cast(floating(x).dtype)
    if x.rank == 4 or (x.rank == 3 and not geometry.is_transposed):
        name = f"nn.conv{'_transpose' * geometry.is_transposed}{x.rank - 2}d"
        operands = x.in_order(order), kernel.in_order([*range(2, x.rank), 1, 0])
        return call(name, x, shape, order, *operands, *geometry.options())
    if geometry.is_transposed:
        return _transposed(x, kernel, shape, geometry)
    for axis in reversed(range(3)):
        size, padding = fixed(kernel.shape[2 + axis], "kernel"), geometry.padding[axis]
        x = x.pad(2 + axis, padding, padding)
        x = x.windows(2 + axis, size, geometry.stride[axis], geometry.dilation[axis])
    groups, (count, each, *size) = geometry.groups, kernel.shape
    patches = x.reshape([shape[0], groups, each, *x.shape[2:]]).in_order([0, *range(3, 9), 1, 2])
    kernels = kernel.reshape([groups, count // groups, each, *size]).in_order([3, 4, 5, 2, 0, 1])
    grouped = [shape[0], groups, count // groups, *shape[2:]]
    operands = text('"ndphqwrgc,pqrcgo->ndhwgo"'), patches, kernels
    return call("einsum", x, grouped, [0, 3, 4, 5, 1, 2], *operands).reshape(shape)


def _transposed(x: Tensor, kernel: Tensor, shape: Shape, geometry: _Geometry) -> Tensor:
    """The gradient of the convolution that goes the other way."""
    forward = geometry._replace(is_transposed=False)

    def convolve(y: Tensor) -> Tensor:
        whole = list(x.shape)
        for i, (extra, stride) in enumerate(
            zip(geometry.output_padding, geometry.stride, strict=True)
        ):
            whole[2 + i] += extra // stride
        result = _convolved(y, kernel, tuple(whole), forward)
        for axis in range(2, x.rank):
            result = result.slice(axis, 0, x.shape[axis])
        return result

    return pullback(convolve, _zero_image(x.dtype, shape), x)


def _zero_image(dtype: str, shape: Shape) -> Tensor:
    order = channels_last(len(shape))
    return Tensor(full(dtype, shape, 0).in_order(order), order)


@rule("convolution")
def convolution(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    is_transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    geometry = _Geometry.of(x, stride, padding, dilation, is_transposed, output_padding, groups)
    y = _convolved(x, weight, out.shape, geometry)
    return y + bias.cast(y.dtype).along(1, y.rank) if bias else y


@rule("convolution_backward")
def convolution_backward(
    out: Results,
    cotangent: Tensor,
    x: Tensor,
    weight: Tensor,
    _: object,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    is_transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *__: object,
) -> list[Tensor]:
    geometry = _Geometry.of(x, stride, padding, dilation, is_transposed, output_padding, groups)
    order = channels_last(x.rank)
    x, shape = Tensor(x.in_order(order), order), cotangent.shape
    return [
        pullback(lambda x: _convolved(x, weight, shape, geometry), x, cotangent),
        pullback(lambda weight: _convolved(x, weight, shape, geometry), weight, cotangent),
        cotangent.reduce("sum", [0, *range(2, x.rank)]),
    ]


def _resizing(name: str, mode: str, antialias: bool = False) -> None:
    has_corners = "nearest" not in mode

    def resize(x: Tensor, shape: Shape, rest: Sequence[Sequence[float] | float | None]) -> Tensor:
        """`rest` has any `align_corners`, and the factors, each by itself or in one list."""
        corners, *factors = rest if has_corners else [False, *rest]
        scales = factors[0] if isinstance(factors[0], Sequence) else factors
        options = [Option("mode", spell(mode), '"nearest"')]
        options += [Option("align_corners", spell(corners), "false")]
        options += [Option("antialias", spell(antialias), "false")]
        if any(scales):
            require(
                all(isinstance(s, float | int) for s in scales), "with only some of its factors"
            )
            options += [Option("scale", spell_list(scales))]
        order = channels_last(floating(x).rank)
        return call("nn.resize", x, shape, order, x.in_order(order), numbers(shape[2:]), *options)

    @rule(f"{name} {name}.vec")
    def _(out: Result, x: Tensor, _: object, *rest: Sequence[float] | float | None) -> Tensor:
        return resize(x, out.shape, rest)

    @rule(f"{name}_backward")
    def _(out: Result, cotangent: Tensor, _: object, __: object, *rest: float | None) -> Tensor:
        zeros = _zero_image(out.dtype, out.shape)
        return pullback(lambda x: resize(x, cotangent.shape, rest), zeros, cotangent)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _resizing(f"upsample_nearest{_rank}d", "nearest")
    _resizing(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
    _resizing(f"upsample_{_linear}{_rank}d", "bilinear")
_resizing("upsample_bicubic2d", "bicubic")
_resizing("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_resizing("_upsample_bicubic2d_aa", "bicubic", antialias=True)
