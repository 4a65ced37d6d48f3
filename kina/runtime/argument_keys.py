"""Tells apart the arguments that need different builds, in one quick pass."""

from collections.abc import Hashable, Mapping
from typing import Any, cast

import numpy as np

from kina.errors import ArgumentError
from kina.runtime.arrays import KINA_NAMES, as_array, describe
from kina.runtime.cuda.arrays import memory_of
from kina.signature import TensorType
from kina.specialisation import Argument, DTypeName, Scalar

_NUMBERS = frozenset({bool, int, float})
_SCALAR = Scalar()


def key_of(value: Any, name: str, has_type: bool, leaves: list[Any]) -> Hashable:
    """All that a build depends on in `value`. Its run-time leaves are appended to `leaves`."""
    kind = cast(type, type(value))
    if kind is np.ndarray:
        leaves.append(value)
        return value.dtype, value.shape
    if kind is dict:
        try:
            fields = sorted(value)
        except TypeError:
            raise ArgumentError(f"the keys of `{name}` must be strings") from None
        return dict, tuple(fields), *[key_of(value[f], name, has_type, leaves) for f in fields]
    if kind is tuple or kind is list:
        before = len(leaves)
        parts = [key_of(part, name, has_type, leaves) for part in value]
        return kind if len(leaves) == before else tuple, *parts
    if kind in _NUMBERS and has_type:
        leaves.append(value)
        return Scalar
    if kind in _NUMBERS or kind is str:
        # 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals NaN.
        return kind, value.hex() if kind is float else value
    return _key_of_other(value, name, has_type, leaves)


def _key_of_other(value: Any, name: str, has_type: bool, leaves: list[Any]) -> Hashable:
    if found := memory_of(value, name):
        leaves.append(value)
        return found[0]
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return DTypeName(_dtype_name(np.dtype(cast(Any, value)), name))
    if (array := as_array(value, name)) is not None:
        return key_of(array, name, has_type, leaves)
    for plain, related in (dict, Mapping), (tuple, tuple), (list, list), (int, int), (float, float):
        if isinstance(value, related):
            return key_of(cast(Any, plain)(value), name, has_type, leaves)
    raise ArgumentError(
        f"`{name}` holds {describe(value)}, and Kina takes arrays, numbers, strings and dtypes, "
        "in tuples, lists and dicts"
    )


def argument_of(key: Any, path: str) -> Argument:
    """The argument that has this key. What Kina has no value for is refused only here."""
    if key is Scalar:
        return _SCALAR
    if isinstance(key, TensorType | DTypeName):
        return key
    kind, *parts = key
    if isinstance(kind, np.dtype):
        return TensorType(_dtype_name(cast(np.dtype[Any], kind), path), parts[0])
    if kind is dict:
        fields, *keys = parts
        if not all(isinstance(field, str) for field in fields):
            raise ArgumentError(f"the keys of `{path}` must be strings")
        return {f: argument_of(part, f"{path}.{f}") for f, part in zip(fields, keys, strict=True)}
    if kind is tuple and len(parts) < 2:
        message = f"`{path}` is a tuple of {len(parts)}, and Kina's have two or more components"
        raise ArgumentError(f"{message}; for a shape or a list of axes, pass a list")
    if kind is tuple or kind is list:
        return kind(argument_of(part, f"{path}.{index}") for index, part in enumerate(parts))
    return float.fromhex(parts[0]) if kind is float else parts[0]


def _dtype_name(dtype: np.dtype[Any], path: str) -> str:
    if dtype.name not in KINA_NAMES:
        known = ", ".join(KINA_NAMES)
        raise ArgumentError(f"`{path}` has the dtype {dtype.name}, and Kina has only {known}")
    return KINA_NAMES[dtype.name]
