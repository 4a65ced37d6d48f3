"""Replaces math ops with calls to Kina's own definitions of them.

On a processor with no fused multiply-add, a function that depends on one calls libm for each lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects import func, math, vector
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from kina.codegen.math import FUNCTIONS, MathFunction
from kina.dialects.builder import Builder, define, element_type, lanes_of


class SplitFma(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: math.FmaOp, rewriter: PatternRewriter, /) -> None:
        e = Builder(rewriter.insert)
        rewriter.replace(op, [], [e("addf", e("mulf", op.a, op.b), op.c)])


@dataclass
class CallMathFunction(RewritePattern):
    has_fma: bool
    functions: dict[str, func.FuncOp] = field(default_factory=dict[str, func.FuncOp])

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if function := FUNCTIONS.get(op.name):
            type = op.results[0].type
            callee = self._callee(function, type, len(op.operands))
            rewriter.replace(op, func.CallOp(callee, op.operands, [type]))

    def _callee(self, function: MathFunction, type: Attribute, arity: int) -> str:
        name = f"{function.name}_{element_type(type)}x{lanes_of(type) or 1}"

        def body(e: Builder, xs: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if self.has_fma or element_type(type) in function.without_fma:
                return [function.emit(e, xs)]
            return self._call_libm(e, function, xs)

        if name not in self.functions:
            self.functions[name] = definition = define(name, [type] * arity, body)
            if not self.has_fma:
                PatternRewriteWalker(SplitFma()).rewrite_region(definition.body)
        return name

    def _call_libm(
        self, e: Builder, function: MathFunction, xs: Sequence[SSAValue]
    ) -> Sequence[SSAValue]:
        element, lanes = element_type(xs[0].type), lanes_of(xs[0].type)
        name = function.name + ("f" if element == f32 else "")
        self.functions.setdefault(name, func.FuncOp.external(name, [element] * len(xs), [element]))

        def one_lane(e: Builder, lane: SSAValue, done: Sequence[SSAValue]) -> list[SSAValue]:
            operands = [e.add(vector.ExtractOp(x, [lane], element)).result for x in xs]
            (result,) = e.call(name, operands, [element])
            return [e.add(vector.InsertOp(result, done[0], [lane])).result]

        return e.call(name, xs, [element]) if lanes is None else e.loop(lanes, one_lane, xs[:1])


@dataclass(frozen=True)
class ExpandMathPass(ModulePass):
    """Give math functions their definitions. `fma` says whether the target has that instruction."""

    name = "kina-expand-math"
    fma: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = CallMathFunction(self.fma)
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)
        op.body.block.add_ops(pattern.functions.values())
