"""Forward mode through ops with regions: their arguments and results gain tangents."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from kina.transforms.ad.sweeps import ForwardSweep
from kina.transforms.editing import insert_operands, insert_results, terminator


def forward(op: Operation, sweep: ForwardSweep) -> None:
    """The rule of an op whose results are those of one of its regions, which take no arguments."""
    positions, count = active_positions(sweep, op.results), len(op.results)
    for region in op.regions:
        sweep.block(region.block)
        yield_tangents(sweep, region.block, positions, count)
    return_tangents(sweep, op, positions, count)


def active_positions(
    sweep: ForwardSweep, values: Sequence[SSAValue], among: range | None = None
) -> list[int]:
    positions = range(len(values)) if among is None else among
    return [p for p in positions if values[p] in sweep.active]


def pass_tangents(sweep: ForwardSweep, op: Operation, positions: list[int], at: int) -> None:
    """Give `op` the tangents of its operands at `positions`, as more operands from `at` on."""
    with sweep.emit.at(op):
        insert_operands(op, at, [sweep.tangent_or_zeros(op.operands[p]) for p in positions])


def receive_tangents(sweep: ForwardSweep, block: Block, positions: list[int], at: int) -> None:
    for index, argument in enumerate([block.args[p] for p in positions], at):
        sweep.tangents[argument] = block.insert_arg(argument.type, index)


def yield_tangents(sweep: ForwardSweep, block: Block, positions: list[int], at: int) -> None:
    pass_tangents(sweep, terminator(block), positions, at)


def return_tangents(sweep: ForwardSweep, op: Operation, positions: list[int], at: int) -> None:
    primals = [op.results[p] for p in positions]
    added = insert_results(op, at, (primal.type for primal in primals))
    sweep.tangents.update(zip(primals, added, strict=True))
