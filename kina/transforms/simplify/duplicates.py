"""Common subexpression elimination."""

from collections import ChainMap
from collections.abc import Hashable

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.editing import FREE_OPS, makes_halves


def merge_duplicates(
    block: Block, differentiated: bool, around: ChainMap[Hashable, SSAValue] | None = None
) -> None:
    """Replace each op that repeats an earlier one, of this block or of those `around` it."""
    shared = ChainMap[Hashable, SSAValue]() if around is None else around.new_child()
    private: dict[Hashable, SSAValue] = {}
    for op in block.ops:
        # A checkpoint keeps what it captures in memory, and a custom function may capture nothing.
        is_apart = isinstance(op, k.CheckpointOp | k.CustomOp)
        for region in op.regions:
            merge_duplicates(region.block, differentiated, None if is_apart else shared)
        if not isinstance(op, k.TensorOp | k.CheckIndexOp) or (differentiated and makes_halves(op)):
            continue
        result = op.results[0]
        key = (op.name, k.Tensor.of(result), *op.operands, *op.properties.values())
        first = (private if isinstance(op, FREE_OPS) else shared).setdefault(key, result)
        if first is not result:
            result.replace_all_uses_with(first)
            block.erase_op(op)
