"""Moves the making of an input, such as a mask, into the regions that read it.

Recognition sees one function at a time. A mask that a differentiated function captures is only a
parameter there, and shows what it is made of once the handler has been expanded.
"""

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.dialects.kina.attention import FIRST_INPUT
from kina.symbolic import product
from kina.transforms.attention.axes import Digit, Indexed, Role, batch_axes, common_batch, whole
from kina.transforms.attention.scores import ScoreRegion, smallest
from kina.transforms.editing import copy_op
from kina.transforms.terms import Terms


class AbsorbInputs(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScoredOp, rewriter: PatternRewriter, /) -> None:
        for position in reversed(range(len(op.inputs))):
            differentiated = isinstance(op, k.AttentionGradientOp) and position in op.wrt.data
            if not differentiated and _absorb(op, position):
                rewriter.notify_op_modified(op)


def _absorb(op: k.ScoredOp, position: int) -> bool:
    *heads, t, n = op.score_type.shape
    axes = (*batch_axes(tuple(heads)), whole(Role.QUERY, t), whole(Role.KEY, n))
    old = op.inputs[position]
    kept = (
        axis if size != 1 else () for axis, size in zip(axes, k.Tensor.of(old).shape, strict=True)
    )
    input = Indexed(old, tuple(kept))
    region, all_heads = ScoreRegion(input, op.score_type), Indexed(op.q, axes[:-2])
    if input.behind_views() in region.inputs:
        return False
    if common_batch([all_heads, *region.inputs], product(heads)) != all_heads.digits:
        return False

    emit = Terms(op, op.location)
    digits = [axis[0] if axis else Digit(Role.FEATURE, 1) for axis in axes]
    added = [smallest(x, emit).arranged(digits, emit).value for x in region.inputs]
    at = len(op.operands) - len(op.inputs) + position
    op.operands = [*op.operands[:at], *added, *op.operands[at + 1 :]]
    for own in op.regions:
        _substitute(own.block, FIRST_INPUT + position, region.block)
    if isinstance(op, k.AttentionGradientOp):
        op.wrt = k.IntsAttr(tuple(p + (len(added) - 1) * (p > position) for p in op.wrt.data))
    return True


def _substitute(block: Block, index: int, maker: Block) -> None:
    """Replaces an argument of `block` by the inputs of `maker`, and by what that makes of them."""
    old, first = block.args[index], block.first_op
    assert first is not None
    types = enumerate(maker.arg_types[FIRST_INPUT:], index)
    arguments = [*block.args[:FIRST_INPUT], *(block.insert_arg(type, at) for at, type in types)]
    copies = dict[SSAValue, SSAValue](zip(maker.args, arguments, strict=True))
    emit = Terms(first, first.location)
    for op in list(maker.ops)[:-1]:
        emit.insert(copy_op(op, copies))
    made = emit.term(copies[k.yielded(maker)[0]]).cast(k.Tensor.of(old).dtype)
    old.replace_all_uses_with(made.value)
    block.erase_arg(old)
