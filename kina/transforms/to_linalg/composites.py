"""Takes the ops that targets run whole through linalg, each as a marked call.

The callee says what the op means, so upstream MLIR runs it like any other. `kina-bufferize` reads
only the mark.
"""

from collections.abc import Hashable

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, Region
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.symbolic import less, maximum
from kina.transforms.attention.decompose import DecomposeAttention
from kina.transforms.decompose import DECOMPOSITIONS
from kina.transforms.decompose.axes import EXPAND_ARGSORT, EXPAND_CUMSUM
from kina.transforms.editing import apply_patterns
from kina.transforms.to_linalg.attention import scalar_function
from kina.transforms.to_linalg.marks import COMPOSITE, Composite


class _ErasePrint(RewritePattern):
    """Upstream MLIR cannot print without a support library, so there the call does nothing."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.PrintOp, rewriter: PatternRewriter, /) -> None:
        rewriter.erase(op)


COMPOSITES: dict[type[Operation], RewritePattern | None] = {
    k.AttentionOp: DecomposeAttention(),
    k.AttentionGradientOp: DecomposeAttention(),
    k.CheckIndexOp: None,
    k.PrintOp: _ErasePrint(),
    k.ScatterAddOp: None,
    k.CumsumOp: EXPAND_CUMSUM,
    k.ArgsortOp: EXPAND_ARGSORT,
}
"""For each, the pattern that restates it in simpler ops, or None if it has a lowering."""


def _callee(op: Operation, name: str, is_defined: bool) -> func.FuncOp:
    types = op.operand_types, op.result_types
    if not is_defined:
        return func.FuncOp.external(name, *types)
    body = Block(arg_types=op.operand_types)
    copy = op.clone()
    copy.operands = body.args
    body.add_ops([copy, func.ReturnOp(*copy.results)])
    function = func.FuncOp(name, types, Region(body), "private")
    if pattern := COMPOSITES[type(op)]:
        apply_patterns(function.body, [pattern, *DECOMPOSITIONS])
    return function


def _pass_if_empty(check: k.CheckIndexOp) -> None:
    """The largest of no indices is taken to be 0, which must pass even if the table is empty."""
    limit, count = check.limit.data, k.Tensor.of(check.index).size
    if not isinstance(count, int) and not less(0, count):
        check.limit = k.SizeAttr(maximum(limit, 1 - count))


def outline_composites(module: ModuleOp, definitions: bool) -> None:
    """Without `definitions`, the callees are only declared."""
    names: dict[Hashable, str] = {}
    for op in [op for op in module.walk() if type(op) in COMPOSITES]:
        if isinstance(op, k.CheckIndexOp):
            _pass_if_empty(op)
        regions = [
            scalar_function(f"kina.region.{len(names)}.{number}", region.block)
            for number, region in enumerate(op.regions)
        ]
        composite = Composite.describing(op, regions)
        types = (*op.operand_types, *op.result_types)
        key = op if op.regions else (op.name, *types, *op.properties.items())
        if key not in names:
            names[key] = f"kina.{composite.name}.{len(names)}"
            for function in _callee(op, names[key], definitions), *regions:
                function.attributes[COMPOSITE] = UnitAttr()
                module.body.block.add_op(function)
        call = func.CallOp(names[key], op.operands, op.result_types)
        call.attributes[COMPOSITE], call.location = composite.attribute, op.location
        Rewriter.replace_op(op, call)
