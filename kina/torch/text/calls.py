"""The terms of a model, grouped by the calls of modules that made them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kina.torch.graph import Module, Scope
from kina.torch.terms import Term
from kina.torch.weights import Path, Tree


@dataclass(eq=False)
class ModuleCall:
    module: Module
    items: "list[Term | ModuleCall]"

    def terms(self) -> list[Term]:
        return [t for x in self.items for t in ([x] if isinstance(x, Term) else x.terms())]


def row_of(path: Path, trees: Sequence[Tree]) -> int | None:
    """Which of several equal layers a module is, if their weights are stacked."""
    holders = [tree for tree in trees if path and path[:-1] in tree.children]
    is_row = all(
        path in tree and tree.kind(path[:-1]) == "stack" and len(tree.children[path[:-1]]) > 1
        for tree in holders
    )
    return int(path[-1]) if holders and is_row else None


def grouped(scopes: Mapping[Term, Scope], trees: Sequence[Tree]) -> ModuleCall:
    root = ModuleCall(Module("", (), ""), [])
    for term, scope in scopes.items():
        call = root
        for module in scope:
            last = call.items[-1] if call.items else None
            if not isinstance(last, ModuleCall) or last.module != module:
                last = ModuleCall(module, [])
                call.items.append(last)
            call = last
        call.items.append(term)
    _tidy(root, trees)
    return root


def _tidy(call: ModuleCall, trees: Sequence[Tree]) -> None:
    """A module that is a single op, or only calls another, is not worth a function."""
    items: list[Term | ModuleCall] = []
    for item in call.items:
        if isinstance(item, ModuleCall):
            _tidy(item, trees)
            if len(item.items) == 1 and row_of(item.module.path, trees) is None:
                item = item.items[0]
        items.append(item)
    call.items = _with_loop_bodies(items, trees)


def _with_loop_bodies(
    items: list[Term | ModuleCall], trees: Sequence[Tree]
) -> list[Term | ModuleCall]:
    """In `for layer in layers: x = relu(layer(x))`, what follows each layer joins it."""
    rows = [
        (position, item.module)
        for position, item in enumerate(items)
        if isinstance(item, ModuleCall) and row_of(item.module.path, trees) is not None
    ]
    gaps = {b - a for (a, _), (b, _) in itertools.pairwise(rows)}
    if len(gaps) != 1 or gaps == {1} or len({module.path[:-1] for _, module in rows}) != 1:
        return items
    (gap,), first = gaps, rows[0][0]
    if rows[-1][0] + gap > len(items):  # nothing follows the last
        rows.pop()
    bodies = [ModuleCall(module._replace(kind="Step"), items[i : i + gap]) for i, module in rows]
    return [*items[:first], *bodies, *items[rows[-1][0] + gap :]]
