"""kina-destructure: a destructuring `let` only renames values, so it leaves no op behind."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina.dialects import kina as k
from kina.transforms.editing import apply_patterns


class EraseDestructure(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.DestructureOp, rewriter: PatternRewriter, /) -> None:
        rewriter.replace(op, [], list(op.operands))


class DestructurePass(ModulePass):
    """Replaces each name that `kina.destructure` binds by the value in its position."""

    name = "kina-destructure"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op.body, [EraseDestructure()])
