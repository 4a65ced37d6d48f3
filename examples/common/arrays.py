"""Trees of arrays, on the host or on the GPU."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

import kina


def place(tree: Any, placement: str) -> Any:
    """A tree of host arrays as a function that was built for `placement` takes it."""
    return kina.to_device(tree) if placement == "device" else tree


def zeros(tree: Any) -> Any:
    """Arrays for a parameter or a result of a compiled function."""
    if isinstance(tree, kina.TensorType):
        dtype = {"F32": np.float32, "F64": np.float64, "I32": np.int32}[tree.dtype]
        return place(np.zeros(tree.fixed_shape, dtype), tree.placement)
    if hasattr(tree, "keys"):
        return {name: zeros(child) for name, child in tree.items()}
    return tuple(map(zeros, tree))


def leaves(tree: Any) -> Iterator[Any]:
    """In the order of the C interface: depth first, with fields sorted by name."""
    if isinstance(tree, dict):
        tree = tuple(child for _, child in sorted(cast(dict[str, Any], tree).items()))
    if isinstance(tree, tuple):
        for child in cast(tuple[Any, ...], tree):
            yield from leaves(child)
    else:
        yield tree


def all_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in leaves(tree))
