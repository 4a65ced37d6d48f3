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


Constant: TypeAlias = DTypeName | bool | int | float | str | None
Argument: TypeAlias = "TensorType | Scalar | Constant | _Group"
"""An argument without its data. A list is a Kina list, and a dict has its keys in sorted order."""
_Group: TypeAlias = tuple[Argument, ...] | list[Argument] | dict[str, Argument]


class Call(NamedTuple):
    """A call to build for. The export takes each `TensorType` and `Scalar` in it, in order."""

    function: str
    arguments: dict[str, Argument]
    """By parameter. One that is left out has its default."""


class Parameter(NamedTuple):
    name: str
    has_type: bool
    has_default: bool


class Declaration(NamedTuple):
    parameters: list[Parameter]
    is_fully_annotated: bool


Outline: TypeAlias = dict[str, Declaration]
"""Each function that `kina.jit` offers."""
