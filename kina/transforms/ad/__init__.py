"""kina-reverse-ad: replaces each handler by ordinary ops that compute its derivatives.

| Module | Holds |
|---|---|
| `handlers` | the expansion of one handler |
| `sweeps`, `rules` | the sweep over a block in each mode, and what it does at each op |
| `derivatives` | the derivative of each elementwise op, which serves both modes |
| `linear` | the transpose of each linear op |
| `forward`, `reverse` | the rules of the ops without regions |
| `regions`, `loops`, `branches`, `checkpoints` | the rules of the ops with regions |
| `attention` | the rules of attention and of its gradient |
| `residuals` | what the forward pass of a loop or a branch saves |
| `overwrites`, `undo` | saving only what a step overwrites, and writing it back |
| `custom`, `linearity` | the rules that a program gives, and whether one can be transposed |
| `activity` | which values need a derivative at all |
| `cotangents`, `sums`, `captures` | cotangents, their sums, and how they leave a region |
| `masks` | what keeps the elements that a `where` did not select out of a gradient |

Derivatives are made of `kina` ops, so an outer handler or `map` transforms them like any others.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.transforms.ad.handlers import expand_handler
from kina.transforms.ad.linearity import nonlinear_op
from kina.transforms.batching import expand_map
from kina.transforms.destructure import EraseDestructure
from kina.transforms.editing import apply_patterns, inline_region
from kina.transforms.inline import CallGraph, InlineCall
from kina.transforms.simplify.dead_code import remove_dead_code
from kina.transforms.size_limits import require_computable


class ReverseADPass(ModulePass):
    """Expands every handler and `kina.map`, innermost first, and then drops the custom rules."""

    name = "kina-reverse-ad"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = CallGraph(op)
        differentiated = graph.under_handlers()
        # Not xDSL's walker, which would wrap a program's error in a dump of the module.
        for function in graph.callees_first:
            _expand_transformations(function, graph, function in differentiated)
        for function in graph.callees_first:
            _inline_marked_regions(function)


def _expand_transformations(function: FuncOp, graph: CallGraph, differentiated: bool) -> None:
    found = [op for op in function.walk(region_first=True) if isinstance(op, k.HandleOp | k.MapOp)]
    for op in found:
        if isinstance(op, k.HandleOp):
            expand_handler(op, graph)
        else:
            apply_patterns(op.body, [InlineCall(graph), EraseDestructure()])
            expand_map(op, differentiated, _results_with_nonlinear_rules(op))
    if found:
        remove_dead_code(function)
        require_computable(function)


def _results_with_nonlinear_rules(op: k.MapOp) -> list[SSAValue]:
    """A rule such as clipping must see each row's cotangent, and not their sum."""
    return [
        result
        for inner in op.walk()
        if isinstance(inner, k.CustomVjpOp)
        and nonlinear_op(inner.rule.block, inner.rule.block.args[len(inner.results) :])
        for result in inner.results
    ]


def _inline_marked_regions(function: FuncOp) -> None:
    """With no derivative left to take, a checkpoint or a custom function is just its body."""
    for op in list(function.walk(region_first=True)):
        if isinstance(op, k.CustomOp) or (isinstance(op, k.CheckpointOp) and op.recomputes is None):
            Rewriter.replace_op(op, [], inline_region(op.body.block, op, op.operands))
