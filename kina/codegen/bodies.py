"""What the C interface must know about each compiled function."""

from typing import NamedTuple

from kina.codegen.size_program import SizeProgram
from kina.symbolic import Size


class Step(NamedTuple):
    """One kernel, product or copy of a compiled function."""

    line: str
    summary: str
    operations: Size
    traffic: Size
    """The bytes that one run reads and writes."""
    iterations: Size
    """How often a call runs it, if it takes every branch."""

    def __str__(self) -> str:
        return f"{self.line}  {self.summary}".strip()


class CompiledBody(NamedTuple):
    """The lowered form of one export: a `kina_body` of `backend/support/support.h`."""

    export: str
    symbol: str
    slot_count: int
    """The length of its `slots` array, leaves and arena included."""
    arena_bytes: Size
    steps: tuple[Step, ...]
    shareable: frozenset[tuple[int, int]]
    """(Parameter leaf, result leaf) pairs that may be the very same buffer."""
    leaf_times: tuple[int, ...]
    """So may a parameter and a result whose time is later.

    Any other overlap of a result with a parameter needs a copy of the parameter first.
    """
    scratch_bytes: Size = 0
    """The most that the temporaries of one of its kernels take, for each thread."""
    product_types: frozenset[str] = frozenset()
    """The kinds of GEMM that it calls, such as `f32` and `bytes`."""
    support: frozenset[str] = frozenset()
    """The names of the C objects that it needs besides those of every library."""
    is_parallel: bool = False
    """Whether any of its work is large enough for more than one thread."""
    device_arena_bytes: int | None = None
    """None if it does not use the device."""
    size_program: SizeProgram | None = None
    """None if its sizes are fixed. The sizes above may use the names of its maxima."""
    words_slot: int = 0
    """Where it finds the words of that program."""
