"""The reverse derivative of a checkpoint."""

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.transforms.ad.captures import Captures
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.sweeps import ReverseSweep
from kina.transforms.editing import erase_prints, terminator


def reverse_checkpoint(op: k.CheckpointOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    """One region runs a copy of the body, and then goes backward through that copy."""
    seeds = [outer.take_seed(result) for result in op.results]
    copies: dict[SSAValue, SSAValue] = {}
    body = op.clone(copies).body.detach_block(0)
    erase_prints(body)
    sweep.active.update([copy for value, copy in copies.items() if value in sweep.active])

    inner, end = sweep.new_cotangents(), terminator(body)
    with sweep.emit.at(end):
        inner.add_seeds(end.operands, seeds)
        sweep.block(body, inner)
    captures = Captures(outer, [inner])
    with sweep.emit.at(end):
        end.operands = captures.outputs(inner, inner.take_unrounded)

    backward = k.CheckpointOp(body, recomputes=True)
    sweep.emit.insert(backward)
    captures.receive(map(sweep.emit.term, backward.results))
