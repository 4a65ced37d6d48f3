"""Writes the functions that the kernels call for each tile."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from xdsl.dialects.builtin import (
    ArrayAttr,
    ModuleOp,
    SymbolRefAttr,
    f32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.kina import Placement
from kina.dialects.plan.scalars import body_key, evaluate
from kina.symbolic import Polynomial
from kina.targets.cpu.attention.calls import RegionArgument, ScoreTile, region_sizes
from kina.targets.cpu.entries import argument_type
from kina.targets.cpu.tile_loops import Generic, Operand, SizeValues
from kina.transforms.plan.masks import Mask

_FIRST_TILE, _SECOND_TILE, _QUERY, _KEY, _FIRST_INPUT = RegionArgument

_Body = Callable[[Builder, Sequence[SSAValue]], None]


def _size_values(op: plan.ScoredOp, arguments: Sequence[SSAValue]) -> SizeValues:
    first = _FIRST_INPUT + len(op.beside_scores)
    return dict(zip(region_sizes(op), arguments[first:-2], strict=True))


def _visible_keys(op: plan.ScoredOp, e: Builder, arguments: Sequence[SSAValue]) -> None:
    mask, inputs = Mask(op), arguments[_FIRST_INPUT:]
    first, count = (e.convert("index_cast", arguments[n], i64) for n in (_QUERY, -2))
    scalars = {
        n: e.value("memref.load", [inputs[n], e.constant(0)], plan.element_of(inputs[n]))
        for n in mask.scalars
    }
    last, total = e("subi", e("addi", first, count), 1), None
    if isinstance(size := op.k.shape[-2], Polynomial):
        total = e.convert("index_cast", _size_values(op, arguments)[size], i64)
    keys = mask.keys(e, first, last, scalars, total)
    for position, bound in enumerate((keys.start, keys.stop)):
        e.create("memref.store", [bound, arguments[_FIRST_TILE], e.constant(position)])


def _on_a_tile(op: plan.ScoredOp, region: Block, e: Builder, arguments: Sequence[SSAValue]) -> None:
    """The products are in the first tile. The second gets the scores, or has their cotangents."""
    loops = Generic(e, arguments[:-2], arguments[-2:], _size_values(op, arguments))
    pitch = ScoreTile.PITCH.value
    first, second = (Operand(n, (pitch, 1), False) for n in (_FIRST_TILE, _SECOND_TILE))
    views = enumerate(op.beside_scores, _FIRST_INPUT)
    operands = [Operand(n, view.strides[-2:], False) for n, view in views]

    elements = [loops.read(first)]
    for position in Operand(_QUERY, (1, 0), False), Operand(_KEY, (0, 1), False):
        integer = region.arg_types[len(elements)]
        elements.append(loops.inner.convert("index_cast", loops.read(position), integer))
    elements += map(loops.read, operands[: len(op.inputs)])
    if region is not op.scores.block:
        elements.append(loops.read(second))
    result, *gradients = evaluate(region, elements, loops.inner.add)
    loops.write(second, plan.STORE, result)
    for operand, gradient in zip(operands[len(op.inputs) :], gradients, strict=False):
        loops.write(operand, "addf", gradient, fresh=False)
    loops.finish()


class OutlineAttention(RewritePattern):
    """Ops that differ only in their memory, as the layers of a model do, share their functions."""

    def __init__(self, module: ModuleOp):
        self._module = module
        self._functions: dict[Hashable, ArrayAttr[SymbolRefAttr]] = {}

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.ScoredOp) or op.placement is not Placement.HOST:
            return
        views = op.beside_scores
        layouts = [(plan.element_of(view.buffer), view.strides[-2:]) for view in views]
        bodies = (body_key(region.block) for region in op.regions)
        key = (op.score_shape, *layouts, *bodies)
        if key not in self._functions:
            others = [argument_type(f32), INDEX, INDEX, *(argument_type(t) for t, _ in layouts)]
            others += [INDEX] * len(region_sizes(op))
            self._functions[key] = self._define(op, f"attention_{len(self._functions)}", others)
        op.functions = self._functions[key]

    def _define(
        self, op: plan.ScoredOp, prefix: str, others: Sequence[Attribute]
    ) -> ArrayAttr[SymbolRefAttr]:
        def add(name: str, first: Attribute, emit: _Body) -> SymbolRefAttr:
            types = [argument_type(first), *others, INDEX, INDEX]
            function = define(f"{prefix}_{name}", types, lambda e, xs: emit(e, xs) or [])
            self._module.body.block.add_op(function)
            return SymbolRefAttr(function.sym_name)

        functions = [add("keys", i64, partial(_visible_keys, op))]
        for name, region in zip(("scores", "pullback"), op.regions, strict=False):
            functions.append(add(name, f32, partial(_on_a_tile, op, region.block)))
        return ArrayAttr(functions)
