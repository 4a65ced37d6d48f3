"""What `kina.jit` and the frontend tell each other. It imports no part of the compiler."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from kina.signature import TensorType


@dataclass(frozen=True)
class Scalar:
    """A Python number for a parameter with a type: a tensor of rank 0, of the declared dtype."""


@dataclass(frozen=True)
class DTypeName:
    """A dtype as a compile-time value."""

    name: str


Argument: TypeAlias = (
    "TensorType | Scalar | DTypeName | bool | int | float | str"
    " | tuple[Argument, ...] | list[Argument] | dict[str, Argument]"
)
"""An argument without its data. A list is a Kina list, and a dict has its keys in sorted order."""


class Call(NamedTuple):
    """A call to build for. The export takes each `TensorType` and `Scalar` in it, in order."""

    function: str
    arguments: dict[str, Argument]
    """By parameter. One that is left out has its default."""


class Parameter(NamedTuple):
    name: str
    has_type: bool
    has_default: bool


Outline: TypeAlias = dict[str, list[Parameter]]
"""The parameters of each function that `kina.jit` offers."""
