"""The typed tree: what is left of a program when all that is known at compile time is computed.

Every value is a named tensor. A tree is its leaves, and a closure is the tensors that it captured.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from kina.dialects.kina import HandleOp, RegionOp, Tensor
from kina.dialects.kina.module import Signature
from kina.frontend.source import Span
from kina.symbolic import RunTimeSizes


@dataclass(eq=False, slots=True)
class Var:
    """A run-time tensor."""

    type: Tensor
    origin: Span
    """Where it got its type."""
    name: str = ""


Vars = Sequence[Var]


@dataclass(eq=False, slots=True)
class Computation:
    """What a let binds."""

    span: Span
    operands: Vars


@dataclass(eq=False, slots=True)
class Primitive(Computation):
    """The op that `make(*operands, **parameters)` builds."""

    make: Callable[..., Operation]
    parameters: Mapping[str, object]


@dataclass(eq=False, slots=True)
class Components(Computation):
    """The leaves of a value that a pattern takes apart."""


@dataclass(eq=False, slots=True)
class Call(Computation):
    callee: "Function"


@dataclass(eq=False, slots=True)
class Handle(Computation):
    """Its operands are the callee's arguments, and then the seeds."""

    handler: type[HandleOp]
    callee: "Function"
    wrt: Sequence[int]


class Region(NamedTuple):
    parameters: Vars
    body: "Term"


@dataclass(eq=False, slots=True)
class Structured(Computation):
    """A loop, a branch, or another op with regions."""

    op: type[RegionOp]
    regions: Sequence[Region]
    parameters: Mapping[str, object]


@dataclass(eq=False, slots=True)
class Let:
    name: Var
    rhs: Computation
    body: "Term"


@dataclass(eq=False, slots=True)
class LetTuple:
    """Names each result of `rhs`. It computes nothing itself."""

    names: Vars
    rhs: Computation
    body: "Term"
    result_type: Sequence[Tensor]


@dataclass(eq=False, slots=True)
class Result:
    values: Vars


Term = Let | LetTuple | Result


@dataclass(eq=False, slots=True)
class Function:
    """One specialisation of a source function. It uses nothing but its parameters."""

    name: str
    span: Span
    parameters: Vars
    body: Term
    result_type: Sequence[Tensor]
    inlined_size: int


@dataclass(eq=False, slots=True)
class Export:
    name: str
    signature: Signature
    function: Function
    sizes: RunTimeSizes | None = None
