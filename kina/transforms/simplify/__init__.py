"""kina-simplify: removes work without changing a bit of any result."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from kina.transforms.editing import apply_patterns
from kina.transforms.inline import CallGraph
from kina.transforms.simplify import checks, control, elementwise, sorting, unpacking, views
from kina.transforms.simplify.dead_code import remove_dead_code
from kina.transforms.simplify.duplicates import merge_duplicates
from kina.transforms.simplify.seeds import keeping_computed_seeds


class SimplifyPass(ModulePass):
    """Folds, hoists, merges and deletes ops, and moves index checks to the front."""

    name = "kina-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = CallGraph(op)
        reached = graph.under_handlers()
        for function in graph.callees_first:
            if function.is_declaration:
                continue
            with keeping_computed_seeds(function):
                _simplify(function, differentiated=function in reached)


def _simplify(function: FuncOp, differentiated: bool) -> None:
    patterns = [*elementwise.patterns(differentiated), *control.patterns(differentiated)]
    shapes = *views.PATTERNS, *sorting.PATTERNS, *unpacking.PATTERNS
    apply_patterns(function.body, (*shapes, *patterns, *checks.PATTERNS))
    merge_duplicates(function.body.block, differentiated)
    remove_dead_code(function)
    checks.move_checks_early(function.body.block)
