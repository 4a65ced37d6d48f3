"""Attention, kept whole so that Kina runs it as one step."""

import math

from kina.torch.arrays import Array, typed
from kina.torch.rules.creation import dropped
from kina.torch.rules.table import Result, Results, require, rule
from kina.torch.sizes import Shape, fixed, number, spell
from kina.torch.tensors import Tensor, call, common_shape, iota, where
from kina.torch.terms import Option, Part, Term, text


def _unrepeated(x: Tensor) -> Tensor:
    """Heads that were repeated for a group of queries, since `nn.attention` shares them itself."""
    repeated = x.in_order().before("reshape")
    shared = repeated.before("broadcast")
    if shared is repeated or len(shared.shape) != x.rank + 1 or shared.shape[-3] != 1:
        return x
    shape = shared.shape[:-3] + shared.shape[-2:]
    is_same = shape[:-3] == x.shape[:-3] and shape[-2:] == x.shape[-2:]
    is_only_repeated = shape == repeated.shape[:-3] + repeated.shape[-2:]
    return Tensor.of(shared).reshape(shape) if is_same and is_only_repeated else x


def _heads(x: Tensor, batch: Shape, groups: Tensor) -> Tensor:
    """`[..batch, heads, t, d]`, with the heads of `groups` if it has only one."""
    x = x.with_rank(len(batch) + 3)
    heads = groups.with_rank(x.rank).shape[-3] if x.shape[-3] == 1 else x.shape[-3]
    return x.broadcast([*batch, heads, *x.shape[-2:]])


def _earlier(q: Tensor, k: Tensor) -> Tensor:
    """PyTorch puts the first query at the first key, and Kina the last at the last."""
    return iota(k.shape[-2]) <= iota(q.shape[-2]).along(0, 2)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    shape, keys = [*q.shape[:-1], k.shape[-2]], _for_each_head(k, q).wide()
    swapped = keys.in_order([*range(q.rank - 2), q.rank - 1, q.rank - 2])
    scores = call("matmul", keys, shape, range(q.rank), q.wide().in_order(), swapped)
    scores = scores * (1 / math.sqrt(fixed(q.shape[-1], "width")) if scale is None else scale)
    if mask and mask.dtype != "Bool":
        scores = scores + mask.cast(scores.dtype)
    elif mask:
        scores = where(mask, scores, -math.inf)
    return where(_earlier(q, k), scores, -math.inf) if causal else scores


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    *batch, groups, length, width = x.shape
    grouped = x.reshape([*batch, groups, 1, length, width])
    repeated = grouped.broadcast([*batch, groups, q.shape[-3] // groups, length, width])
    return repeated.reshape([*batch, q.shape[-3], length, width])


def _unbroadcast(mask: Tensor) -> Array:
    return mask.in_order().before("broadcast")


@rule("scaled_dot_product_attention")
def attention(
    out: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    *_: object,
) -> Tensor:
    batch = common_shape([x.shape[:-3] for x in (q, k, v)])
    q, k, v = _heads(_heads(q, batch, k), batch, v), _heads(k, batch, v), _heads(v, batch, k)
    shape, order = [*q.shape[:-1], v.shape[-1]], range(q.rank)
    if rate > 0:
        weights = _scores(q, k, mask, causal, scale).apply("safe_softmax($, -1)").cast(q.dtype)
        operands = dropped(weights, rate).in_order(), _for_each_head(v, q).in_order()
        return call("matmul", q, shape, order, *operands)
    require(k.shape[-3] == v.shape[-3], "whose keys and values have different numbers of heads")
    if _unrepeated(k).shape[-3] == _unrepeated(v).shape[-3]:
        k, v = _unrepeated(k), _unrepeated(v)
    masks = [mask] if mask and mask.array.fill != (mask.dtype == "Bool") else []
    if causal and q.shape[-2] != k.shape[-2]:
        require(not masks or masks[0].dtype != "Bool", "with a mask and `is_causal`")
        causal, masks = False, [*masks, _earlier(q, k)]
    operands = [x.in_order() for x in (q, k, v)]
    for array, name in zip(operands, ("query", "keys", "values"), strict=True):
        array.hint = array.hint or name
    operands += [
        text("mask = $", _unbroadcast(x))
        if x.dtype == "Bool"
        else text("bias = $", _unbroadcast(x.cast(q.wide().dtype) if x.dtype != q.dtype else x))
        for x in masks
    ]
    width = q.shape[-1]
    is_usual = scale is None or (
        isinstance(width, int) and math.isclose(scale**2 * width, 1) and scale > 0
    )
    if not is_usual:
        operands.append(text("scale = $", number(scale or 0, "scale")))
    return call(
        "nn.attention", q, shape, order, *operands, Option("causal", spell(causal), "false")
    )


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    out: Results,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: float,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor | None]:
    y = attention(out[0], q, k, v, mask, rate, causal, scale)
    if not out[1].is_used:
        return [y, None]
    totals = _scores(q, k, mask, causal, scale).reduce("nn.logsumexp", [-1])
    return [y, where(totals.equals(-math.inf), 0, totals)]


@rule("kina.attention_backward.default")
def attention_backward(
    out: Results,
    cotangent: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    require(not causal or q.shape[-2] == k.shape[-2], "that is causal, and not square")
    factor = 1 / math.sqrt(fixed(q.shape[-1], "width")) if scale is None else scale
    bias = _unbroadcast(mask) if mask else number(0)
    operands = *(x.in_order() for x in (q, k, v, cotangent)), bias, number(causal), number(factor)
    gradients = Term("attention_gradients($, $, $, $, $, $, $)", *operands)
    parts = [Part(gradients, index, 3) for index in range(3)]
    return [Tensor.of(typed(p, r.dtype, r.shape)) for p, r in zip(parts, out, strict=True)]
