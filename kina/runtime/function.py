"""An exported function, as Python sees it."""

import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arguments import as_argument, as_results, bind
from kina.runtime.arrays import numpy_dtype
from kina.runtime.failures import failure
from kina.runtime.sizes import CallSizes, naming_sizes
from kina.runtime.trees import Structure
from kina.signature import Export, Status, TensorType, Type


class LoadedCode:
    """It never changes, so it is its own copy. It means nothing in another process."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "compiled code cannot be pickled: call `kina.compile` or `kina.load` in each process"
        )


class Function(LoadedCode):
    """Takes an argument for each parameter, by position or name, and optionally `out=`."""

    def __init__(
        self, export: Export, call: Callable[..., int], explain: Callable[[int], str] = lambda _: ""
    ) -> None:
        self._export = export
        self._call, self._explain = call, explain
        self._names, self._count = list(export.parameters), len(export.parameters)
        self._result = export.result
        self._inputs = Structure(export.parameters)
        self._outputs = Structure(export.result, "out")
        self._is_flat = len(self._inputs.branches) == 1
        self._new_results = [(t.shape, numpy_dtype(t.dtype)) for t in self._outputs.leaves]
        self._sizes = CallSizes(export) if export.sizes.sources else None
        self._scalars = [i for i, tensor in enumerate(self._inputs.leaves) if not tensor.shape]
        self.__name__ = export.name
        self.__doc__ = f"{export}\n\nWith `out=`, the results go into the given arrays."

    @property
    def parameters(self) -> dict[str, Type]:
        """The type of each parameter: a `TensorType`, or a tuple or dict of types."""
        return dict(self._export.parameters)

    @property
    def signature(self) -> Export:
        """Its name and types, and what it requires of its run-time sizes."""
        return self._export

    @property
    def result(self) -> Type:
        return self._result

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        # The library checks the leaves itself, so the usual call does next to nothing in Python.
        try:
            if named or len(arguments) != self._count:
                arguments = bind(self._names, arguments, named)
            leaves = arguments if self._is_flat else self._inputs.flatten_children(arguments)
            if self._scalars:
                leaves = self._with_numbers_as_arrays(list(leaves))
            if out is not None:
                results = self._outputs.flatten(out)
            elif self._sizes is None:
                results: list[Any] = []
                for shape, dtype in self._new_results:
                    results.append(np.empty(shape, dtype))
            else:
                results = self._sizes.new_results(leaves)
            if status := self._call(*leaves, *results):
                self._convert_and_call(status, leaves, results)
        except (ArgumentError, RunError, MemoryError) as error:
            raise self._named(error) from None
        if out is not None:
            return out
        if type(self._result) is TensorType:
            return results[0]
        return self._outputs.unflatten(results)

    def __repr__(self) -> str:
        return f"<kina function {self._export}>"

    @property
    def __signature__(self) -> inspect.Signature:
        trees = self._export.parameters
        kind = inspect.Parameter
        # Python has no way to show a name that it cannot spell.
        if (
            any(not name.isidentifier() or keyword.iskeyword(name) for name in trees)
            or "out" in trees
        ):
            return inspect.signature(self.__call__)
        shown = [
            kind(name, kind.POSITIONAL_OR_KEYWORD, annotation=tree) for name, tree in trees.items()
        ]
        out = kind("out", kind.KEYWORD_ONLY, default=None)
        return inspect.Signature([*shown, out], return_annotation=self._result)

    def _with_numbers_as_arrays(self, leaves: list[Any]) -> list[Any]:
        for index in self._scalars:
            if type(leaves[index]) is not np.ndarray:
                needed, name = self._inputs.leaves[index], self._inputs.paths[index]
                leaves[index] = as_argument(leaves[index], needed, name)
        return leaves

    def _convert_and_call(self, status: int, leaves: Sequence[Any], outs: list[Any]) -> None:
        """Follows a call that failed: tries again with ready arrays, or says what is wrong."""
        if status not in (Status.BAD_DESCRIPTOR, Status.OVERLAPPING_RESULTS):
            raise failure(status, self._explain(status))
        types = self._inputs.leaves, self._outputs.leaves
        if self._sizes is None:
            return self._call_converted(leaves, outs, *types)
        sizes = self._sizes.read(leaves)
        with naming_sizes(self._export, sizes):
            self._call_converted(leaves, outs, *([t.at(sizes) for t in each] for each in types))

    def _call_converted(
        self,
        leaves: Sequence[Any],
        outs: list[Any],
        leaf_types: list[TensorType],
        out_types: list[TensorType],
    ) -> None:
        inputs = list(map(as_argument, leaves, leaf_types, self._inputs.paths))
        with as_results(zip(outs, out_types, self._outputs.paths, strict=True)) as ready:
            if status := self._call(*inputs, *ready.values()):
                raise failure(status, self._explain(status))

    def _named(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError):
            error = failure(Status.OUT_OF_MEMORY, str(error))
        error.args = (f"{self.__name__}: {error}",)
        return error
