"""What an argument must be, and the way from what a caller has to that.

A leaf must have its parameter's `TensorType`, which `require_type` alone compares, whatever library
made it. Compiled code takes an array as it is if `is_ready` holds. `support/python.c` makes that
test itself, from the same types and flags, and Python converts or refuses only what fails it.
"""

import itertools
import math
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from kina.errors import ArgumentError
from kina.runtime.arrays import Array, as_array, describe, is_dense, numpy_dtype
from kina.signature import ELEMENTS, TensorType
from kina.symbolic import Size

# The least magnitude that rounds to infinity.
_OVERFLOWS = {
    "F16": 2.0**16 - 2.0**4,
    "BF16": 2.0**128 - 2.0**119,
    "F32": 2.0**128 - 2.0**103,
    "F64": math.inf,
}


def bind(names: list[str], arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a call, in the order of the parameters `names`."""
    rest = names[len(arguments) :]
    if len(arguments) <= len(names) and named.keys() == set(rest):  # `inspect` is slow
        return (*arguments, *[named[name] for name in rest])
    # The underscore lets a parameter have a name that Python reserves, such as `lambda`.
    signature = Signature([Parameter(f"_{n}", Parameter.POSITIONAL_OR_KEYWORD) for n in names])
    try:
        return signature.bind(*arguments, **{f"_{name}": named[name] for name in named}).args
    except TypeError as error:
        fault = str(error).replace("'_", "'")
        hint = ", where `out` goes by position" if "out" in rest else ""
        raise ArgumentError(f"{fault}; it takes ({', '.join(names)}){hint}") from None


def mismatch(name: str, needed: TensorType, got: str) -> ArgumentError:
    return ArgumentError(f"`{name}` needs {needed}, but got {got}")


def require_type(
    value: object,
    found: tuple[str, str, tuple[Size, ...]],
    needed: TensorType,
    name: str,
    fixes: tuple[str, str] = ("", ""),
) -> None:
    """`found` has the placement, NumPy's dtype name and the shape. `fixes` mend the first two."""
    wanted = needed.placement, ELEMENTS[needed.dtype].numpy_name, needed.shape
    if found != wanted:
        fix = next(f for f, a, b in zip((*fixes, ""), found, wanted, strict=True) if a != b)
        raise mismatch(name, needed, describe(value) + fix.format(dtype=wanted[1]))


def is_ready(value: Any, needed: TensorType, flags: int) -> bool:
    return (
        value.__class__ is np.ndarray
        and value.dtype is numpy_dtype(needed.dtype)
        and value.shape == needed.shape
        and value.flags.num & flags == flags
    )


def is_number(value: object) -> bool:
    """NumPy's float64 is a kind of Python float, but it has a dtype, which must be kept."""
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def require_kind(number: float, needed: TensorType, name: str) -> None:
    """A bool fits only Bool, an int any other dtype, and a float only a floating one."""
    is_fraction = isinstance(number, float) and needed.dtype not in _OVERFLOWS
    if is_fraction or isinstance(number, bool) != (needed.dtype == "Bool"):
        raise mismatch(name, needed, describe(number))


def from_number(number: float, needed: TensorType, name: str) -> Array:
    """`number` as an array of rank 0, unless it is of the wrong kind or out of range."""
    require_kind(number, needed, name)
    try:
        if limit := _OVERFLOWS.get(needed.dtype):
            if math.isfinite(number) and abs(number) >= limit:
                raise OverflowError
            number = float(number)
        return np.array(number, numpy_dtype(needed.dtype))
    except OverflowError:
        raise mismatch(name, needed, f"{describe(number)}, which is out of range") from None


def as_argument(value: Any, needed: TensorType, name: str) -> Array:
    """A ready array with the values of `value`, copied only if its layout is otherwise."""
    if not needed.shape and is_number(value):
        return from_number(value, needed, name)
    array, dtype = view_of(value, needed, name), numpy_dtype(needed.dtype)
    return (array if is_dense(array) else array.astype(dtype, order="C")).view(dtype)


def view_of(value: object, needed: TensorType, name: str, *, may_copy: bool = True) -> Array:
    """The memory of `value` as a plain array of the right type, in any layout."""
    array = as_array(value, name, may_copy=may_copy)
    if array is None:
        fix = f"; make an array with `np.array(..., '{numpy_dtype(needed.dtype)}')`"
        raise mismatch(name, needed, describe(value) + (fix if type(value) is list else ""))
    is_scalar = isinstance(value, np.generic)
    fixes = (
        ", which is on the host; move it with `kina.to_device`",
        "; pass its `.item()`" if is_scalar else "; convert it with `.astype('{dtype}')`",
    )
    found = "host", array.dtype.name, array.shape
    require_type(array[()] if is_scalar else array, found, needed, name, fixes)
    return array


@contextmanager
def as_results(outs: Iterable[tuple[Any, TensorType, str]]) -> Generator[dict[str, Array]]:
    """A ready array for each leaf of `out`, by name. One that stands in is copied back after."""
    views: dict[str, Array] = {}
    ready: dict[str, Array] = {}
    for value, needed, name in outs:
        view = views[name] = view_of(value, needed, name, may_copy=False)
        if np.isscalar(value) or not view.flags.writeable or (view.size and _overlaps_itself(view)):
            raise ArgumentError(f"`{name}` cannot be written to")
        dtype = numpy_dtype(needed.dtype)
        ready[name] = view.view(dtype) if is_dense(view) else np.empty(view.shape, dtype)
    strided = [name for name, view in views.items() if not is_dense(view)]
    if strided:
        _require_disjoint(views)
    try:
        yield ready
    except ArgumentError:  # Compiled code finds an overlap quickly, but cannot name it.
        _require_disjoint(views)
        raise
    for name in strided:
        views[name][...] = ready[name]


def _overlaps_itself(view: Array) -> bool:
    """Whether some axis steps by less than the extent of those with shorter steps."""
    extent = view.itemsize
    for step, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and step < extent:
            return True
        extent += step * (size - 1)
    return False


def _require_disjoint(views: dict[str, Array]) -> None:
    for first, second in itertools.combinations(views, 2):
        if np.shares_memory(views[first], views[second]):
            raise ArgumentError(f"`{first}` and `{second}` overlap in memory")
