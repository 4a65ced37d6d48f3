"""Gives each sort the memory that `argsort.c` works in."""

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.transforms.plan.rewriting import allocate

_WORDS = 4
"""For each candidate: its key and its position, and as much again to sort them into."""
_TASK_ELEMENTS = 1 << 13
_MOST_TASKS = 64
_MOST_WORK_BYTES = 1 << 26
"""Fewer rows are sorted at once if their candidates would take more than this."""


class SelectSort(RewritePattern):
    """The work has the shape `[tasks, candidates, words]`."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.ArgsortOp) or op.placement is not Placement.HOST or op.work:
            return
        (outer, length, inner), count = op.keys.shape, op.order.shape[1]
        candidates = min(length, 4 * count + 32)
        affordable = _MOST_WORK_BYTES // (8 * _WORDS * candidates)
        tasks = min(outer * inner, op.keys.size // _TASK_ELEMENTS, affordable, _MOST_TASKS)
        op.work = [allocate(op, i64, (max(tasks, 1), candidates, _WORDS), op.order)]
