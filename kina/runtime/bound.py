"""Exports that take a handle in place of some of their parameters."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from kina.errors import ArgumentError
from kina.runtime.arguments import bind
from kina.runtime.arrays import aligned_empty, as_array, numpy_dtype
from kina.runtime.cuda.arrays import DeviceArray, copy_on_device
from kina.runtime.function import Function, LoadedCode
from kina.runtime.sizes import CallSizes
from kina.signature import Export, TensorType, spell

Handle = tuple[Any, ...]

_COMPARED_BYTES = 1 << 22


def _new_leaf(tensor: TensorType) -> Any:
    if tensor.placement == "device":
        return DeviceArray(tensor)
    return aligned_empty(tensor.fixed_shape, numpy_dtype(tensor.dtype))


def own_copy(leaf: Any, name: str) -> Any:
    """Of a tensor on either side, or of a number."""
    if (copy := copy_on_device(leaf, name)) is not None:
        return copy
    if (array := as_array(leaf, name)) is None:
        return leaf
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _are_equal(a: Any, b: Any) -> bool:
    """Bit for bit. Most that differ do so in their first page."""
    if not a.__class__ is b.__class__ is np.ndarray or (a.dtype, a.size) != (b.dtype, b.size):
        return False
    first, second = (x.reshape(-1).view(np.uint8) for x in (a, b))
    ends = [0, *range(4096, first.size, _COMPARED_BYTES), first.size]
    return all(np.array_equal(first[i:j], second[i:j]) for i, j in pairwise(ends))


def shared_with(handle: Handle, others: Sequence[Any]) -> Handle:
    """`handle`, in which one of `others` stands for each tensor that it equals."""
    return tuple(
        next((x.reshape(leaf.shape) for x in others if _are_equal(x, leaf)), leaf)
        for leaf in handle
    )


def signature_of(preparer: Export, export: Export) -> str:
    """As `f.bind(bound parameters)(the others) -> result`."""
    bound = ", ".join(f"{name}: {spell(tree)}" for name, tree in preparer.parameters.items())
    _, *rest = export.parameters.items()
    return str(export._replace(name=f"{export.name}.bind({bound})", parameters=dict(rest)))


class Bindable(Function):
    """An export of `kinac --bind`. Its own parameters are the bound ones."""

    def __init__(self, prepare: Function, run: Function, release: Callable[[], None]) -> None:
        super().__init__(prepare.signature, prepare)
        self._prepare, self.run, self._release = prepare, run, release
        self.__doc__ = signature_of(prepare.signature, run.signature)
        self.__name__ = prepare.__name__ = run.__name__

    def new_handle(self, arguments: Iterable[Any]) -> Handle:
        export, arguments = self._prepare.signature, tuple(arguments)
        try:
            leaves = self._inputs.flatten_children(arguments)
            sizes = CallSizes(export).read(leaves)
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        handle = tuple(_new_leaf(tensor.at(sizes)) for _, tensor in export.result_leaves)
        try:
            return self._prepare(*arguments, out=handle)
        finally:
            self._release()  # no later call needs a workspace as large as the weights

    def bind(self, /, *arguments: Any, **named: Any) -> "BoundFunction":
        """A function of the remaining parameters. It keeps a copy of what it needs of these."""
        arguments = _in_order(self.__name__, self._names, arguments, named)
        return BoundFunction(self.run, self.new_handle(arguments))

    def __call__(self, /, *arguments: Any, **named: Any) -> NoReturn:
        names = ", ".join(self._names)
        raise ArgumentError(f"{self.__name__}: it was built with `--bind`: call `.bind({names})`")

    def __repr__(self) -> str:
        return f"<kina function {self.__doc__}>"


class BoundFunction(LoadedCode):
    """Takes an argument for each remaining parameter, and optionally `out=`."""

    def __init__(self, run: Function, handle: Handle) -> None:
        self._run, self._handle = run, handle
        _, *self._names = run.parameters
        self.__name__ = run.__name__

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        if named or len(arguments) != len(self._names):
            arguments = _in_order(self.__name__, self._names, arguments, named)
        return self._run(self._handle, *arguments, out=out)

    def __repr__(self) -> str:
        return f"<kina function {self.__name__}({', '.join(self._names)}), bound>"


def _in_order(
    function: str, names: list[str], arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    try:
        return bind(names, arguments, named)
    except ArgumentError as error:
        raise ArgumentError(f"{function}: {error}") from None
