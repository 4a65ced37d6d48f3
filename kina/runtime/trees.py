"""Between trees of tuples and dicts, and the flat lists of their leaves."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from kina.errors import ArgumentError
from kina.runtime.arrays import describe
from kina.signature import spell

_Branch: TypeAlias = tuple[int, slice, list[Any] | None, Any, str]
"""A tuple or a dict: its number, those of its children, its keys if any, itself and its path."""


class Structure:
    """A tree, walked once. After that, flattening and unflattening are plain loops."""

    records: Any = Mapping
    tuples: Any = (tuple, list)

    def __init__(self, tree: Any, path: str = "") -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        """Of each leaf: `path`, then the fields and positions down to it."""
        self.branches: list[_Branch] = []
        self._leaf_numbers: list[int] = []
        self._size = 1
        try:
            self._visit(tree, path, 0)
        except RecursionError:
            raise ArgumentError("a tree holds itself, or is nested too deep") from None

    def _visit(self, node: Any, path: str, number: int) -> None:
        if not isinstance(node, (self.records, self.tuples)):
            self.leaves.append(node)
            self.paths.append(path)
            self._leaf_numbers.append(number)
            return
        keys, first_child = None if isinstance(node, self.tuples) else list(node), self._size
        self._size += len(node)
        self.branches.append((number, slice(first_child, self._size), keys, node, path))
        for index, key in enumerate(keys or range(len(node))):
            self._visit(node[key], f"{path}.{key}" if path else str(key), first_child + index)

    def flatten(self, tree: Any) -> list[Any]:
        """The leaves of another tree, which must have this structure."""
        return self._leaves_below([tree], self.branches) if self.branches else [tree]

    def flatten_children(self, children: Iterable[Any]) -> list[Any]:
        """As `flatten`, given the children of the root, such as the arguments of a call."""
        return self._leaves_below([None, *children], self.branches[1:])

    def _leaves_below(self, nodes: list[Any], branches: list[_Branch]) -> list[Any]:
        for number, _, keys, expected, path in branches:
            node = nodes[number]
            if keys is None:
                if not isinstance(node, self.tuples) or len(node) != len(expected):
                    got = f"one of {len(node)}" if isinstance(node, self.tuples) else describe(node)
                    raise _mismatch(path, f"a tuple of {len(expected)}", expected, f"got {got}")
                nodes += node
                continue
            if type(node) is not dict and not isinstance(node, self.records):
                raise _mismatch(path, "a dict", expected, f"got {describe(node)}")
            if node.keys() != expected.keys():
                raise _mismatch(path, "a dict", expected, _difference(node, expected))
            nodes += [node[key] for key in keys]
        return [nodes[number] for number in self._leaf_numbers]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """A tree of this structure, in plain tuples and dicts."""
        if len(self.branches) == 1:
            keys = self.branches[0][2]
            return tuple(leaves) if keys is None else dict(zip(keys, leaves))  # noqa: B905
        nodes: list[Any] = [None] * self._size
        for index, leaf in enumerate(leaves):
            nodes[self._leaf_numbers[index]] = leaf
        for number, numbers, keys, _, _ in reversed(self.branches):
            children = nodes[numbers]
            nodes[number] = tuple(children) if keys is None else dict(zip(keys, children))  # noqa: B905
        return nodes[0]


def map_leaves(change: Callable[[Any, str], Any], tree: object, path: str = "") -> Any:
    """`tree` as dicts and tuples, with `change(leaf, its path)` in the place of each leaf."""
    structure = Structure(tree, path)
    return structure.unflatten(list(map(change, structure.leaves, structure.paths)))


def _difference(record: Any, expected: Any) -> str:
    missing = [repr(name) for name in expected if name not in record]
    unknown = [repr(key) for key in record if key not in expected]
    faults = [f"lacks {', '.join(missing)}"] if missing else []
    faults += [f"has {', '.join(unknown)} besides"] if unknown else []
    return " and ".join(faults)


def _mismatch(path: str, kind: str, expected: Any, fault: str) -> ArgumentError:
    text = spell(expected)
    brief = text if len(text) <= 200 else f"{text[:200]}..."
    return ArgumentError(f"`{path}` needs {kind} {brief}, but {fault}")
