"""Replaces math ops with calls: to Kina's own F32 functions, or else to libm for each lane."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects import func, vector
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from kina.codegen.math.f32 import F32_FUNCTIONS, F32Math
from kina.codegen.math.f32_in_f64 import WIDE_FUNCTIONS
from kina.dialects.builder import Builder, define, element_type, lanes_of

LIBM = {
    f"math.{name}": name for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
} | {"math.powf": "pow", "arith.remf": "fmod"}


def f32_function(e: Builder, op_name: str, xs: Sequence[SSAValue], has_fma: bool) -> SSAValue:
    """Kina's own definition of a math op."""
    if method := F32_FUNCTIONS.get(op_name):
        return method(F32Math(e, has_fma), *xs)
    return WIDE_FUNCTIONS[op_name](e, *xs)


@dataclass
class CallMathFunction(RewritePattern):
    has_fma: bool
    functions: dict[str, func.FuncOp] = field(default_factory=dict[str, func.FuncOp])

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if op.name in LIBM:
            type = op.results[0].type
            callee = self._function(op.name, type, len(op.operands))
            rewriter.replace(op, func.CallOp(callee, op.operands, [type]))

    def _function(self, op_name: str, type: Attribute, arity: int) -> str:
        element, lanes = element_type(type), lanes_of(type)
        is_wide = self.has_fma and op_name in WIDE_FUNCTIONS and op_name != "arith.remf"
        own = element == f32 and (is_wide or op_name in F32_FUNCTIONS)
        if not own and lanes is None:
            name = LIBM[op_name] + ("f" if element == f32 else "")
            self.functions.setdefault(name, func.FuncOp.external(name, [type] * arity, [type]))
            return name

        def body(e: Builder, xs: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if own:
                return [f32_function(e, op_name, xs, self.has_fma)]
            scalar = self._function(op_name, element, arity)

            def one_lane(e: Builder, lane: SSAValue, done: Sequence[SSAValue]) -> list[SSAValue]:
                operands = [e.add(vector.ExtractOp(x, [lane], element)).result for x in xs]
                (result,) = e.call(scalar, operands, [element])
                return [e.add(vector.InsertOp(result, done[0], [lane])).result]

            return e.loop(lanes or 1, one_lane, xs[:1])

        name = f"{LIBM[op_name]}_{element}x{lanes or 1}"
        if name not in self.functions:
            self.functions[name] = define(name, [type] * arity, body)
        return name


@dataclass(frozen=True)
class ExpandMathPass(ModulePass):
    """Give math functions their definitions. `fma` says whether the target has that instruction."""

    name = "kina-expand-math"
    fma: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = CallMathFunction(self.fma)
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)
        op.body.block.add_ops(pattern.functions.values())
