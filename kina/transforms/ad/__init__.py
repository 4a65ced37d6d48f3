"""kina-reverse-ad: replaces each handler by ordinary ops that compute its derivatives.

| Module | Holds |
|---|---|
| `sweeps`, `rules` | the sweep over a block in each mode, and what it does at each op |
| `derivatives` | the derivative of each elementwise op, which serves both modes |
| `linear` | the transpose of each linear op |
| `forward`, `reverse` | the rules of the ops without regions |
| `loops`, `branches`, `regions` | the rules of the ops with regions |
| `residuals` | what the forward pass of a loop or a branch saves |
| `activity` | which values need a derivative at all |
| `cotangents` | sums of cotangents |

Derivatives are made of `kina` ops, so an outer handler differentiates them like any others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from kina.dialects import kina as k
from kina.transforms.ad.activity import active_values
from kina.transforms.ad.rules import RULES
from kina.transforms.ad.sweeps import ForwardSweep, ReverseSweep
from kina.transforms.destructure import EraseDestructure
from kina.transforms.editing import apply_patterns, copy_body, terminator
from kina.transforms.inline import CallGraph, InlineCall
from kina.transforms.simplify.control import loop_patterns
from kina.transforms.simplify.dead_code import remove_dead_code
from kina.transforms.terms import Terms

Values = Sequence[SSAValue]


def _nonzero_seeds(values: Values, op: k.HandleOp) -> list[tuple[SSAValue, SSAValue]]:
    return [pair for pair in zip(values, op.seeds, strict=True) if k.number_of(pair[1]) != 0]


def _used(values: Values, derivatives: Values) -> list[SSAValue]:
    return [v for v, result in zip(values, derivatives, strict=True) if result.first_use]


def _gradients(op: k.HandleOp, body: Block, outputs: Values, emit: Terms) -> list[SSAValue]:
    seeds = _nonzero_seeds(outputs, op)
    wanted = _used(body.args, op.results[len(op.results) - len(body.args) :])
    sweep = ReverseSweep(RULES, emit, active_values(wanted, [output for output, _ in seeds]))
    cotangents = sweep.new_cotangents()
    for output, seed in seeds:
        cotangents.add(output, emit.term(seed))
    sweep.block(body, cotangents)
    return [cotangents.take_or_zeros(argument).value for argument in body.args]


def _tangents(op: k.HandleOp, body: Block, outputs: Values, emit: Terms) -> list[SSAValue]:
    seeds = _nonzero_seeds(body.args, op)
    wanted = _used(outputs, op.results[len(op.results) - len(outputs) :])
    sweep = ForwardSweep(RULES, emit, active_values([argument for argument, _ in seeds], wanted))
    sweep.tangents.update(seeds)
    sweep.block(body)
    return [sweep.tangent_or_zeros(output) for output in outputs]


@dataclass
class ExpandHandler(RewritePattern):
    """Puts a copy of the callee, and its derivative, in place of a handler."""

    graph: CallGraph

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.HandleOp, rewriter: PatternRewriter, /) -> None:
        # Each varying argument gets a value of its own, since one value may be passed twice, or
        # be captured as well.
        arguments = list(op.arguments)
        varying = [arguments[position] for position in op.wrt.data]
        body = Block(arg_types=[value.type for value in varying])
        for position, argument in zip(op.wrt.data, body.args, strict=True):
            arguments[position] = argument
        body.add_ops(copy_body(self.graph.callee(op), arguments))
        # With invariants hoisted, no loop saves a value that is the same on every iteration.
        loops = loop_patterns(differentiated=True)
        apply_patterns(Region(body), [InlineCall(self.graph), EraseDestructure(), *loops])

        end = terminator(body)
        outputs = [value for value in end.operands if k.Tensor.of(value).dtype.is_float]
        differentiate = _gradients if isinstance(op, k.HandleReverseOp) else _tangents
        end.operands = [*end.operands, *differentiate(op, body, outputs, Terms(end, op.location))]

        rewriter.inline_block(body, InsertPoint.before(op), varying)
        rewriter.replace(op, [], list(end.operands))
        rewriter.erase(end)


@dataclass(frozen=True)
class ReverseADPass(ModulePass):
    """Expands every `kina.handle_reverse` and `kina.handle_forward`, innermost first."""

    name = "kina-reverse-ad"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = CallGraph(op)
        walker = PatternRewriteWalker(ExpandHandler(graph), apply_recursively=False)
        for function in graph.callees_first:
            if walker.rewrite_region(function.body):
                remove_dead_code(function)
