"""Finds the leaves of a tree quickly, since a small model's step on a GPU takes microseconds."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import call, itemgetter
from typing import Any, NamedTuple

from kina.signature import TensorType, Type

_Getter = Callable[[Any], Sequence[Any]]


def _getter(keys: Sequence[Any]) -> _Getter:
    return itemgetter(*keys) if len(keys) > 1 else lambda value: [value[key] for key in keys]


class _Level(NamedTuple):
    """The tuples and dicts at one depth."""

    select: _Getter
    """Picks them from the nodes that have been found so far."""
    kinds: list[type]
    sizes: list[int]
    children: list[_Getter]


class LeafReader:
    """As `flatten`, but it takes a whole level of the tree at once, in Python's own C code."""

    def __init__(self, tree: Type):
        nodes: list[tuple[tuple[int, ...], Type]] = [((), tree)]
        self._levels: list[_Level] = []
        seen = 0
        while parents := [
            n for n in range(seen, len(nodes)) if type(nodes[n][1]) is not TensorType
        ]:
            level, seen = _Level(_getter(parents), [], [], []), len(nodes)
            for path, parent in (nodes[n] for n in parents):
                assert not isinstance(parent, TensorType)
                fields = dict(parent.items() if isinstance(parent, dict) else enumerate(parent))
                level.kinds.append(type(parent))
                level.sizes.append(len(parent))
                level.children.append(_getter(list(fields)))
                nodes += [((*path, n), child) for n, child in enumerate(fields.values())]
            self._levels.append(level)
        leaves = (n for n, (_, node) in enumerate(nodes) if isinstance(node, TensorType))
        self._leaves = _getter(sorted(leaves, key=lambda n: nodes[n][0]))

    def read(self, value: object) -> list[Any]:
        """Raises `LookupError` unless it is of plain tuples and dicts of the right structure."""
        nodes = [value]
        for select, kinds, sizes, children in self._levels:
            parents = select(nodes)
            if list(map(type, parents)) != kinds or list(map(len, parents)) != sizes:
                raise LookupError
            nodes += chain.from_iterable(map(call, children, parents))
        return list(self._leaves(nodes))
