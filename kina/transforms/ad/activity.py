"""Which values need a derivative."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad.derivatives import FLAT
from kina.transforms.editing import sources


def _can_vary(value: SSAValue) -> bool:
    tensor = k.Tensor.of(value)
    return tensor.dtype.is_float and tensor.size != 0 and not isinstance(value.owner, FLAT)


def _differentiable_sources(value: SSAValue) -> Sequence[SSAValue]:
    if not isinstance(op := value.owner, k.CustomOp):
        return sources(value)
    captured = op.body.block.args[len(op.arguments) :]
    return [*op.arguments, *(op.operands[x.index] for x in captured if x.first_use)]


def active_values(inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> set[SSAValue]:
    """The values on a differentiable path from one of `inputs` to one of `outputs`.

    `inputs` are arguments of a block that no op holds yet, and the search stays inside it.
    """
    if not inputs:
        return set()
    home = inputs[0].owner
    assert isinstance(home, Block)
    inside = set(home.walk())

    users = defaultdict[SSAValue, list[SSAValue]](list)
    useful: set[SSAValue] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value in useful or not _can_vary(value):
            continue
        useful.add(value)
        owner = value.owner
        if (owner.parent_op() if isinstance(owner, Block) else owner) in inside:
            for source in _differentiable_sources(value):
                users[source].append(value)
                pending.append(source)

    active: set[SSAValue] = set()
    pending = [value for value in inputs if value in useful]
    while pending:
        if (value := pending.pop()) not in active:
            active.add(value)
            pending.extend(users[value])
    return active
