"""Finds which parameter and result a caller may pass as one buffer, to update it in place.

Also finds the index checks that come too late to leave such a buffer as it was.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, BlockArgument, Operation

from kina.dialects import plan
from kina.dialects.kina import IntsAttr
from kina.transforms.plan.memory.hazards import ProgramOrder, accesses
from kina.transforms.plan.rewriting import enclosing_loops, parameter_count

TIMES_ATTRIBUTE = "plan.leaf_times"
"""When each parameter is last read, and each result first written. Earlier may share with later."""
SHAREABLE_ATTRIBUTE = "plan.shareable"
"""Parameter, result, parameter, result...: pairs that may share, whatever their times."""

_NEAREST = 8
"""A parameter is tried with this many earlier and later results, since all would be quadratic."""


def _candidates(
    parameters: Sequence[BlockArgument], results: Sequence[BlockArgument], times: Sequence[int]
) -> Iterator[tuple[BlockArgument, BlockArgument]]:
    """Of one type. Beside those near in time, trees of one structure pair their leaves in order."""
    by_time = sorted(results, key=lambda result: times[result.index])
    for number, parameter in enumerate(parameters):
        at = bisect.bisect(by_time, times[parameter.index], key=lambda r: times[r.index])
        near = (
            by_time
            if len(results) <= 4 * _NEAREST
            else by_time[max(at - _NEAREST, 0) : at + _NEAREST]
        )
        from_the_end = number - len(parameters) + len(results)
        aligned = (results[n] for n in (number, from_the_end) if 0 <= n < len(results))
        yield from ((parameter, result) for result in {*near, *aligned})


def find_sharing(function: func.FuncOp, order: ProgramOrder) -> None:
    block = function.body.block
    count = parameter_count(function)
    uses = [accesses(leaf) for leaf in block.args]
    lives = [order.lifetime(each, block) if each else range(0) for each in uses]
    times = [life.stop - 1 for life in lives[:count]] + [life.start for life in lives[count:]]

    by_type = defaultdict[Attribute, tuple[list[BlockArgument], ...]](lambda: ([], []))
    for leaf in block.args:
        by_type[leaf.type][leaf.index >= count].append(leaf)
    pairs = sorted(
        (parameter.index, result.index - count)
        for parameters, results in by_type.values()
        for parameter, result in _candidates(parameters, results, times)
        if times[parameter.index] < times[result.index]
        or not order.any_clobbers(uses[result.index], uses[parameter.index], block)
    )
    function.attributes[SHAREABLE_ATTRIBUTE] = IntsAttr(tuple(n for pair in pairs for n in pair))
    function.attributes[TIMES_ATTRIBUTE] = IntsAttr(tuple(times))
    writes = (use for each in uses[count:] for use in each if use.is_write)
    _mark_late_checks(order, min((_earliest(use.op, order) for use in writes), default=math.inf))


def _earliest(op: Operation, order: ProgramOrder) -> int:
    """In a loop, `op` runs before the next iteration of all the loop's ops."""
    return min(order.start[each] for each in (op, *enclosing_loops(op)))


def _mark_late_checks(order: ProgramOrder, first_write: float) -> None:
    for op, time in order.start.items():
        if isinstance(op, plan.CheckIndexOp) and time > first_write:
            op.after_results = UnitAttr()
