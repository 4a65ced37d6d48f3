"""Restates steps of the plan as those for which a GPU has good kernels."""

from dataclasses import dataclass

from xdsl.dialects.builtin import AnyFloat, IntegerAttr, f32, i32, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import IntAttr, IntsAttr, Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import evaluate
from kina.sizes import ceil_div, next_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.approximations import HALF_TYPES
from kina.targets.cuda.tile.memory import LONGEST_AXIS
from kina.targets.cuda.tile.product_tiles import best_parts
from kina.targets.cuda.tile.products import PARTS_ATTRIBUTE, operand_type, problem_of
from kina.transforms.plan.rewriting import (
    allocate,
    copy_to_kernel,
    detach_epilogue,
    erase,
    insert_after,
    insert_before,
    is_leaf_copy,
)

_LONGEST_FIRST_RUN, _MOST_WAYS = 1024, 32


def _arithmetic(op: ContractOp, name: str) -> str:
    return name + ("f" if isinstance(op.accumulator, AnyFloat) else "i")


class CopyByKernel(RewritePattern):
    """A kernel can be one of several in a launch, and can obey a failed index check.

    The copy of a parameter to a result is left to the driver, since a call in place skips it.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.CopyOp) or op.placement is Placement.HOST or op.is_transfer:
            return
        if not (is_leaf_copy(op) and op.is_contiguous):
            copy_to_kernel(op)


class MultiplyVectorAsRows(RewritePattern):
    """A matrix times a vector only waits for memory, so it is a reduction like any other."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is Placement.HOST:
            return
        _, m, n, depth = all_fixed(op.loops.sizes)
        if min(m, n) > 1 or depth == 1:
            return
        operands, outer = op.over_all_loops()[: len(op.lhs + op.rhs)], sum(op.ranks.data[:3])
        body = Block(arg_types=[plan.element_of(view.buffer) for view in operands])
        (x,) = evaluate(op.lhs_body.block, body.args[: len(op.lhs)], body.add_op)
        (y,) = evaluate(op.rhs_body.block, body.args[len(op.lhs) :], body.add_op)
        body.add_op(plan.YieldOp(Builder.at_end(body)(_arithmetic(op, "mul"), x, y)))

        sums = allocate(op, op.accumulator, op.outputs[0].shape, op.outputs[0])
        totals = sums.with_axes([*sums.axes, *((size, 0) for size in op.loops.reduction)])
        product = NestOp.of(operands, [totals], body, [_arithmetic(op, "add")])
        product.location = op.location
        epilogue, alloc = detach_epilogue(op, sums), sums.buffer.owner
        assert isinstance(alloc, Operation)
        alloc.detach()
        insert_before(op, plan.KernelOp([alloc, product, epilogue], outer))
        erase(op)


@dataclass
class SplitLongAxis(RewritePattern):
    """A product with few tiles is made in parts, which a second kernel adds in a fixed order."""

    gpu: Gpu

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, ContractOp) or op.placement is Placement.HOST or not operand_type(op):
            return
        parts = best_parts(problem_of(op), problem_of(op, has_epilogue=False), self.gpu)
        if parts == 1:
            return
        partial = allocate(op, op.accumulator, (parts, *op.outputs[0].shape), op.outputs[0])
        first = partial.with_axes(partial.axes[1:])
        terms = [first._replace(offset=part * first.size) for part in range(parts)]
        epilogue = detach_epilogue(op, first)
        others = epilogue.inputs[1:]
        body = Block(arg_types=[plan.element_of(view.buffer) for view in terms + others])
        e, total = Builder.at_end(body), body.args[0]
        for term in body.args[1:parts]:
            total = e(_arithmetic(op, "add"), total, term)
        results = evaluate(epilogue.body.block, [total, *body.args[parts:]], body.add_op)
        body.add_op(plan.YieldOp(*results))
        summing = NestOp.of(terms + others, epilogue.outputs, body)
        summing.location = op.location
        epilogue.erase()
        insert_after(op, plan.KernelOp([summing], 0))

        def repeated(views: list[View]) -> list[View]:
            return [view.with_axes([(parts, 0), *view.axes]) for view in views]

        batch, *others = op.ranks.data
        op.set_groups([repeated(op.lhs), repeated(op.rhs), [], [partial]])
        op.ranks = IntsAttr((batch + 1, *others))
        op.attributes[PARTS_ATTRIBUTE] = IntegerAttr(parts, i32)


