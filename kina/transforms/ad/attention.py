"""The rules of attention. A first reverse derivative is one op; any other decomposes it."""

from dataclasses import replace

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import kina as k
from kina.dialects.kina.attention import FIRST_INPUT
from kina.transforms.ad.activity import active_values
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.derivatives import FLAT
from kina.transforms.ad.masks import COUNT
from kina.transforms.ad.sweeps import ForwardSweep, ReverseSweep, Sweep
from kina.transforms.attention.decompose import decomposition, on_all_scores, score_arguments
from kina.transforms.editing import block_of, inverse_permutation, terminator
from kina.transforms.terms import Term, Terms


def _decomposed(op: k.ScoredOp, sweep: Sweep) -> tuple[Block, list[SSAValue]]:
    """A block of plain ops that give the results of `op`, with their activity noted."""
    block = Block([end := k.YieldOp()])
    results = decomposition(op, Terms(end, op.location))
    for new in block.ops:
        if not isinstance(new, FLAT) and not sweep.active.isdisjoint(new.operands):
            sweep.active.update(x for x in new.results if k.Tensor.of(x).dtype.is_float)
    return block, results


def _supersede(op: k.ScoredOp, block: Block, results: list[SSAValue]) -> None:
    """`op` stays, as dead code, since the rule of a loop around it may still hold its results."""
    block.erase_op(terminator(block))
    Rewriter.inline_block(block, InsertPoint.before(op))
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)


def forward_decomposed(op: k.ScoredOp, sweep: ForwardSweep) -> None:
    block, results = _decomposed(op, sweep)
    sweep.block(block)
    with sweep.emit.at(terminator(block)):
        for old, new in zip(op.results, results, strict=True):
            if old in sweep.active:
                sweep.tangents[old] = sweep.tangents[new] = sweep.tangent_or_zeros(new)
                sweep.active.add(new)
    _supersede(op, block, results)


def reverse_decomposed(op: k.ScoredOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    block, results = _decomposed(op, sweep)
    for old, new in zip(op.results, results, strict=True):
        if (cotangent := cotangents.take(old)) is not None:
            cotangents.add(new, cotangent)
    sweep.block(block, cotangents)
    _supersede(op, block, results)


def _pullback(op: k.AttentionOp, sweep: ReverseSweep) -> tuple[Block, dict[int, Term | None]]:
    """The second region of the gradient, and the mask of each input that it differentiates."""
    region = op.scores.clone()
    block = region.detach_block(region.block)
    product, inputs, end = block.args[0], block.args[FIRST_INPUT:], terminator(block)
    varying = [x for x, outside in zip(inputs, op.inputs, strict=True) if outside in sweep.active]
    active = active_values([product, *varying], end.operands)
    inner = replace(sweep, emit=Terms(end, op.location), active=active)
    cotangents = inner.new_cotangents()
    cotangents.add(
        end.operands[0], inner.emit.term(block.insert_arg(product.type, len(block.args)))
    )
    inner.block(block, cotangents)
    wrt = {
        position: _input_mask(op, position, block, cotangents.mask(x), sweep.emit)
        for position, x in enumerate(inputs)
        if x in active
    }
    wanted = (product, *(inputs[position] for position in wrt))
    end.operands = [cotangents.take_or_zeros(x, k.Tensor.of(product)).value for x in wanted]
    for unused in list(block.ops)[-2::-1]:
        if not unused.results[0].first_use:
            block.erase_op(unused)
    return block, wrt


def _input_mask(
    op: k.AttentionOp, position: int, pullback: Block, mask: Term | None, emit: Terms
) -> Term | None:
    """The mask of an input's cotangent, from the `mask` that `pullback` computes for one score."""
    if mask is None:
        return None
    terminator(pullback).operands = [mask.value]
    product, *others = score_arguments(op, emit)
    (scores,) = on_all_scores(pullback, [product, *others, product])  # no mask reads a cotangent
    return scores.cast(COUNT).summed_to(k.Tensor.of(op.inputs[position]).with_dtype(COUNT))


def _as_stored(x: Term) -> Term:
    """`x` again, as a view of what it is rearranged into, so that a loop saves only that.

    The heads of attention's result are usually merged for a product, which saves them anyway.
    """
    view = x.value.get_user_of_unique_use()
    if not isinstance(view, k.ReshapeOp | k.TransposeOp) or view.parent is not block_of(x.value):
        return x
    stored = _as_stored(x.emit.term(view.result))
    if isinstance(view, k.ReshapeOp):
        return stored.reshape(x.type.shape)
    return stored.transpose(inverse_permutation(view))


def reverse_attention(op: k.AttentionOp, sweep: ReverseSweep, cotangents: Cotangents) -> None:
    if op.peak in cotangents or op.total in cotangents:  # only a gradient reads them
        reverse_decomposed(op, sweep, cotangents)
        return
    pullback, wrt = _pullback(op, sweep)
    result, cotangent = _as_stored(sweep.emit.term(op.result)), cotangents.take_or_zeros(op.result)
    gradient = k.AttentionGradientOp(op, result.value, cotangent.value, pullback, list(wrt))
    sweep.emit.insert(gradient)
    operands = (op.q, op.k, op.v, *(op.inputs[position] for position in wrt))
    masks = (None, None, None, *wrt.values())
    for operand, part, mask in zip(operands, gradient.results, masks, strict=True):
        cotangents.add(operand, sweep.emit.term(part).summed_to(k.Tensor.of(operand)), mask)
