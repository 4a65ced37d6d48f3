"""What a target gives the compiler. Each one's `pipeline.py` fills this in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.passes import ModulePass

from kina.codegen.host_calls import Calls, Frame
from kina.transforms.attention.recognise import HasKernel

Passes = Sequence[ModulePass]


class Target(NamedTuple):
    """Its passes, by where they run. Each leaves the work of other targets alone."""

    has_attention_kernel: HasKernel
    """Asked before differentiation, and again of each gradient. Any other stays plain ops."""
    prepare: Passes
    """On the `kina` dialect, after differentiation: restates what it has no kernel for."""
    select: Passes
    """On the fused plan: chooses kernels. Memory is not planned yet, so they may ask for some."""
    outline: Passes
    """On the plan with its memory: writes each kernel as a function, and leaves a launch."""
    calls: Callable[[Frame], Calls]
    """How the host's code runs its steps."""
    finish: Passes
    """On upstream dialects: what `--emit linalg` leaves to be done before `mlir-opt`."""
