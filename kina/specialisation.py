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


def owner_of(leaf: str) -> str:
    """The parameter that a leaf of a `Call`'s export is part of: `p`, for `p.layers.w`."""
    return leaf.partition(".")[0]


class MarkedAxes(NamedTuple):
    """The axes `shape[start:stop]` of one tensor of an argument have run-time sizes."""

    path: tuple[str, ...]
    """The fields and tuple positions that lead to the tensor."""
    start: int
    stop: int | None


ANY_SIZE = -1
"""What a `Call` has for the size of a marked axis, to ask for a build that takes every size."""


class Parameter(NamedTuple):
    name: str
    has_type: bool
    has_default: bool
    marked: tuple[MarkedAxes, ...] = ()


class Declaration(NamedTuple):
    parameters: list[Parameter]
    is_fully_annotated: bool
    is_generic: bool = False
    """Whether a parameter that has a type can still take tensors of several."""


Outline: TypeAlias = dict[str, Declaration]
"""Each function that `kina.jit` offers."""
