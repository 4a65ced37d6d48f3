"""Between tuples and dicts, and the flat list of their leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from kina.errors import ArgumentError
from kina.runtime.arrays import describe
from kina.signature import TensorType, Type, spell


def _walk(tree: Any, path: str) -> Iterator[tuple[str, Any, Sequence[Any] | None]]:
    """Each node before its children, with its path, and its keys unless it is a leaf."""
    if isinstance(tree, Mapping):
        keys = list(cast(Mapping[Any, Any], tree))
    else:
        keys = range(len(cast(Any, tree))) if isinstance(tree, tuple | list) else None
    yield path, tree, keys
    for key in keys or ():
        yield from _walk(tree[key], f"{path}.{key}" if path else str(key))


class Structure:
    def __init__(self, tree: Any, path: str = "") -> None:
        self._nodes = list(_walk(tree, path))
        self.leaves = [node for _, node, keys in self._nodes if keys is None]


def flatten(value: Any, tree: Type, path: str, found: list[Any]) -> None:
    """Appends the leaves of `value`, which must have the structure of `tree`, to `found`."""
    if isinstance(tree, TensorType):
        found.append(value)
        return
    if isinstance(tree, dict):
        _check_record(value, tree, path)
        parts = tree.items()
    else:
        _check_tuple(value, tree, path)
        parts = enumerate(tree)
    for key, child in parts:
        if type(child) is TensorType:
            found.append(value[key])
        else:
            flatten(value[key], child, f"{path}.{key}", found)


def unflatten(tree: Type, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, TensorType):
        return next(leaves)
    if isinstance(tree, dict):
        return {name: unflatten(child, leaves) for name, child in tree.items()}
    return tuple([unflatten(child, leaves) for child in tree])


def map_leaves(change: Callable[[Any, str], Any], tree: object, path: str) -> Any:
    """`tree` as dicts and tuples, with `change(leaf, its path)` in the place of each leaf."""
    if isinstance(tree, Mapping):
        fields = cast(Mapping[object, object], tree).items()
        return {key: map_leaves(change, child, f"{path}.{key}") for key, child in fields}
    if isinstance(tree, tuple | list):
        parts = enumerate(cast(Sequence[object], tree))
        return tuple(map_leaves(change, child, f"{path}.{key}") for key, child in parts)
    return change(tree, path)


def _check_record(value: object, tree: dict[str, Type], path: str) -> None:
    if value.__class__ is not dict and not isinstance(value, Mapping):
        raise ArgumentError(f"`{path}` needs a dict {_brief(tree)}, but got {describe(value)}")
    keys = cast(Mapping[object, object], value).keys()
    if keys == tree.keys():
        return
    missing = [repr(name) for name in tree if name not in keys]
    unknown = [repr(key) for key in keys if key not in tree]
    faults = [f"lacks {', '.join(missing)}"] if missing else []
    faults += [f"has {', '.join(unknown)} besides"] if unknown else []
    raise ArgumentError(f"`{path}` needs a dict {_brief(tree)}, but {' and '.join(faults)}")


def _check_tuple(value: object, tree: tuple[Type, ...], path: str) -> None:
    if not isinstance(value, tuple | list):
        got = describe(value)
    elif (count := len(cast(Sequence[object], value))) != len(tree):
        got = f"one of {count}"
    else:
        return
    raise ArgumentError(f"`{path}` needs a tuple of {len(tree)} {_brief(tree)}, but got {got}")


def _brief(tree: Type) -> str:
    text = spell(tree)
    return text if len(text) <= 200 else f"{text[:200]}..."
