"""Merges the nests of one kernel into as few loops as their dependences allow."""

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import arithmetic
from kina.transforms.plan.rewriting import erase


def _assign_stages(nests: Sequence[NestOp]) -> list[list[NestOp]]:
    """Puts each nest in the last loop that comes before its readers and has its shape.

    Late is better than early: a value that is made where it is used needs no temporary.
    """
    stages: list[list[NestOp]] = []  # last first
    stage_of: dict[Operation, int] = {}
    for nest in reversed(nests):
        write, latest = nest.writes[0], 0
        for use in write.buffer.uses:
            if (stage := stage_of.get(use.operation)) is not None:
                reader = cast(NestOp, use.operation)
                in_step = reader.views[use.index] == write and reader.role(use.index) == "inputs"
                latest = max(latest, stage if in_step and not nest.reduces else stage + 1)
        fitting = (n for n in range(latest, len(stages)) if stages[n][0].shape == nest.shape)
        stage_of[nest] = next(fitting, len(stages))
        if stage_of[nest] == len(stages):
            stages.append([])
        stages[stage_of[nest]].append(nest)
    return [stage[::-1] for stage in reversed(stages)]


def _merge(nests: Sequence[NestOp]) -> NestOp:
    """One nest with the bodies of all. It does not write what only they read."""
    if len(nests) == 1:
        nests[0].detach()
        return nests[0]
    body, members = Block(), set(nests)
    inputs: list[View] = []
    elements: dict[View, SSAValue] = {}
    tables: dict[View, SSAValue] = {}
    writes: list[tuple[View, str, SSAValue]] = []
    unused: list[Operation] = []
    for nest in nests:
        own_inputs, own_tables, (write,) = nest.groups
        arguments = iter(nest.body.block.args)
        for view, argument in zip(own_inputs, arguments, strict=False):
            if view not in elements:
                elements[view] = body.insert_arg(argument.type, len(inputs))
                inputs.append(view)
            argument.replace_all_uses_with(elements[view])
        for view, argument in zip(own_tables, arguments, strict=True):
            if view not in tables:
                tables[view] = body.insert_arg(argument.type, len(body.args))
            argument.replace_all_uses_with(tables[view])
        elements[write] = nest.yielded[0]
        for op in arithmetic(nest.body.block):
            op.detach()
            body.add_op(op)
        users = {use.operation for use in write.buffer.uses}
        if len(users) > 1 and users <= members:
            unused.append(cast(Operation, write.buffer.owner))
        else:
            writes.append((write, nest.combiner_names[0], elements[write]))
    outputs, combiners, values = zip(*writes, strict=True)
    body.add_op(plan.YieldOp(*values))
    merged = NestOp.of(inputs, outputs, body, combiners, list(tables))
    merged.location = nests[-1].location
    for op in (*nests, *unused):
        erase(op)
    return merged


def merge_stages(nests: Sequence[NestOp], outer: int) -> plan.KernelOp:
    """A kernel that takes the place of `nests`, each of which has one write."""
    location = nests[-1].location
    stages = [_merge(stage) for stage in _assign_stages(nests)]
    temporaries: list[Operation] = []
    for view in (view for stage in stages for view in stage.writes):
        users = {use.operation for use in view.buffer.uses}
        if len(users) > 1 and users.issubset(stages):
            temporaries.append(cast(Operation, view.buffer.owner))
            temporaries[-1].detach()
    kernel = plan.KernelOp([*temporaries, *stages], outer)
    kernel.location = location
    return kernel
