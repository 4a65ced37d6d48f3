"""The one lowering of the `kina` dialect, to upstream linalg, tensor, scf and arith."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import FunctionType, ModuleOp, TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.utils.exceptions import DiagnosticException
from xdsl.utils.hints import isa

from kina.dialects import kina as k
from kina.dialects.kina import Tensor
from kina.transforms.decompose import DECOMPOSITIONS
from kina.transforms.editing import apply_patterns, inline_region
from kina.transforms.to_linalg import loops
from kina.transforms.to_linalg.builder import LinalgBuilder, lowered
from kina.transforms.to_linalg.composites import outline_composites
from kina.transforms.to_linalg.marks import mark_shapes
from kina.transforms.to_linalg.sizes import SizeValues, pass_sizes
from kina.transforms.to_linalg.tensors import LOWERINGS


def _lowered_types(types: Sequence[Attribute]) -> list[Attribute]:
    """The regions of composites are functions of scalars, which stay."""
    return [lowered(Tensor.of(type)) if isa(type, TensorType) else type for type in types]


class LowerOp(RewritePattern):
    """Lowers a `kina` op. Its users go first, so that its operands still say their dtypes."""

    def __init__(self, sizes: SizeValues):
        self._sizes = sizes

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, k.YieldOp):
            return  # its loop or branch takes it
        if isinstance(op, k.TensorOp) and not op.results[0].uses:
            rewriter.erase(op)  # such as a constant that its users have taken in
            return
        results = self._lower(LinalgBuilder(op, rewriter.insert, self._sizes), op)
        if results is not None:
            rewriter.replace(op, [], results)

    @staticmethod
    def _lower(b: LinalgBuilder, op: Operation) -> Sequence[SSAValue] | None:
        if lowering := LOWERINGS.get(type(op)):
            return [lowering(b, op)]
        match op:
            case k.ScanOp():
                return loops.lower_scan(b, op)
            case k.IfOp():
                return loops.lower_if(b, op)
            case k.WhileOp():
                return loops.lower_while(b, op)
            case k.CheckpointOp():  # no later pass merges equal ops, so it needs no fence any more
                return inline_region(op.body.block, op)
            case k.ScatterAddOp():
                return loops.lower_scatter_add(b, op)
            case func.CallOp():
                call = func.CallOp(op.callee, op.operands, _lowered_types(op.result_types))
                call.attributes.update(op.attributes)
                mark_shapes(call, op.result_types)
                return b.add(call).results
            case k.HandleOp() | k.MapOp() | k.CustomOp():
                raise DiagnosticException(f"run kina-reverse-ad first, to expand {op.name}")
            case k.DestructureOp():
                raise DiagnosticException(f"run kina-destructure first, to erase {op.name}")
            case _ if op.dialect_name() == "kina":
                raise DiagnosticException(f"{op.name} has no lowering to linalg")
            case _:
                return None


class LowerSignature(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, func.FuncOp):
            return
        mark_shapes(op, (*op.function_type.inputs, *op.function_type.outputs))
        inputs = _lowered_types(op.function_type.inputs.data)
        outputs = _lowered_types(op.function_type.outputs.data)
        op.function_type = FunctionType.from_lists(inputs, outputs)
        for block in op.body.blocks:
            for argument, type in zip(block.args, inputs, strict=True):
                rewriter.replace_value_with_new_type(argument, type)


def _lower_function(function: func.FuncOp) -> SizeValues:
    sizes = SizeValues(function)
    lower, retype = LowerOp(sizes), LowerSignature()
    # Not xDSL's walker, which would wrap a diagnostic in a dump of the half-lowered module.
    for old in list(function.walk(reverse=True, region_first=True)):
        if old.parent is not None:
            pattern = retype if old is function else lower
            pattern.match_and_rewrite(old, PatternRewriter(old))
    return sizes


@dataclass(frozen=True)
class ConvertKinaToLinalgPass(ModulePass):
    """Lower the kina dialect to linalg, tensor, scf and arith on tensors.

    Without `definitions`, composites are only declared, which is enough for `kina-bufferize`.
    """

    name = "convert-kina-to-linalg"
    definitions: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op.body, DECOMPOSITIONS)
        outline_composites(op, self.definitions)
        functions = [each for each in op.ops if isinstance(each, func.FuncOp)]
        pass_sizes({function: _lower_function(function) for function in reversed(functions)})
