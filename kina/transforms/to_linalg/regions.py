"""The lowering of `kina.while` and `kina.checkpoint`, whose regions move over as they are."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Region, SSAValue
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.dialects.kina import Tensor
from kina.transforms.editing import inline_region, terminator
from kina.transforms.to_linalg import scalars
from kina.transforms.to_linalg.builder import LinalgBuilder, lowered


def lower_checkpoint(b: LinalgBuilder, op: k.CheckpointOp) -> Sequence[SSAValue]:
    """No later pass merges equal ops, so the recomputation needs no fence around it any more."""
    return inline_region(op.body.block, op)


def lower_while(b: LinalgBuilder, op: k.WhileOp) -> Sequence[SSAValue]:
    types = [lowered(Tensor.of(result)) for result in op.results]
    before, after = blocks = [region.detach_block(0) for region in op.regions]
    (goes_on,) = k.yielded(before)
    # The regions are lowered first, so the condition may have either form of its type by now.
    on_device = Tensor(k.DType.Bool, (), k.Placement.DEVICE)
    is_on_device = goes_on.type in (on_device.ir, lowered(on_device))
    type = on_device if is_on_device else Tensor(k.DType.Bool, ())

    before.erase_op(terminator(before))
    test = LinalgBuilder(op, before.add_op)
    condition = scalars.widen(test, test.element(goes_on, type), k.DType.Bool)
    test.add(scf.ConditionOp(condition, *before.args))
    Rewriter.replace_op(terminator(after), scf.YieldOp(*k.yielded(after)))
    for block in blocks:
        for argument, new_type in zip(block.args, types, strict=True):
            Rewriter.replace_value_with_new_type(argument, new_type)
    return b.add(scf.WhileOp(op.inputs, types, Region(before), Region(after))).results
