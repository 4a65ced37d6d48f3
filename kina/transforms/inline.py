"""kina-inline: replaces every call by the body of its function."""

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.utils.exceptions import PassFailedException

from kina.dialects import kina as k
from kina.dialects.kina.module import is_in_library, is_public
from kina.transforms.editing import apply_patterns, copy_body, reachable


class CallGraph:
    """The functions of a module, and which of them each one calls or handles."""

    def __init__(self, module: ModuleOp):
        self._named = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
        uses = {function: list(self.callees(function)) for function in self._named.values()}
        try:
            self.callees_first = list(TopologicalSorter(uses).static_order())
        except CycleError as error:
            raise PassFailedException(f"@{error.args[1][0].sym_name.data} calls itself") from None

    def callee(self, op: CallOp | k.HandleOp) -> FuncOp:
        name = op.callee.root_reference.data
        if name not in self._named or self._named[name].is_declaration:
            raise PassFailedException(f"@{name} has no body")
        return self._named[name]

    def callees(self, root: Operation) -> Iterator[FuncOp]:
        return (self.callee(op) for op in root.walk() if isinstance(op, CallOp | k.HandleOp))

    def under_handlers(self) -> set[FuncOp]:
        """The functions that are differentiated."""
        ops = (op for function in self.callees_first for op in function.walk())
        handled = (self.callee(op) for op in ops if isinstance(op, k.HandleOp))
        return set(reachable(handled, self.callees))

    def reached_from(self, root: FuncOp) -> list[FuncOp]:
        """`root`, and each function that a call of it may run."""
        reached = [root]
        for function in reached:  # it grows as callees are met
            reached += [x for x in dict.fromkeys(self.callees(function)) if x not in reached]
        return reached


@dataclass
class InlineCall(RewritePattern):
    graph: CallGraph

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallOp, rewriter: PatternRewriter, /) -> None:
        *body, end = copy_body(self.graph.callee(op), op.operands)
        results = list(end.operands)
        end.erase()
        # A profile or a trapped NaN should name the user's line, and not one inside a library.
        function = self.graph.callee(op)
        if is_in_library(function.location, op.location):
            for inner in (inner for outer in body for inner in outer.walk()):
                inner.location = op.location
        rewriter.replace(op, body, results)


class InlinePass(ModulePass):
    """Inlines every `func.call`, and drops the private functions that no handler names."""

    name = "kina-inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = CallGraph(op)
        unused = set(graph.callees_first)
        # Working down from the exports copies each op once, however deep the calls go.
        for function in reachable(filter(is_public, graph.callees_first), graph.callees):
            apply_patterns(function.body, [InlineCall(graph)])
            unused.remove(function)
        for function in unused:
            op.body.block.erase_op(function)
