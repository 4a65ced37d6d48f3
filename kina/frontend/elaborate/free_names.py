"""Which names a syntax node takes from its surroundings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kina.frontend.syntax import tree as s


class _Scoping(NamedTuple):
    """Brings names into scope (+1) or takes them out (-1)."""

    names: Iterable[s.Name]
    change: int


_Visit = s.Node | _Scoping | None


def free_names(root: s.Node) -> tuple[str, ...]:
    """In order of first use. A method's name counts, though a field may turn out to supply it."""
    free: dict[str, None] = {}
    bound = Counter[str]()
    pending: list[_Visit] = [root]
    while pending:
        visit = pending.pop()
        if isinstance(visit, s.Name):
            if not bound[visit.text]:
                free[visit.text] = None
        elif isinstance(visit, _Scoping):
            for name in visit.names:
                bound[name.text] += visit.change
        elif visit is not None:
            pending += reversed(_visits(visit))
    return tuple(free)


def _visits(node: s.Node) -> Sequence[_Visit]:
    match node:
        case s.Function():
            binders = [(p, list(s.bound_names(p.pattern))) for p in node.parameters]
            return _in_turn([(None, node.generics), *binders], node.result, node.body)
        case s.Alias():
            return _in_turn([(None, node.generics)], node.type)
        case s.Chain():
            return _in_turn([(step, list(s.bound_names(step))) for step in node.steps], node.body)
        case s.Parameter():
            return node.type, node.default
        case s.Let():
            return node.type, node.value
        case s.Handle():
            return node.call, *(node.seeds or ())
        case s.Member(left=child) | s.FieldType(type=child):
            return (child,)
        case s.Field(value=child) | s.Argument(value=child):
            return (child,)
        case s.Import():
            return ()
        case _:
            return s.children(node)


def _in_turn(
    binders: Sequence[tuple[s.Node | None, Sequence[s.Name]]], *inside: s.Node | None
) -> list[_Visit]:
    """Each binder sees the names of those before it, and `inside` sees them all."""
    entering = [visit for node, names in binders for visit in (node, _Scoping(names, +1))]
    return [*entering, *inside, *(_Scoping(names, -1) for _, names in binders)]
