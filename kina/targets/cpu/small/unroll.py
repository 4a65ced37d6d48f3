"""kina-unroll-small-steps: lets a loop whose body works on a few numbers keep them in registers.

Such a step is not outlined: `straight_line.py` writes it out in its function. A buffer that only
those steps use is a local variable of that function, which LLVM takes apart into registers.
"""

from collections.abc import Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr, bf16
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kina.codegen.math import FUNCTIONS
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import arithmetic, evaluate
from kina.symbolic import at_most, fixed, is_fixed
from kina.targets.cpu.small.elements import has_bf16
from kina.targets.cpu.small.product_shapes import is_small_product
from kina.transforms.plan.rewriting import (
    allocate,
    copy_to_kernel,
    detach_epilogue,
    enclosing_loops,
    erase,
    insert_before,
    planned_functions,
    steps_in,
)

_MOST_POINTS = 64
"""Of a nest whose vectors would be nearly empty, or filled a lane at a time."""
_MOST_IN_A_ROW = 9
"""A longer run of elements is better done on vectors."""
_MOST_FUNCTION_POINTS = 4
"""Of a nest that has a function such as `exp`, whose vectors pay sooner."""
_MOST_OPS = 1024
"""That one kernel may become."""
_MOST_LOCAL_ELEMENTS, _MOST_LOCAL_BYTES = 128, 1 << 15
"""Of one local buffer, and of all those of a function, which are on the caller's stack."""


def _are_few(views: Sequence[View], looks_up: bool = False) -> bool:
    """For the views of one loop nest."""
    if not all(is_fixed((*view.shape, *view.strides)) for view in views):
        return False
    longest = max(map(fixed, plan.coalesced(views)[0].shape), default=1)
    return 0 < fixed(views[0].size) <= _MOST_POINTS and (looks_up or longest <= _MOST_IN_A_ROW)


def _unrolled_length(nest: NestOp) -> int | None:
    """About how many ops it would be, if it suits."""
    body, tables = nest.body.block, nest.tables
    has_plain_tables = all(
        is_fixed(view.strides) and plan.element_of(view.buffer) != bf16 for view in tables
    )
    if has_bf16(body) or not has_plain_tables or not _are_few(nest.loop_views, bool(tables)):
        return None
    points, ops = fixed(nest.outputs[0].size), arithmetic(body)
    if points > _MOST_FUNCTION_POINTS and any(op.name in FUNCTIONS for op in ops):
        return None
    return points * (len(ops) + len(nest.views))


def _is_small(op: Operation) -> bool:
    if not isinstance(op, plan.AccessOp | plan.KernelOp) or op.placement is not Placement.HOST:
        return False
    match op:
        case plan.CopyOp():
            return plan.element_of(op.source.buffer) != bf16 and _are_few(op.views)
        case ContractOp():
            bodies = [region.block for region in op.regions]
            is_cheap = all(len(body.ops) * _MOST_POINTS <= _MOST_OPS for body in bodies)
            return is_cheap and is_small_product(op) and _are_few(op.over_all_loops())
        case plan.KernelOp() if not op.product:
            lengths = [_unrolled_length(nest) for nest in op.nests]
            return all(lengths) and sum(filter(None, lengths)) <= _MOST_OPS
        case _:
            return False


def _product_to_kernel(op: ContractOp) -> plan.KernelOp:
    ops: list[Operation] = []
    if op.has_epilogue:
        sums = allocate(op, op.accumulator, op.outputs[0].shape, op.outputs[0])
        ops.append(detach_epilogue(op, sums))
    *factors, sums = op.over_all_loops()
    body, split = Block(arg_types=[plan.element_of(view.buffer) for view in factors]), len(op.lhs)
    (left,) = evaluate(op.lhs_body.block, body.args[:split], body.add_op)
    (right,) = evaluate(op.rhs_body.block, body.args[split:], body.add_op)
    body.add_op(plan.YieldOp(Builder.at_end(body)("mulf", left, right)))
    insert_before(
        op, kernel := plan.KernelOp([NestOp.of(factors, [sums], body, ["addf"]), *ops], 0)
    )
    erase(op)
    return kernel


def _unroll(op: Operation) -> plan.KernelOp:
    if isinstance(op, ContractOp):
        op = _product_to_kernel(op)
    elif isinstance(op, plan.CopyOp):
        op = copy_to_kernel(op)
    assert isinstance(op, plan.KernelOp)
    op.unrolled = UnitAttr()
    return op


def _users(buffer: SSAValue) -> Iterator[Operation]:
    """The steps that use it."""
    for use in buffer.uses:
        parent = use.operation.parent_op()
        yield parent if isinstance(parent, plan.KernelOp) else use.operation


def _is_inline(step: Operation) -> bool:
    is_unrolled = isinstance(step, plan.KernelOp) and step.unrolled is not None
    return is_unrolled or isinstance(step, plan.LoadOp | plan.CheckIndexOp)


def _unroll_small_steps(function: func.FuncOp) -> None:
    in_loops = (op for op in steps_in(function) if any(enclosing_loops(op)))
    kernels = [_unroll(op) for op in in_loops if _is_small(op)]
    used = (view.buffer for kernel in kernels for nest in kernel.nests for view in nest.views)
    room = _MOST_LOCAL_BYTES
    for buffer in dict.fromkeys(used):
        alloc, size = buffer.owner, plan.size_of(buffer)
        if not isinstance(alloc, plan.AllocOp) or isinstance(alloc.parent_op(), plan.KernelOp):
            continue
        # What sets a carry before its loop, or reads it afterwards, must not keep it in memory.
        others = [step for step in dict.fromkeys(_users(buffer)) if not _is_inline(step)]
        if room > 0 and at_most(size, _MOST_LOCAL_ELEMENTS) and all(map(_is_small, others)):
            for step in others:
                _unroll(step)
            alloc.local = UnitAttr()
            room -= fixed(size) * plan.itemsize(buffer)


class UnrollSmallStepsPass(ModulePass):
    """In loops, mark the host's steps on a few numbers as unrolled, and their buffers as local."""

    name = "kina-unroll-small-steps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in planned_functions(op):
            _unroll_small_steps(function)
