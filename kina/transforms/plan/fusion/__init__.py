"""Fusion, in four parts.

| Module | What it does |
|---|---|
| `rematerialize` | What is cheaply made from something smaller is made where it is read |
| `windows` | A reduction over windows takes its loops in an order that lines up with its readers' |
| `groups`, `stages` | Nests whose rows line up become one kernel, of as few loops as possible |
| `epilogues` | A contraction takes in the elementwise kernel that reads it |
"""

from xdsl.dialects.builtin import ModuleOp

from kina.transforms.costs import CostsByPlacement
from kina.transforms.plan.fusion.epilogues import AttachEpilogue
from kina.transforms.plan.fusion.groups import group_nests
from kina.transforms.plan.fusion.rematerialize import Rematerialize
from kina.transforms.plan.fusion.windows import ReduceWindowsLate
from kina.transforms.plan.rewriting import blocks_in, planned_functions, rewrite_steps


def fuse(module: ModuleOp, costs: CostsByPlacement) -> None:
    rewrite_steps(module, [Rematerialize(), ReduceWindowsLate()])
    for block in [block for function in planned_functions(module) for block in blocks_in(function)]:
        group_nests(block, costs)
    rewrite_steps(module, [AttachEpilogue()])
