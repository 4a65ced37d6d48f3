"""Stores each temporary in the narrowest type that keeps all that is read from it.

In mixed precision a product's F32 sum is often only ever rounded, and an F32 value is often only a
widened half. Either way the buffer can hold the half type, and no result changes.
"""

from collections.abc import Iterator
from typing import cast

from xdsl.dialects import arith
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan.scalars import yielded
from kina.transforms.plan.memory.hazards import Access, accesses
from kina.transforms.plan.rewriting import erase


def _region_of(use: Access) -> tuple[Block, int] | None:
    """The region that takes or yields the view's element, and as which argument or result."""
    op, number = use.op, use.operand
    if isinstance(op, plan.NestOp):
        number -= op.read_count * use.is_write
        is_stored = not use.is_write or op.combiner_names[number] == plan.STORE
        return (op.body.block, number) if is_stored else None
    if not isinstance(op, plan.ContractOp):
        return None
    number -= sum(op.segments.data[: ["lhs", "rhs", "inputs", "outputs"].index(use.role)])
    region = {"lhs": op.lhs_body, "rhs": op.rhs_body}.get(use.role, op.epilogue)
    return region.block, number + (use.role == "inputs")


def _elements(argument: BlockArgument) -> list[SSAValue]:
    """The argument itself, or what is loaded from it if it is a table."""
    if not isinstance(argument.type, MemRefType):
        return [argument]
    return [use.operation.results[0] for use in argument.uses]


def _widened_from(value: SSAValue) -> Attribute | None:
    return value.owner.operands[0].type if isinstance(value.owner, arith.ExtFOp) else None


def _rounded_to(value: SSAValue) -> Iterator[Attribute | None]:
    for user in (use.operation for use in value.uses):
        yield user.results[0].type if isinstance(user, arith.TruncFOp) else None


def _narrower_type(buffer: SSAValue) -> Attribute | None:
    written: set[Attribute | None] = set()
    read: set[Attribute | None] = set()
    tables = 0
    for use in accesses(buffer):
        if isinstance(use.op, plan.AddRunsOp) and use.role == "updates":
            read.add(None)
        elif isinstance(use.op, plan.AddRunsOp) and use.op.parent is buffer.owner.parent:
            tables += 1
        elif (found := _region_of(use)) is None:
            return None
        elif use.is_write:
            written.add(_widened_from(yielded(found[0])[found[1]]))
        else:
            read.update(t for x in _elements(found[0].args[found[1]]) for t in _rounded_to(x))
    sure = [types.pop() if len(types) == 1 else None for types in (written, read)]
    # One scatter adds to each element once, so it may do the widening and the rounding itself.
    return (
        (sure[0] if tables == 1 and sure[0] == sure[1] else None) if tables else sure[0] or sure[1]
    )


def _narrow_write(block: Block, number: int, narrow: Attribute) -> None:
    end, value = cast(Operation, block.last_op), yielded(block)[number]
    if _widened_from(value) != narrow:
        Rewriter.insert_op(rounding := arith.TruncFOp(value, narrow), InsertPoint.before(end))  # pyright: ignore[reportArgumentType]
        end.operands[number] = rounding.result
        return
    end.operands[number] = (widening := cast(Operation, value.owner)).operands[0]
    if not value.uses:
        erase(widening)


def _narrow_element(old: SSAValue, narrow: Attribute) -> None:
    wide, owner = old.type, old.owner
    point = InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
    new = Rewriter.replace_value_with_new_type(old, narrow)
    widening = arith.ExtFOp.create(operands=[new], result_types=[wide])
    for use in [use for use in new.uses if use.operation is not widening]:
        user = use.operation
        if isinstance(user, arith.TruncFOp) and user.result.type == narrow:
            user.result.replace_all_uses_with(new)
        user.operands[use.index] = widening.result
    Rewriter.insert_op(widening, point)
    for user in [use.operation for use in widening.result.uses]:
        if isinstance(user, arith.TruncFOp) and not user.result.uses:
            erase(user)
    if not widening.result.uses:
        erase(widening)


def _narrow_read(argument: BlockArgument, narrow: Attribute) -> None:
    for element in _elements(argument):
        _narrow_element(element, narrow)
    if isinstance(type := argument.type, MemRefType):
        Rewriter.replace_value_with_new_type(argument, MemRefType(narrow, type.get_shape()))


class NarrowTemporary(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.AllocOp) or plan.placement_of(op.buffer) is Placement.HOST:
            return
        while narrow := _narrower_type(op.buffer):
            for use in accesses(op.buffer):
                if found := _region_of(use):
                    block, number = found
                    if use.is_write:
                        _narrow_write(block, number, narrow)
                    else:
                        _narrow_read(block.args[number], narrow)
            type = plan.buffer_type(narrow, plan.size_of(op.buffer), plan.DEVICE)
            Rewriter.replace_value_with_new_type(op.buffer, type)
