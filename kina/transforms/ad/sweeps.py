"""The sweep over a block in each mode. What it does at each op is up to a table of rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.terms import Term, Terms


class Rule(NamedTuple):
    """How to differentiate one kind of op."""

    forward: Callable[[Any, "ForwardSweep"], None]
    """Gives each active result a tangent. New ops go after the op."""
    reverse: Callable[[Any, "ReverseSweep", Cotangents], None]
    """Takes the cotangents of the results, and adds to those of the operands."""


@dataclass
class Sweep:
    rules: Mapping[type[Operation], Rule]
    emit: Terms
    active: set[SSAValue]
    """The values that need a derivative."""

    def rule(self, op: Operation) -> Rule:
        if type(op) not in self.rules:
            raise PassFailedException(f"{op.name} has no derivative rule")
        return self.rules[type(op)]


@dataclass
class ForwardSweep(Sweep):
    """Follows each op by the ops that compute its tangents."""

    tangents: dict[SSAValue, SSAValue] = field(default_factory=dict[SSAValue, SSAValue])

    def block(self, block: Block) -> None:
        for op, following in pairwise(list(block.ops)):
            if not self.active.isdisjoint(op.results):
                with self.emit.at(following, op.location):
                    self.rule(op).forward(op, self)

    def tangent_or_zeros(self, value: SSAValue) -> SSAValue:
        return self.tangents.get(value) or self.emit.zeros(value)

    def varying(self, op: Operation) -> list[tuple[int, Term]]:
        """The position and the tangent of each active operand."""
        operands = enumerate(op.operands)
        return [(p, self.emit.term(self.tangents[x])) for p, x in operands if x in self.active]


@dataclass
class ReverseSweep(Sweep):
    """Goes from the last op to the first, and hands cotangents from results to operands."""

    undone: dict[SSAValue, SSAValue] = field(default_factory=dict[SSAValue, SSAValue])
    """From a loop's last carry to its first, where the backward loop restores that."""

    def block(self, block: Block, cotangents: Cotangents) -> None:
        """Afterwards `cotangents` holds those of the block's arguments and of what it captures."""
        for op in reversed(list(block.ops)):
            if any(result in cotangents for result in op.results):
                with self.emit.at(self.emit.anchor, op.location):
                    self.rule(op).reverse(op, self, cotangents)

    def new_cotangents(self) -> Cotangents:
        return Cotangents(self.emit, self.active)
