"""Trees of inputs, results and changed buffers, as tuples and records."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from kina.names import spellable
from kina.torch.graph import Scope
from kina.torch.terms import Part, Term, named_operands, slots, text, tupled
from kina.torch.weights import Path, Tree


def rebuilt(spec: Any, leaves: Iterator[Term | None]) -> Term | None:
    """A tree of PyTorch's in tuples and records, without what is None."""
    if spec.is_leaf():
        return next(leaves)
    children = [rebuilt(child, leaves) for child in spec.children()]
    keys = _keys(spec)
    found = {i: child for i, child in enumerate(children) if child}
    if not found or keys is None:
        return tupled([*found.values()]) if found else None
    fields = spellable(keys)
    return text(f"{{{', '.join(f'{fields[keys[i]]}: $' for i in found)}}}", *found.values())


def _keys(spec: Any) -> list[str] | None:
    """Those of a dict or a dataclass, which a node's context is or holds."""
    context: Any = spec.context
    options: list[object] = (
        [context, *cast(list[Any], context)] if isinstance(context, list) else []
    )
    for keys in options:
        names = cast(list[object], keys) if isinstance(keys, list) else []
        if len(names) == spec.num_children and not any(isinstance(key, list) for key in names):
            return [str(key) for key in names]
    return None


def accessors(spec: Any, whole: Term, is_tensor: Sequence[bool]) -> list[Term | None]:
    """The inverse of `rebuilt`."""
    if spec.is_leaf():
        return [whole if is_tensor[0] else None]
    flags = iter(is_tensor)
    children = [
        (child, [next(flags) for _ in range(child.num_leaves)]) for child in spec.children()
    ]
    keys, present = _keys(spec), [i for i, (_, own) in enumerate(children) if any(own)]
    shared, found = Term("$", whole), list[Term | None]()
    for i, (child, own) in enumerate(children):
        part = whole
        if keys is not None:
            part = text(f"$.{spellable(keys)[keys[i]]}", whole)
        elif i in present and len(present) > 1:
            part = Part(shared, present.index(i), len(present))
        found += accessors(child, part, own)
    return found


def changed_tree(
    tree: Tree, changes: Mapping[Path, Term], scopes: dict[Term, Scope], path: Path = ()
) -> Term:
    """Adds each subtree to `scopes` at the end of its module, so that the module gives it whole."""
    below = {name: term for name, term in changes.items() if name[: len(path)] == path}
    if not below or path in below:
        return below.get(path) or tree.at(path)
    kind = tree.kind(path)
    keys = {name[len(path)] for name in below} if kind == "record" else tree.children[path]
    paths = [(*path, key) for key in sorted(keys, key=lambda key: (len(key), key))]
    children = [changed_tree(tree, below, scopes, each) for each in paths]
    if kind == "record":
        kept = [tree.at(path)] * (keys != tree.children[path])
        fields = ["..$"] * len(kept) + [f"{tree.field(each)}: $" for each in paths]
        term = Term(f"{{{', '.join(fields)}}}", *kept, *children, hint="changed")
    else:
        template = "stacked([{}])" if kind == "stack" else "({})"
        term = Term(template.format(slots(len(children))), *children, hint="changed")
    entries, read = list(scopes.items()), set(named_operands(term))
    positions = [i for i, (each, _) in enumerate(entries) if each in read] or [len(entries) - 1]
    scope = (
        tuple(
            itertools.takewhile(lambda m: m.path == path[: len(m.path)], entries[positions[0]][1])
        )
        if entries
        else ()
    )
    end = positions[0]
    while end < positions[-1] or (
        end + 1 < len(entries) and entries[end + 1][1][: len(scope)] == scope
    ):
        end += 1
        while entries[end][1][: len(scope)] != scope:
            scope = scope[:-1]
    scopes.clear()
    scopes.update([*entries[: end + 1], (term, scope), *entries[end + 1 :]])
    return term
