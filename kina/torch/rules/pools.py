"""Pools over one, two or three axes, with the channels last."""

from collections.abc import Sequence
from typing import NamedTuple

from kina.torch.arrays import Array
from kina.torch.rules.convolutions import for_each_axis
from kina.torch.rules.table import Result, Results, floating, rule
from kina.torch.sizes import Shape, Size, largest, numbers, spell_list
from kina.torch.tensors import Tensor, call, channels_last, full, iota, pullback, where
from kina.torch.terms import Literal, Term


class _Window(NamedTuple):
    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    overhang: list[Size]
    """How far the last window of `ceil_mode` reaches past the padding."""

    @staticmethod
    def of(
        rank: int, x: Tensor, shape: Shape, ceil_mode: bool, *options: Sequence[Size]
    ) -> "_Window":
        """`options` has the size, the stride, the padding and the dilation."""
        size, stride, padding, dilation = (for_each_axis(o or options[0], rank) for o in options)
        overhang: list[Size] = [0] * rank
        for i in range(rank) if ceil_mode else ():
            reach = (shape[i - rank] - 1) * stride[i] + dilation[i] * (size[i] - 1) + 1
            overhang[i] = largest(reach - x.shape[i - rank] - 2 * padding[i], 0)
        return _Window(size, stride, padding, dilation, overhang)

    def record(self) -> Term:
        lists = {"size": self.size, "stride": self.stride, "before": self.padding}
        after = numbers([a + b for a, b in zip(self.padding, self.overhang, strict=True)], "after")
        fields = [Literal(spell_list(values), name) for name, values in lists.items()]
        template = "{size: $, stride: $, before: $, after: $, dilation: $}"
        dilation = Literal(spell_list(self.dilation), "dilation")
        return Term(template, *fields, after, dilation, hint="window")


def _images(x: Tensor, rank: int) -> Array:
    return x.with_rank(rank + 2).in_order(channels_last(rank + 2))


def _pooled(function: str, x: Tensor, rank: int, shape: Shape, *operands: Term) -> Tensor:
    batched, order = (1,) * (rank + 2 - len(shape)) + shape, channels_last(rank + 2)
    return call(function, x, batched, order, *operands).reshape(shape)


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def _(
        out: Results,
        x: Tensor,
        size: Sequence[Size],
        stride: Sequence[Size],
        padding: Sequence[Size],
        dilation: Sequence[Size],
        ceil_mode: bool,
    ) -> list[Tensor]:
        shape = out[0].shape
        window = _Window.of(rank, x, shape, ceil_mode, size, stride, padding, dilation).record()
        operands = _images(floating(x), rank), window
        positions = _pooled("first_maxima", full("I32", [], 0), rank, shape, *operands)
        return [_pooled("max_pool", x, rank, shape, *operands), positions]

    @rule(f"max_pool{rank}d_with_indices_backward")
    def _(
        out: Result,
        cotangent: Tensor,
        x: Tensor,
        size: Sequence[Size],
        stride: Sequence[Size],
        padding: Sequence[Size],
        dilation: Sequence[Size],
        ceil_mode: bool,
        indices: Tensor,
    ) -> Tensor:
        shape = cotangent.shape
        window = _Window.of(rank, x, shape, ceil_mode, size, stride, padding, dilation).record()
        rest = _images(indices.cast("I32"), rank), window
        return pullback(
            lambda x: _pooled("picked", x, rank, shape, _images(x, rank), *rest), x, cotangent
        )


def _window_sums(x: Tensor, window: _Window, padding_value: int = 0) -> Tensor:
    rank, first = len(window.size), x.rank - len(window.size)
    for i in reversed(range(rank)):
        x = x.pad(first + i, window.padding[i], window.padding[i], padding_value)
    for i in reversed(range(rank)):
        x = x.pad(first + i, 0, window.overhang[i])
    for i in reversed(range(rank)):
        x = x.windows(first + i, window.size[i], window.stride[i])
    sums = x.reduce("sum", range(first + 1, x.rank, 2))
    return sums.reshape([*x.shape[:first], *x.shape[first::2]])


def _average_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d")
    def forward(
        out: Result,
        x: Tensor,
        size: Sequence[Size],
        stride: Sequence[Size],
        padding: Sequence[Size],
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        window = _Window.of(rank, x, out.shape, ceil_mode, size, stride, padding, [1])
        is_even = not any(window.overhang) and (counts_padding or not any(window.padding))
        if rank == 2 and is_even and divisor is None:
            lists = [Literal(spell_list(window[i]), window._fields[i]) for i in range(3)]
            return _pooled("nn.avg_pool", x, 2, out.shape, _images(floating(x), 2), *lists)
        sums = _window_sums(floating(x).wide(), window)
        ones = full(sums.dtype, x.shape[-rank:], 1)
        return sums / (divisor or _window_sums(ones, window, int(counts_padding)))

    @rule(f"avg_pool{rank}d_backward")
    def _(
        out: Result,
        cotangent: Tensor,
        x: Tensor,
        size: Sequence[Size],
        stride: Sequence[Size],
        padding: Sequence[Size],
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None,
    ) -> Tensor:
        pooled = out._replace(shape=cotangent.shape)
        options = size, stride, padding, ceil_mode, counts_padding, divisor
        return pullback(lambda x: forward(pooled, x, *options), x, cotangent)


for _rank in 1, 2, 3:
    _max_pool(_rank)
    _average_pool(_rank)


@rule("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_pool(out: Result, x: Tensor, *_: object) -> Tensor:
    x = floating(x).wide()
    for axis, count in enumerate(out.shape):
        size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        if count == size:
            continue
        if count == 0:
            return full(out.dtype, out.shape, 0)
        if count == 1 or (isinstance(size, int) and isinstance(count, int) and size % count == 0):
            x = x.reshape([*before, count, size // count, *after]).reduce("mean", [axis + 1])
        else:
            cells, positions = iota(count).along(0, 2), iota(size)
            inside = ((positions + 1) * count > cells * size) & (
                positions * count < (cells + 1) * size
            )
            inside = inside.reshape([count, size, *[1] * len(after)])
            sums = where(inside, x.reshape([*before, 1, size, *after]), 0).reduce("sum", [axis + 1])
            x = sums / inside.cast(x.dtype).reduce("sum", [1])
        x = x.reshape([*before, count, *after])
    return x


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_pool_backward(out: Result, cotangent: Tensor, x: Tensor) -> Tensor:
    return pullback(lambda x: adaptive_pool(out._replace(shape=cotangent.shape), x), x, cotangent)
