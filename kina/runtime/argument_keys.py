"""Tells apart the arguments that need different builds, in one quick pass."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from kina import limits
from kina.errors import ArgumentError
from kina.runtime.arrays import KINA_NAMES, as_array, describe
from kina.runtime.cuda.arrays import memory_of
from kina.signature import TensorType
from kina.specialisation import ANY_SIZE, Argument, DTypeName, Scalar

Key: TypeAlias = tuple[Any, ...]
"""A tag for the kind of value, and then its details. For a NumPy array, its dtype and shape."""
KeyOf: TypeAlias = Callable[[Any, str, bool, list[Any]], Key]

OMITTED: Key = ("omitted",)
"""The key of an argument that is left to its default."""

TOO_DEEP = f"an argument holds itself, or is nested more than {limits.VALUE_DEPTH} deep"


def tensor_key(dtype: str, shape: tuple[int, ...], placement: str) -> Key:
    return "tensor", dtype, shape, placement


def dtype_key(dtype: str) -> Key:
    return "dtype", dtype


def key_of(value: Any, name: str, has_type: bool, leaves: list[Any]) -> Key:
    """All that a build depends on in `value`. Its run-time leaves are appended to `leaves`."""
    kind: object = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind is np.ndarray:
        leaves.append(value)
        return value.dtype, value.shape
    return plain_key(value, name, has_type, leaves, key_of) or _other_key(
        value, name, has_type, leaves
    )


def plain_key(
    value: Any, name: str, has_type: bool, leaves: list[Any], key_of: KeyOf
) -> Key | None:
    """The key of a number, a string or a container of Python's own. `key_of` is for its parts."""
    kind: object = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind is dict:
        try:
            fields = sorted(value)
        except TypeError:
            raise ArgumentError(f"the keys of `{name}` must be strings") from None
        return "dict", tuple(fields), *[key_of(value[f], name, has_type, leaves) for f in fields]
    if kind is tuple or kind is list:
        before = len(leaves)
        parts = [key_of(part, name, has_type, leaves) for part in value]
        return "list" if kind is list and len(leaves) == before else "tuple", *parts
    if has_type and (kind is int or kind is float or kind is bool):
        leaves.append(value)
        return ("scalar",)
    if kind is int or kind is float:
        # As text, 0.0 and -0.0 differ, and NaN equals NaN.
        return ("int", value) if kind is int else ("float", repr(value))
    return ("constant", value) if kind is bool or kind is str or value is None else None


def _other_key(value: Any, name: str, has_type: bool, leaves: list[Any]) -> Key:
    if found := memory_of(value, name):
        leaves.append(value)
        return tensor_key(found[0].dtype, found[0].fixed_shape, "device")
    if _is_dtype(value):
        return dtype_key(_dtype_name(np.dtype(value), name))
    if (array := as_array(value, name)) is not None:
        return key_of(array, name, has_type, leaves)
    for plain, related in (dict, Mapping), (tuple, tuple), (list, list), (int, int), (float, float):
        if isinstance(value, related):
            return key_of(cast(Any, plain)(value), name, has_type, leaves)
    raise ArgumentError(
        f"`{name}` holds {describe(value)}, and Kina takes arrays, numbers, strings and dtypes, "
        "in tuples, lists and dicts"
    )


def with_any_size(key: Key, path: tuple[str, ...], start: int, stop: int | None) -> Key:
    """`key`, whatever the sizes `shape[start:stop]` of its tensor at `path`, if it has one."""
    kind = key[0] if isinstance(key[0], str) else "array"
    if not path and kind in ("array", "tensor"):
        at = 1 if kind == "array" else 2
        shape = list(key[at])
        shape[start:stop] = [ANY_SIZE] * len(shape[start:stop])
        part = tuple(shape)
    elif path and kind == "dict" and path[0] in key[1]:
        at = 2 + key[1].index(path[0])
        part = with_any_size(key[at], path[1:], start, stop)
    elif path and kind == "tuple" and path[0].isdigit() and int(path[0]) < len(key) - 1:
        at = 1 + int(path[0])
        part = with_any_size(key[at], path[1:], start, stop)
    else:
        return key
    return *key[:at], part, *key[at + 1 :]


def _is_dtype(value: object) -> bool:
    return issubclass(value, np.generic) if isinstance(value, type) else isinstance(value, np.dtype)


def argument_of(key: Key, path: str, depth: int = 0) -> Argument:
    """The argument that has this key. What Kina has no value for is refused only here."""
    if depth > limits.VALUE_DEPTH:
        raise ArgumentError(TOO_DEEP)
    kind, *details = key
    match kind if isinstance(kind, str) else "array":
        case "array":
            return TensorType(_dtype_name(kind, path), details[0])
        case "tensor":
            return TensorType(*details)
        case "scalar":
            return Scalar()
        case "dtype":
            return DTypeName(details[0])
        case "int" if details[0].bit_length() > limits.INTEGER_BITS:
            raise ArgumentError(f"`{path}` has more than {limits.INTEGER_BITS} bits: pass a float")
        case "float":
            return float(details[0])
        case "dict":
            fields, *keys = details
            if not all(isinstance(field, str) for field in fields):
                raise ArgumentError(f"the keys of `{path}` must be strings")
            pairs = zip(fields, keys, strict=True)
            return {field: argument_of(part, f"{path}.{field}", depth + 1) for field, part in pairs}
        case "tuple" if len(details) < 2:
            message = f"`{path}` is a tuple of {len(details)}, and Kina's have two or more"
            raise ArgumentError(f"{message}; for a shape or a list of axes, pass a list")
        case "tuple" | "list":
            parts = [argument_of(part, f"{path}.{n}", depth + 1) for n, part in enumerate(details)]
            return parts if kind == "list" else tuple(parts)
        case _:
            return details[0]


def _dtype_name(dtype: Any, path: str) -> str:
    if dtype.name not in KINA_NAMES:
        known = ", ".join(KINA_NAMES)
        raise ArgumentError(f"`{path}` has the dtype {dtype.name}, and Kina has only {known}")
    return KINA_NAMES[dtype.name]
