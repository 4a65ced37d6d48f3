"""The run-time sizes of a call from Python.

Compiled code reads and checks them itself. Python needs them to make new results, and to say what
is wrong with an argument.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kina.errors import ArgumentError
from kina.runtime.arguments import view_of
from kina.runtime.arrays import Array, as_array, numpy_dtype
from kina.signature import Export, TensorType
from kina.symbolic import Polynomial, evaluate, variables

Values = Mapping[str, int]


def check_sizes(export: Export, values: Values) -> None:
    """Raises what compiled code would, for the first requirement that `values` break."""
    for requirement in export.sizes.checks:
        if evaluate(requirement.margin, values) < 0:
            names = variables([requirement.margin]) or values
            raise ArgumentError(
                " and ".join(f"`{name}` is {values[name]}" for name in names) + requirement.refusal
            )


@contextmanager
def naming_sizes(export: Export, values: Values) -> Generator[None]:
    """Has an error in the block name the sizes. One that breaks a requirement is the real cause."""
    try:
        yield
    except (ArgumentError, MemoryError, ValueError) as error:
        if not values:
            raise
        check_sizes(export, values)
        paths = [path for path, _ in export.parameter_leaves]
        sources = export.sizes.sources.items()
        found = (f"`{name}` is {values[name]} in `{paths[leaf]}`" for name, (leaf, _) in sources)
        kind = MemoryError if isinstance(error, MemoryError) else ArgumentError
        raise kind(f"{error} ({' and '.join(found)})") from None


class CallSizes:
    """Reads the sizes of the calls of one export."""

    def __init__(self, export: Export) -> None:
        self._export, self._parameters = export, export.parameter_leaves
        self._sources = list(export.sizes.sources.values())
        self._results = [(t.shape, numpy_dtype(t.dtype)) for _, t in export.result_leaves]
        self._distinct = {s for shape, _ in self._results for s in shape if type(s) is Polynomial}
        self._last: tuple[list[int], list[tuple[list[int], Any]]] = [], []

    def read(self, leaves: Sequence[Any]) -> dict[str, int]:
        return {
            name: _shape_of(leaves[leaf], *self._parameters[leaf])[axis]
            for name, (leaf, axis) in self._export.sizes.sources.items()
        }

    def new_results(self, leaves: Sequence[Any]) -> list[Array]:
        """If a size is wrong then so are these, and the call refuses to run."""
        try:
            return self._empty([leaves[leaf].shape[axis] for leaf, axis in self._sources])
        except (AttributeError, IndexError, MemoryError, TypeError, ValueError):
            values = self.read(leaves)
        with naming_sizes(self._export, values):
            return self._empty(list(values.values()))

    def _empty(self, sizes: list[int]) -> list[Array]:
        last_sizes, results = self._last
        if sizes != last_sizes:
            values = dict(zip(self._export.sizes.sources, sizes, strict=True))
            known = {size: evaluate(size, values) for size in self._distinct}
            results = [
                ([size if isinstance(size, int) else known[size] for size in shape], dtype)
                for shape, dtype in self._results
            ]
            self._last = sizes, results
        return [np.empty(shape, dtype) for shape, dtype in results]


def _shape_of(value: object, name: str, needed: TensorType) -> tuple[int, ...]:
    array = as_array(value, name)
    if array is None or array.ndim != len(needed.shape):
        array = view_of(value, needed, name)  # which says what is wrong
    return array.shape
