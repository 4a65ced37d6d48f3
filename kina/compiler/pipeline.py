"""The order in which `kinac` runs the passes, and the list of them for `kina-opt`."""

from collections.abc import Callable, Iterable, Mapping

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from kina.codegen.bodies import CompiledBody
from kina.codegen.host_calls import lower_to_calls
from kina.codegen.target import Target
from kina.dialects.kina import Placement, ScoredOp, Tensor
from kina.settings import verifies_passes
from kina.targets.cpu.costs import CpuCosts
from kina.targets.cpu.description import Processor
from kina.targets.cpu.pipeline import cpu_target
from kina.targets.cuda.costs import CudaCosts
from kina.targets.cuda.description import DEFAULT_ARCHITECTURE
from kina.transforms.ad import ReverseADPass
from kina.transforms.attention import (
    AbsorbAttentionInputsPass,
    DecomposeAttentionPass,
    RecogniseAttentionPass,
)
from kina.transforms.batching import MapsToScansPass
from kina.transforms.binding import BindPass
from kina.transforms.convolution import TransposeConvolutionsPass
from kina.transforms.delay_results import DelayResultsPass
from kina.transforms.destructure import DestructurePass
from kina.transforms.inline import InlinePass
from kina.transforms.plan.bufferize import BufferizePass
from kina.transforms.plan.fusion import fuse
from kina.transforms.plan.memory.arena import PlanArenaPass
from kina.transforms.plan.memory.elide_copies import ElideCopiesPass
from kina.transforms.plan.memory.updates import OrderUpdatesPass
from kina.transforms.simplify import SimplifyPass
from kina.transforms.split_reductions import split_reductions
from kina.transforms.to_linalg import ConvertKinaToLinalgPass

_FLATTEN, _TIDY = (InlinePass, DestructurePass, SimplifyPass), (InlinePass, SimplifyPass)
DIFFERENTIATE = (*_FLATTEN, ReverseADPass, *_TIDY)
"""The first passes of a build, for a target with no attention kernel."""

TO_LLVM = (
    "builtin.module(convert-linalg-to-loops,convert-scf-to-cf,convert-vector-to-llvm,"
    "finalize-memref-to-llvm,convert-to-llvm,reconcile-unrealized-casts)"
)
"""What upstream `mlir-opt` does with the result of `lower`."""

_COSTS = {Placement.HOST: CpuCosts(), Placement.DEVICE: CudaCosts()}

Targets = Mapping[Placement, Target]


def lower(
    module: ModuleOp,
    processor: Processor,
    stop_at_linalg: bool = False,
    profile: bool = False,
    gpu_arch: str | None = DEFAULT_ARCHITECTURE,
    before_planning: Callable[[], object] = lambda: None,
) -> list[CompiledBody]:
    """Takes the frontend's module, in place, to one that holds only upstream dialects.

    `before_planning` sees it still in the `kina` dialect, with its final exports.
    """
    _run(module, _differentiation_passes(_targets(processor, gpu_arch, uses_device(module))))
    targets = _targets(processor, gpu_arch, uses_device(module))
    _run(module, _restating_passes(targets))
    before_planning()
    _run(module, plan_passes(targets))
    bodies = lower_to_calls(module, {place: t.calls for place, t in targets.items()}, profile)
    if not stop_at_linalg:  # from here on, `mlir-opt` verifies
        for each in (each for target in targets.values() for each in target.finish):
            each.apply(Context(), module)
    return bodies


def _differentiation_passes(targets: Targets) -> list[ModulePass]:
    """`DIFFERENTIATE`, with attention as one op wherever its target has a kernel for that."""

    def has_kernel(op: ScoredOp) -> bool:
        return targets[op.score_type.placement].has_attention_kernel(op)

    return [
        *(kind() for kind in _FLATTEN),
        RecogniseAttentionPass(has_kernel),
        ReverseADPass(),
        DecomposeAttentionPass(has_kernel),
        *(kind() for kind in _TIDY),
    ]


def _restating_passes(targets: Targets) -> list[ModulePass]:
    """From the differentiated `kina` dialect to the ops and the exports that are built."""
    return [
        AbsorbAttentionInputsPass(),
        TransposeConvolutionsPass(),
        *(each for target in targets.values() for each in target.prepare),
        BindPass(),
    ]


def plan_passes(targets: Targets) -> list[ModulePass]:
    """From there to launches of outlined kernels."""
    return [
        SplitReductionsPass(),
        DelayResultsPass(),
        ConvertKinaToLinalgPass(definitions=False),
        BufferizePass(),
        OrderUpdatesPass(),
        FusePass(),
        ElideCopiesPass(),
        *(each for target in targets.values() for each in target.select),
        PlanArenaPass(),
        *(each for target in targets.values() for each in target.outline),
    ]


def _run(module: ModuleOp, passes: Iterable[ModulePass]) -> None:
    for each in passes:
        each.apply(Context(), module)
        if verifies_passes():
            module.verify()


def uses_device(root: Operation) -> bool:
    values = (v for op in root.walk() for v in (op.args if isinstance(op, FuncOp) else op.results))
    return any(Tensor.of(value).placement is Placement.DEVICE for value in values)


def _targets(processor: Processor, gpu_arch: str | None, with_device: bool) -> Targets:
    targets = {Placement.HOST: cpu_target(processor)}
    if with_device:  # a program without it is spared the import
        from kina.targets.cuda.pipeline import cuda_target

        targets[Placement.DEVICE] = cuda_target(gpu_arch)
    return targets


def _all_targets() -> Targets:
    """For passes that are run by name, which take the details of a processor as options."""
    return _targets(Processor("", "", frozenset()), DEFAULT_ARCHITECTURE, with_device=True)


class SplitReductionsPass(ModulePass):
    """Take long reductions in blocks, for accuracy and for threads."""

    name = "kina-split-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        split_reductions(op, _COSTS)


class FusePass(ModulePass):
    """Fuse elementwise work with row reductions, and into the contractions beside it."""

    name = "kina-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fuse(op, _COSTS)


class ConvertPlanToCallsPass(ModulePass):
    """Lower planned functions to calls into the support code of their targets."""

    name = "convert-plan-to-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to_calls(op, {place: target.calls for place, target in _all_targets().items()})


def all_passes() -> list[type[ModulePass]]:
    """In the order in which a build first runs them. Only the reference evaluator runs the last."""
    targets = _all_targets()
    passes = [*_differentiation_passes(targets), *_restating_passes(targets)]
    passes += [*plan_passes(targets), ConvertPlanToCallsPass()]
    passes += [each for target in targets.values() for each in target.finish]
    return [*dict.fromkeys(map(type, passes)), MapsToScansPass]
