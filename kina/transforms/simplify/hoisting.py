"""Moves work that is the same on every iteration out of its loop."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from kina.dialects import kina as k
from kina.symbolic import less, typical
from kina.transforms.editing import (
    CHEAP_OPS,
    FREE_OPS,
    bytes_of,
    copy_op,
    makes_halves,
    may_print,
    operands_within,
)
from kina.transforms.simplify.dead_code import has_effect

_LONGEST_CHEAP_CHAIN = 16
"""More elementwise ops in a row than this are not cheap, whatever they are."""
_SMALL = 8
"""A part of a widened value is hoisted if it has this many times fewer elements."""


@dataclass
class HoistInvariants(RewritePattern):
    """Work that is the same on every iteration runs once, before the loop.

    A value that is larger than what it is cheaply made from, such as a widened or dequantised
    weight, stays in the loop. There it is computed by the kernel that reads it, and never stored.
    """

    differentiated: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.ScanOp | k.WhileOp, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, k.ScanOp) and op.length.data == 0:
            return
        invariant = self._invariant_ops(op)
        hoisted = set(invariant) - _staying(invariant)
        copied = _with_inputs(hoisted, invariant)
        copies: dict[SSAValue, SSAValue] = {}
        for inner in invariant:
            if inner in copied:
                copy = rewriter.insert(copy_op(inner, copies), InsertPoint.before(op))
                if inner in hoisted:
                    rewriter.replace(inner, [], copy.results)

    def _invariant_ops(self, loop: k.ScanOp | k.WhileOp) -> list[Operation]:
        invariant: list[Operation] = []
        varying = set[SSAValue](loop.body.block.args)
        for op in list(loop.body.block.ops)[:-1]:
            if varying.isdisjoint(operands_within(op)) and self._may_leave(op, loop):
                invariant.append(op)
            else:
                varying.update(op.results)
        return invariant

    def _may_leave(self, op: Operation, loop: k.ScanOp | k.WhileOp) -> bool:
        # A custom gradient, such as a clipped one, is applied on each iteration and not to the sum.
        if self.differentiated and (makes_halves(op) or _holds(op, k.CustomVjpOp)):
            return False
        if not has_effect(op) and not _holds(op, k.WhileOp):
            return True
        # What could fail or never end must not run before a print, or where the loop takes no step.
        return isinstance(loop, k.ScanOp) and less(0, loop.length.data) and not may_print(loop)


def _holds(op: Operation, kind: type[Operation]) -> bool:
    return any(isinstance(inner, kind) for inner in op.walk())


class _Recipe(NamedTuple):
    """How a value is cheaply made."""

    origins: frozenset[SSAValue]
    chain: int


def _recipes(invariant: list[Operation]) -> dict[SSAValue, _Recipe]:
    recipes: dict[SSAValue, _Recipe] = {}
    for op in invariant:
        if isinstance(op, CHEAP_OPS):
            parts = [recipes.get(x) or _Recipe(frozenset({x}), 0) for x in op.operands]
            chain = max((part.chain for part in parts), default=0) + (not isinstance(op, FREE_OPS))
            if chain <= _LONGEST_CHEAP_CHAIN:
                recipes[op.result] = _Recipe(frozenset(x for p in parts for x in p.origins), chain)
    return recipes


def _staying(invariant: list[Operation]) -> set[Operation]:
    """The ops that are better left in the loop: free ones, and those that widen a value."""
    recipes = _recipes(invariant)
    staying: set[Operation] = set()
    # For each part of a widened value, the elements of the whole.
    wholes: dict[SSAValue, int] = {}
    for value in reversed(recipes):
        op, size, whole = value.owner, typical(k.Tensor.of(value).size), wholes.get(value, 0)
        assert isinstance(op, Operation)
        if not isinstance(op, FREE_OPS):
            if size > 1 and bytes_of([value]) > bytes_of(recipes[value].origins):
                whole = max(whole, size)
            elif not 0 < whole < size * _SMALL:
                continue
        staying.add(op)
        wholes.update((x, max(wholes.get(x, 0), whole)) for x in op.operands)
    return staying


def _with_inputs(ops: set[Operation], invariant: list[Operation]) -> set[Operation | Block]:
    """`ops`, and the ops that they are computed from."""
    needed = set[Operation | Block](ops)
    for op in reversed(invariant):
        if op in needed:
            needed.update(operand.owner for operand in operands_within(op))
    return needed
