"""The pattern that replaces an op by what a rule makes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Any

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import kina as k
from kina.transforms.terms import Term, Terms


@dataclass
class Restate(RewritePattern):
    """`rule` takes an op of that kind and its first operand. It gives None to leave the op."""

    kind: type[k.TensorOp] | UnionType
    rule: Callable[[Any, Term], Term | None]
    placement: k.Placement | None = None
    """The only one to which it applies."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, self.kind):
            return
        x = Terms(op, op.location, rewriter).term(op.operands[0])
        if self.placement in (None, x.type.placement) and (result := self.rule(op, x)):
            rewriter.replace(op, [], [result.value])
