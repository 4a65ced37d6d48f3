"""An exported function, as Python sees it."""

import inspect
import itertools
import keyword
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from kina.errors import ArgumentError, RunError
from kina.runtime.arrays import Array, as_argument, is_dense, numpy_dtype, view_of
from kina.runtime.failures import failure_text
from kina.runtime.trees import flatten, unflatten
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
        self._count = len(export.parameters)
        self._parameters = export.parameter_leaves
        self._is_flat = all(isinstance(tree, TensorType) for tree in export.parameters.values())
        self._result = export.result
        self._new_results = [(t.shape, numpy_dtype(t.dtype)) for _, t in export.result_leaves]
        self._scalars = [i for i, (_, tensor) in enumerate(self._parameters) if not tensor.shape]
        self.__name__ = export.name
        self.__doc__ = f"{export}\n\nWith `out=`, the results go into the given arrays."

    @property
    def parameters(self) -> dict[str, Type]:
        """The type of each parameter: a `TensorType`, or a tuple or dict of types."""
        return dict(self._export.parameters)

    @property
    def result(self) -> Type:
        return self._result

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        # The library checks the leaves itself, so the usual call does next to nothing in Python.
        try:
            if named or len(arguments) != self._count:
                arguments = in_order(list(self._export.parameters), arguments, named)
            if self._scalars or not self._is_flat:
                arguments = self._leaves_of(arguments)
            results: list[Any] = []
            if out is None:
                for shape, dtype in self._new_results:
                    results.append(np.empty(shape, dtype))
            else:
                flatten(out, self._result, "out", results)
            if status := self._call(*arguments, *results):
                self._convert_and_call(status, arguments, results)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        except MemoryError as error:
            self._fail(Status.OUT_OF_MEMORY, str(error))
        if out is not None:
            return out
        if type(self._result) is TensorType:
            return results[0]
        return unflatten(self._result, iter(results))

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

    def _leaves_of(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        found = list(arguments) if self._is_flat else []
        if not self._is_flat:
            for value, (name, tree) in zip(arguments, self._export.parameters.items(), strict=True):
                flatten(value, tree, name, found)
        for index in self._scalars:
            if type(found[index]) is not np.ndarray:
                name, tensor = self._parameters[index]
                found[index] = as_argument(found[index], tensor, name)
        return tuple(found)

    def _convert_and_call(self, status: int, arguments: Sequence[Any], outs: list[Any]) -> None:
        """Follows a call that failed: tries again with dense arrays, or says what is wrong."""
        if status not in (Status.BAD_DESCRIPTOR, Status.OVERLAPPING_RESULTS):
            self._fail(status)
        inputs = [
            as_argument(value, tensor, name)
            for value, (name, tensor) in zip(arguments, self._parameters, strict=True)
        ]
        views = self._writable_views(outs)
        dense = [
            view.view(dtype) if is_dense(view) else np.empty(shape, dtype)
            for view, (shape, dtype) in zip(views.values(), self._new_results, strict=True)
        ]
        strided = [
            pair for pair in zip(views.values(), dense, strict=True) if not is_dense(pair[0])
        ]
        if strided or status == Status.OVERLAPPING_RESULTS:
            require_disjoint(views)
        if status := self._call(*inputs, *dense):
            require_disjoint(views)
            self._fail(status)
        for view, result in strided:
            view[...] = result

    def _writable_views(self, outs: list[Any]) -> dict[str, Array]:
        views: dict[str, Array] = {}
        for value, (path, tensor) in zip(outs, self._export.result_leaves, strict=True):
            name = "out" + path.removeprefix("result")
            views[name] = writable_view(value, tensor, name)
        return views

    def _fail(self, status: int, cause: str = "") -> NoReturn:
        text = failure_text(status, cause or self._explain(status))
        raise RunError(f"{self.__name__}: {text}", int(status)) from None


def in_order(
    names: list[str], arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments of a call, in the order of the parameters `names`."""
    takes = f"it takes ({', '.join(names)})"
    if len(arguments) > len(names):
        raise ArgumentError(f"got {len(arguments)} arguments, but {takes}")
    rest = names[len(arguments) :]
    for name in named:
        if name not in rest:
            fault = "is given twice" if name in names else "is not a parameter"
            raise ArgumentError(f"`{name}` {fault}; {takes}")
    for name in rest:
        if name not in named:
            hint = ", and goes by position" if name == "out" else ""
            raise ArgumentError(f"`{name}` is missing{hint}; {takes}")
    return (*arguments, *[named[name] for name in rest])


def writable_view(value: object, tensor: TensorType, name: str) -> Array:
    view = view_of(value, tensor, name, may_copy=False)
    if np.isscalar(value) or not view.flags.writeable or (view.size and _overlaps_itself(view)):
        raise ArgumentError(f"`{name}` cannot be written to")
    return view


def _overlaps_itself(view: Array) -> bool:
    """Whether some axis steps by less than the extent of those with shorter steps."""
    extent = view.itemsize
    for step, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and step < extent:
            return True
        extent += step * (size - 1)
    return False


def require_disjoint(views: dict[str, Array]) -> None:
    for first, second in itertools.combinations(views, 2):
        if np.shares_memory(views[first], views[second]):
            raise ArgumentError(f"`{first}` and `{second}` overlap in memory")
