"""Ways to follow and edit ops of the `kina` dialect, shared by the passes that stay inside it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import (
    Attribute,
    Block,
    BlockArgument,
    Operation,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
)
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import kina as k
from kina.symbolic import Size, at_most, typical

_Node = TypeVar("_Node")

VIEWS = (k.BroadcastOp, k.ReshapeOp, k.TransposeOp, k.SliceOp, k.WindowsOp)
"""Ops that the back end folds into strides."""

FREE_OPS = (*VIEWS, k.FullOp, k.SizeOp, k.ConstantOp, k.IotaOp)
"""Ops that cost nothing beside their users, so each region keeps a copy of its own."""

CHEAP_OPS = (
    *FREE_OPS,
    *(k.CastOp, k.NegOp, k.AddOp, k.SubOp, k.MulOp, k.MaximumOp, k.MinimumOp, k.ConcatOp),
    *(k.BitAndOp, k.BitOrOp, k.BitXorOp, k.ShiftLeftOp, k.ShiftRightOp),
    *(k.ComparisonOp, k.NotOp, k.AndOp, k.OrOp, k.WhereOp, k.StopGradientOp),
)
"""Ops that take less time for an element than reading one from memory does."""

LONGEST_F32_SUM = 4096
"""Past this many terms, a sum that must be taken one term after another is taken in F64."""


def may_be_long(terms: Size) -> bool:
    """Whether a sum of that many terms, one after another, must be taken in F64."""
    return not at_most(terms, LONGEST_F32_SUM)


def reachable(roots: Iterable[_Node], step: Callable[[_Node], Iterable[_Node]]) -> Iterator[_Node]:
    """`roots` and all that steps lead to, once each. A node is given before its step is taken."""
    pending, seen = list(roots), set[_Node]()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending.extend(step(node))


def bytes_of(values: Iterable[SSAValue]) -> int:
    """For costs: run-time sizes count as typical ones."""
    return sum(typical(tensor.size) * tensor.dtype.itemsize for tensor in map(k.Tensor.of, values))


def joint_shape(shapes: Iterable[k.Shape]) -> k.Shape:
    """The least shape that they all broadcast to. They are known to have one."""
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def inverse_permutation(op: k.TransposeOp) -> list[int]:
    """For each axis of the operand, the axis of the result that it becomes."""
    return [op.permutation.data.index(axis) for axis in range(op.type.rank)]


def makes_halves(op: Operation) -> bool:
    """Whether `op` computes a half type. Before differentiation, such an op must not be shared.

    Its users' cotangents would be summed and rounded before its derivative is applied, and not
    after, and a sum that the derivative would have scaled down can overflow.
    """
    types = (k.Tensor.of(result) for result in op.results)
    return not isinstance(op, FREE_OPS) and any(tensor.dtype.is_half for tensor in types)


def may_print(op: Operation) -> bool:
    """Whether `op` is or holds a print, or a call of a function that could hold one."""
    return any(isinstance(inner, k.PrintOp | k.HandleOp | CallOp) for inner in op.walk())


def erase_prints(block: Block) -> None:
    """Erase the prints that running `block` reaches. Those of a custom rule run later, and stay."""
    for op in list(block.ops):
        if isinstance(op, k.PrintOp):
            block.erase_op(op)
        for region in (op.body,) if isinstance(op, k.CustomOp) else op.regions:
            erase_prints(region.block)


def apply_patterns(region: Region, patterns: Sequence[RewritePattern]) -> None:
    """Rewrite until no pattern matches."""
    applier = GreedyRewritePatternApplier(list(patterns), dce_enabled=False)
    PatternRewriteWalker(applier).rewrite_region(region)


def replace(rewriter: PatternRewriter, op: Operation, *new_ops: Operation) -> None:
    """Replace `op` by the last of `new_ops`, all of which take its source location."""
    for new_op in new_ops:
        new_op.location = op.location
    rewriter.replace(op, new_ops)


def copy_op(op: Operation, copies: dict[SSAValue, SSAValue]) -> Operation:
    """Clone `op`. `copies` gives its operands, and learns its results."""
    return op.clone(copies) if op.regions else op.clone_without_regions(copies)


def copy_body(function: FuncOp, arguments: Sequence[SSAValue]) -> list[Operation]:
    """The ops of `function`, its return included, applied to `arguments`."""
    block = function.body.block
    copies = dict[SSAValue, SSAValue](zip(block.args, arguments, strict=True))
    return [copy_op(op, copies) for op in block.ops]


def terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def block_of(value: SSAValue) -> Block | None:
    """The block that defines `value`."""
    owner = value.owner
    return owner if isinstance(owner, Block) else owner.parent


def operands_within(op: Operation) -> Iterator[SSAValue]:
    """The operands of `op`, and of every op in its regions."""
    for inner in op.walk() if op.regions else (op,):
        yield from inner.operands


def values_within(op: Operation) -> Iterator[SSAValue]:
    """The results of `op`, and every value that is defined in its regions."""
    for inner in op.walk():
        for region in inner.regions:
            yield from region.block.args
        yield from inner.results


def captures(block: Block) -> list[SSAValue]:
    """The values from around `block` that it uses."""
    inside = {*block.args, *(value for op in block.ops for value in values_within(op))}
    used = (value for op in block.ops for value in operands_within(op))
    return [value for value in dict.fromkeys(used) if value not in inside]


def inline_region(
    block: Block, before: Operation, arguments: Sequence[SSAValue] = ()
) -> list[SSAValue]:
    """Move the ops of `block` in front of an op, and give the values that it ended with."""
    end = terminator(block)
    Rewriter.inline_block(block, InsertPoint.before(before), arguments)
    results = list(end.operands)
    Rewriter.erase_op(end)
    return results


def sources(value: SSAValue) -> Sequence[SSAValue]:
    """The values that `value` is made from, followed one position at a time through regions."""
    if isinstance(value, BlockArgument):
        return _argument_sources(value.block, value.index)
    assert isinstance(value, OpResult)
    op, index = value.op, value.index
    match op:
        case k.ScanOp() if index < op.carried.data:
            return (op.body.block.args[index],)
        case k.ScanOp() | k.MapOp() | k.CheckpointOp():
            return (k.yielded(op.body.block)[index],)
        case k.WhileOp():
            return (op.body.block.args[index],)
        case k.IfOp():
            return op.condition, *(k.yielded(region.block)[index] for region in op.regions)
        case k.CustomOp():
            return *op.operands, *k.yielded(op.body.block), *k.yielded(op.rule.block)
        case k.DestructureOp():
            return (op.operands[index],)
        case _:
            return op.operands


def _argument_sources(block: Block, index: int) -> Sequence[SSAValue]:
    match op := block.parent_op():
        case k.ScanOp() if index < op.carried.data:
            return op.operands[index], k.yielded(block)[index]
        case k.WhileOp() if block is op.body.block:
            return op.operands[index], k.yielded(block)[index], *k.yielded(op.condition.block)
        case k.WhileOp():
            return (op.body.block.args[index],)
        case k.CustomOp() if block is op.rule.block:
            return ([*op.results, *op.seeded][index],)
        case k.ScanOp() | k.MapOp() | k.CustomOp():
            return (op.operands[index],)
        case _:
            return ()


def set_results(op: Operation, results: Sequence[OpResult]) -> None:
    """Add, drop or reorder results in place, so that the values which stay keep their identity."""
    for index, result in enumerate(results):
        result.index = index
    op.results = SSAValues(tuple(results))


def insert_results(op: Operation, index: int, types: Iterable[Attribute]) -> list[OpResult]:
    added = [OpResult(type, op, index) for type in types]
    set_results(op, [*op.results[:index], *added, *op.results[index:]])
    return added


def insert_operands(op: Operation, index: int, values: Sequence[SSAValue]) -> None:
    op.operands = [*op.operands[:index], *values, *op.operands[index:]]
