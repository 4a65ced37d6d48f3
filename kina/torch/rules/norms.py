"""Normalisations. Each is a function of `nn`, unless a backward pass needs its statistics."""

from collections.abc import Sequence

from kina.torch.arrays import Array, filled, typed
from kina.torch.rules.reductions import moments
from kina.torch.rules.table import Result, Results, floating, rule
from kina.torch.sizes import Size, number, product, spell
from kina.torch.tensors import Tensor, call, channels_last, full
from kina.torch.terms import Option, Part, Term, call_template, text

_EPSILONS = {"F16": 2.0**-23, "BF16": 2.0**-23, "F32": 2.0**-23, "F64": 2.0**-52}


def _eps(eps: float, default: float = 1e-5) -> Option:
    return Option("eps", spell(eps), spell(default))


def _vector(x: Tensor | None, dtype: str, size: Size, default: int) -> Array:
    return x.cast(dtype).reshape([size]).array if x else filled(dtype, [size], default)


def _over_last(
    function: str, x: Tensor, sizes: Sequence[Size], vectors: Sequence[Tensor | None], eps: Option
) -> Tensor:
    """`vectors` has the gain, and any bias."""
    shape, width = floating(x).shape, product(sizes)
    if any(vector and vector.dtype != x.dtype for vector in vectors):
        x = x.wide()
    x = x.reshape([*shape[: x.rank - len(sizes)], width])
    order = [*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1]
    given = [_vector(vector, x.dtype, width, 1 - i) for i, vector in enumerate(vectors)]
    return call(function, x, x.shape, order, x.in_order(order), *given, eps).reshape(shape)


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> list[Tensor]:
    mean, centred, variance = moments(x, axes)
    factor = (variance + eps).apply("rsqrt($)")
    return [centred * factor, mean, factor]


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None, axis: int | None = None) -> Tensor:
    def shaped(vector: Tensor) -> Tensor:
        return (vector if axis is None else vector.along(axis, x.rank)).cast(x.dtype)

    x = x * shaped(gain) if gain else x
    return x + shaped(bias) if bias else x


@rule("native_layer_norm")
def layer_norm(
    out: Results,
    x: Tensor,
    sizes: Sequence[Size],
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> list[Tensor | None]:
    if not out[1].is_used and not out[2].is_used:
        return [_over_last("nn.layer_norm", x, sizes, [gain, bias], _eps(eps)), None, None]
    y, mean, factor = _standardised(x, range(-len(sizes), 0), eps)
    return [_affine(y, gain, bias), mean, factor]


@rule("rms_norm")
def rms_norm(
    out: Result, x: Tensor, sizes: Sequence[Size], gain: Tensor | None, eps: float | None
) -> Tensor:
    eps = _EPSILONS[floating(x).dtype] if eps is None else eps
    return _over_last("nn.rms_norm", x, sizes, [gain], _eps(eps, 1e-6))


@rule("group_norm")
def group_norm(
    out: Result,
    x: Tensor,
    groups: int,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *_: object,
) -> Tensor:
    if 0 in x.shape:
        return x
    if any(vector and vector.dtype != x.dtype for vector in (gain, bias)):
        x = x.wide()
    order, channels = channels_last(x.rank), x.shape[1]
    vectors = _vector(gain, x.dtype, channels, 1), _vector(bias, x.dtype, channels, 0)
    operands = x.in_order(order), number(groups, "groups"), *vectors, _eps(eps)
    return call("nn.group_norm", x, x.shape, order, *operands)


@rule("native_group_norm")
def native_group_norm(
    out: Results,
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    count: Size,
    channels: Size,
    _: Size,
    groups: int,
    eps: float,
) -> list[Tensor | None]:
    if not out[1].is_used and not out[2].is_used:
        return [group_norm(out[0], x, groups, gain, bias, eps), None, None]
    grouped = x.reshape([count, groups, channels // groups, *x.shape[2:]])
    y, mean, factor = _standardised(grouped, range(2, grouped.rank), eps)
    return [_affine(y.reshape(x.shape), gain, bias, 1), mean, factor]


@rule("_native_batch_norm_legit_no_training")
def fixed_batch_norm(
    out: Results,
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    _: float,
    eps: float,
) -> list[Tensor]:
    """A scale and a shift that depend only on weights, so they join a convolution's epilogue."""
    x = x.wide()
    scale = _affine((variance.cast(x.dtype) + eps).apply("rsqrt($)"), gain, None)
    moved = mean.cast(x.dtype) * scale
    shift = bias.cast(x.dtype) - moved if bias else moved.apply("-$")
    scale.array.hint, shift.array.hint = "scale", "shift"
    return [_affine(x, scale, shift, 1), *(full(r.dtype, r.shape, 0) for r in out[1:3])]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    out: Results, x: Tensor, gain: Tensor | None, bias: Tensor | None, *rest: float
) -> list[Tensor]:
    y, mean, factor = _standardised(x, [0, *range(2, x.rank)], rest[-1])
    return [_affine(y, gain, bias, 1), mean, factor]


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    out: Results,
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor | None]:
    old, channels = (old_mean, old_variance), x.shape[1]
    if not training:
        return [*fixed_batch_norm(out, x, gain, bias, *old, momentum, eps), *old]
    if out[1].is_used or out[2].is_used:
        axes = [0, *range(2, x.rank)]
        count = product(x.shape[axis] for axis in axes)
        mean, centred, variance = moments(x, axes)
        factor = (variance + eps).apply("rsqrt($)")
        latest = mean, variance * count / (count - 1)
        blended = [
            before.cast(mean.dtype) * (1 - momentum) + now.reshape([channels]) * momentum
            for before, now in zip(old, latest, strict=True)
        ]
        return [_affine(centred * factor, gain, bias, 1), mean, factor, *blended]
    order, dtype = channels_last(x.rank), old_mean.dtype
    operands = (
        x.in_order(order),
        _vector(gain, dtype, channels, 1),
        _vector(bias, dtype, channels, 0),
        text("{mean: $, variance: $}", old_mean.array, old_variance.array),
        text("training = true"),
        Option("momentum", spell(momentum), "0.1"),
        _eps(eps),
    )
    both = Term(call_template("nn.batch_norm", operands), *operands)
    y = Tensor(typed(Part(both, 0, 2), x.dtype, operands[0].shape), order)
    stats = Part(both, 1, 2, "stats")
    new = [
        Array(dtype, [channels], f"stop_gradient($.{name})", stats) for name in ("mean", "variance")
    ]
    return [y, None, None, *map(Tensor.of, new)]
