"""The passes, and the order in which `kinac` runs them."""

from typing import Protocol

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from kina.codegen.bodies import CompiledBody
from kina.dialects.kina import Placement, Tensor
from kina.targets.cpu.calls import ConvertPlanToCallsPass, lower_to_calls
from kina.targets.cpu.expand_math import ExpandMathPass
from kina.targets.cpu.outline import OutlineKernelsPass
from kina.targets.cpu.vectorize import VectorizePass
from kina.transforms.ad import ReverseADPass
from kina.transforms.destructure import DestructurePass
from kina.transforms.inline import InlinePass
from kina.transforms.plan.arena import PlanBuffersPass
from kina.transforms.plan.bufferize import BufferizePass
from kina.transforms.plan.elide_copies import ElideCopiesPass
from kina.transforms.plan.fuse import FusePass
from kina.transforms.simplify import SimplifyPass
from kina.transforms.split_reductions import SplitReductionsPass
from kina.transforms.to_linalg import ConvertKinaToLinalgPass

DIFFERENTIATE = (InlinePass, DestructurePass, SimplifyPass, ReverseADPass, InlinePass, SimplifyPass)
PLAN = (
    SplitReductionsPass,
    ConvertKinaToLinalgPass,
    BufferizePass,
    FusePass,
    ElideCopiesPass,
    PlanBuffersPass,
    OutlineKernelsPass,
)
PASSES: tuple[type[ModulePass], ...] = tuple(
    dict.fromkeys((*DIFFERENTIATE, *PLAN, ConvertPlanToCallsPass, VectorizePass, ExpandMathPass))
)

TO_LLVM = (
    "builtin.module(convert-linalg-to-loops,convert-scf-to-cf,convert-vector-to-llvm,"
    "finalize-memref-to-llvm,convert-to-llvm,reconcile-unrealized-casts)"
)
"""What upstream `mlir-opt` does with the result of `lower`."""


class Vectors(Protocol):
    """What the passes need to know of a target."""

    @property
    def vector_bytes(self) -> int: ...
    @property
    def has_fma(self) -> bool: ...


def _uses_device(module: ModuleOp) -> bool:
    values = (
        v for op in module.walk() for v in (op.args if isinstance(op, FuncOp) else op.results)
    )
    return any(Tensor.of(value).placement is Placement.DEVICE for value in values)


def lower(
    module: ModuleOp, target: Vectors, stop_at_linalg: bool = False, profile: bool = False
) -> list[CompiledBody]:
    """Takes the frontend's module, in place, to one that holds only upstream dialects."""
    context = Context()
    for kind in DIFFERENTIATE:
        kind().apply(context, module)
    passes, to_calls = PLAN, lower_to_calls
    if _uses_device(module):
        from kina.targets.cuda.calls import lower_to_device_calls
        from kina.targets.cuda.pipeline import with_device_passes

        passes, to_calls = with_device_passes(PLAN), lower_to_device_calls
    for kind in passes:
        kind().apply(context, module)
    bodies = to_calls(module, profile)
    if not stop_at_linalg:
        VectorizePass(lanes=target.vector_bytes // 4).apply(context, module)
        ExpandMathPass(fma=target.has_fma).apply(context, module)
    return bodies
