"""What a user asks the compiler for."""

from pathlib import Path
from typing import NamedTuple

from kina.signature import Type
from kina.specialisation import Call
from kina.targets.cuda.description import DEFAULT_ARCHITECTURE


class Pullback(NamedTuple):
    """Which backward pass of a function. Positions count the leaves of its trees."""

    wrt: tuple[int, ...]
    """The arguments that get a gradient."""
    seeded: tuple[int, ...]
    """The results that are given a cotangent."""


class Request(NamedTuple):
    source: Path | str
    """The entry file, or its text."""
    defines: dict[str, int | float]
    exports: tuple[str, ...] | None = None
    """Names, and instances such as `small=scale<2, 3>`. None asks for all."""
    placement: str = "host"
    cpu: str = "native"
    profile: bool = False
    gpu_arch: str | None = DEFAULT_ARCHITECTURE
    """None is `native` where there is a GPU."""
    pullbacks: tuple[Pullback, ...] = ()
    """Each in turn takes the place of the one export."""
    call: Call | None = None
    """If there is one, it is the one export."""
    bound: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Exports, each with the parameters that a handle is to replace."""
    trap_nan: bool = False
    """Runs on the reference evaluator, which stops at the first NaN."""
    text_name: str = "<source>"
    """What messages call a source that is text."""
    like: tuple[tuple[str, Type], ...] = ()
    """Types for the exports' parameters of these names, where the source gives none."""

    @property
    def name(self) -> str:
        return self.text_name if isinstance(self.source, str) else str(self.source)