class SplitAttentionGradient(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.AttentionGradientOp) or op.placement is Placement.HOST:
            return
        read = op.q, op.k, op.v, op.result, op.peak, op.total, op.cotangent, op.inputs
        delta = allocate(op, op.score_type, op.peak.shape, op.peak)
        first, second = ([region.clone() for region in op.regions] for _ in range(2))
        insert_before(op, plan.QueryGradientOp.on(*read, op.dq, delta, regions=first))
        insert_before(op, plan.KeyGradientOp.on(*read, delta, op.dk, op.dv, regions=second))
        erase(op)


def sort_rows(before: Operation, keys: View) -> tuple[View, View]:
    """Inserts a stable sort of each row. Gives the sorted keys, and where each of them stood."""
    length, run, order = fixed(keys.shape[-1]), 1, list[View]()
    while run < length or not order:
        needed = next_power_of_two(ceil_div(length, run))
        most = _MOST_WAYS if run > 1 else _LONGEST_FIRST_RUN
        if run == 1 and needed > most:  # comparing all pairs costs more than merging does
            most = max(min(needed // _MOST_WAYS, most // 2), _MOST_WAYS)
        types = plan.element_of(keys.buffer), i32
        merged = [allocate(before, type, keys.shape, keys) for type in types]
        ways = min(needed, most)
        insert_before(
            before, plan.MergeRunsOp.on(keys, order, *merged, run=IntAttr(run), ways=IntAttr(ways))
        )
        keys, order, run = merged[0], merged[1:], run * ways
    return keys, order[0]


def _as_ordered_integer(e: Builder, x: SSAValue) -> SSAValue:
    """A signed integer that sorts as `x` does. The zeros are equal, and NaN is the largest."""
    if not isinstance(x.type, AnyFloat):
        return x
    integer = i32 if x.type == f32 else i64
    largest = (1 << integer.bitwidth - 1) - 1
    size = e("andi", e.convert("bitcast", x, integer), largest)
    ordered = e.select(e.compare("olt", x, 0), e("subi", e.constant(0, integer), size), size)
    return e.select(e.compare("uno", x, x), largest, ordered)


class SortByMerging(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.ArgsortOp) or op.placement is Placement.HOST:
            return
        source, target = (view.permuted((0, 2, 1)) for view in (op.keys, op.order))
        body = Block(arg_types=[plan.element_of(source.buffer)])
        key = _as_ordered_integer(e := Builder.at_end(body), body.args[0])
        body.add_op(plan.YieldOp(e("xori", key, -1) if op.descending else key))
        keys = allocate(op, key.type, source.shape, source)
        nest = NestOp.of([source], [keys], body)
        nest.location = op.location
        insert_before(op, plan.KernelOp([nest], 0))
        _, order = sort_rows(op, keys)
        first = order.with_axes(zip(target.shape, order.strides, strict=True))
        insert_before(op, copy := plan.CopyOp.on(first, target))
        copy_to_kernel(copy)
        erase(op)


class ScatterInOrderOfIndices(RewritePattern):
    """Once the indices are sorted, each row's updates lie together, and one block can own them."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.ScatterAddOp) or op.placement is Placement.HOST:
            return
        if max(fixed(op.updates.size), fixed(op.table.shape[0])) < LONGEST_AXIS:
            indices, order = sort_rows(op, op.indices)
            stored = plan.element_of(op.table.buffer)
            wide = f32 if stored in HALF_TYPES else stored
            insert_before(
                op, plan.AddRunsOp.on(indices, order, op.updates, op.table, accumulator=wide)
            )
            erase(op)
