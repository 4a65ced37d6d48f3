"""A run of lets under construction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kina.frontend import typed
from kina.frontend.typed import Var, Vars

# A handler's expansion has the function itself and about twice as much again.
_HANDLER_GROWTH = 3


class Statement(NamedTuple):
    names: Vars
    rhs: typed.Computation
    uses: Vars
    """Its operands, and what its regions take from around them."""
    size: int
    """The number of ops that it becomes when every call is inlined."""


@dataclass
class Block:
    statements: list[Statement] = field(default_factory=list[Statement])
    size: int = 0

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.size += statement.size

    def term(self, results: Vars) -> typed.Term:
        term: typed.Term = typed.Result(results)
        result_type = [var.type for var in results]
        for names, rhs, _, _ in reversed(self.statements):
            if len(names) == 1 and not isinstance(rhs, typed.Components):
                term = typed.Let(names[0], rhs, term)
            else:
                term = typed.LetTuple(names, rhs, term, result_type)
        return term

    def free_vars(self, results: Vars) -> set[Var]:
        """The tensors that the statements and `results` use, and that no statement defines."""
        used = {var for statement in self.statements for var in statement.uses}.union(results)
        return used.difference(self.defined())

    def defined(self) -> Iterator[Var]:
        return (var for statement in self.statements for var in statement.names)


class Region(NamedTuple):
    parameters: Vars
    block: Block
    results: Vars


def inlined_size(rhs: typed.Computation) -> int:
    """What `rhs` adds to the size of its function, apart from its regions."""
    if isinstance(rhs, typed.Handle):
        return 1 + _HANDLER_GROWTH * rhs.callee.inlined_size
    return 1 + rhs.callee.inlined_size if isinstance(rhs, typed.Call) else 1
