"""Attention as one op, so that a target can run it without storing the scores.

| Module | Holds |
|---|---|
| `recognise` | the pattern: a product, elementwise work, a softmax and a second product |
| `softmax`, `scores` | the spellings of a softmax, and the region of work on the scores |
| `axes` | how those look through broadcasts, transposes and reshapes |
| `absorb` | the pattern that moves a mask into the region after differentiation |
| `decompose` | the way back to plain ops |

The derivative is in `ad/attention.py`, and what a mask hides is worked out in `plan/masks.py`.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.transforms.attention.absorb import AbsorbInputs
from kina.transforms.attention.decompose import DecomposeAttention
from kina.transforms.attention.recognise import HasKernel, RecogniseAttention
from kina.transforms.simplify.dead_code import remove_dead_code


@dataclass(frozen=True)
class RecogniseAttentionPass(ModulePass):
    """Make one op of a product, elementwise work, a softmax and a second product."""

    name = "kina-recognise-attention"
    has_kernel: HasKernel = lambda _: True
    """What no kernel would run is left as it was written, so that its gradient redoes no work."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _rewrite(op, RecogniseAttention(self.has_kernel), k.MatmulOp)


class AbsorbAttentionInputsPass(ModulePass):
    """Work out attention's masks inside its regions, where the plan can tell what they hide."""

    name = "kina-absorb-attention-inputs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _rewrite(op, AbsorbInputs(), k.ScoredOp)


@dataclass(frozen=True)
class DecomposeAttentionPass(ModulePass):
    """Write attention and its gradient in plain ops."""

    name = "kina-decompose-attention"
    has_kernel: HasKernel = lambda _: False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in [x for x in op.walk() if isinstance(x, k.ScoredOp) and not self.has_kernel(x)]:
            DecomposeAttention().match_and_rewrite(each, PatternRewriter(each))


def _rewrite(module: ModuleOp, pattern: RewritePattern, kind: type[Operation]) -> None:
    """Tries `pattern` on each op of that kind, and removes the ops that it leaves unused."""
    for function in (op for op in module.ops if isinstance(op, FuncOp)):
        changed = False
        for op in [op for op in function.walk() if isinstance(op, kind)]:
            pattern.match_and_rewrite(op, rewriter := PatternRewriter(op))
            changed |= rewriter.has_done_action
        if changed:
            remove_dead_code(function)
