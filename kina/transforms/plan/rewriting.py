"""Ways to walk and edit a plan."""

from collections.abc import Iterator, Sequence
from typing import cast

from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.kina.base import SizeAttr
from kina.dialects.kina.module import is_public
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import identity_body, replace_body
from kina.symbolic import Size, product

PARAMETERS_ATTRIBUTE = "plan.parameters"
"""How many of a planned function's buffers are parameters. The rest are its results."""

RUNS_ATTRIBUTE = "plan.runs"
"""On how many iterations of its loop a branch is taken, where that is known."""

LOOPS = (scf.ForOp, scf.WhileOp)


def planned_functions(module: ModuleOp) -> list[func.FuncOp]:
    """The exports. Other functions are outlined kernels."""
    functions = [cast(func.FuncOp, op) for op in module.ops if is_public(op)]
    for function in functions:
        if PARAMETERS_ATTRIBUTE not in function.attributes:
            name = function.sym_name.data
            raise DiagnosticException(f"@{name} is not a plan: run kina-bufferize first")
    return functions


def parameter_count(function: func.FuncOp) -> int:
    return cast(IntegerAttr, function.attributes[PARAMETERS_ATTRIBUTE]).value.data


def blocks_in(op: Operation) -> Iterator[Block]:
    """The blocks of a function, a loop or a branch, outermost first. A kernel is not entered."""
    for block in (block for region in op.regions for block in region.blocks):
        yield block
        for inner in list(block.ops):
            if inner.regions and inner.dialect_name() != "plan":
                yield from blocks_in(inner)


def steps_in(op: Operation) -> list[Operation]:
    """The ops that the host runs or launches, in the order of the text."""
    steps: list[Operation] = []
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.ops):
        steps.append(inner)
        if inner.regions and inner.dialect_name() != "plan":
            steps += steps_in(inner)
    return steps


def rewrite_steps(module: ModuleOp, patterns: Sequence[RewritePattern]) -> None:
    """Tries each pattern once on each step. xDSL's walker would visit every scalar op too."""
    for pattern in patterns:
        for op in (op for function in planned_functions(module) for op in steps_in(function)):
            if op.parent is not None:
                pattern.match_and_rewrite(op, PatternRewriter(op))


def enclosing_loops(op: Operation) -> Iterator[Operation]:
    """Innermost first."""
    while (parent := op.parent_op()) is not None:
        if isinstance(op := parent, LOOPS):
            yield op


def iterations_of(loop: Operation) -> Size:
    """A `while` counts as one."""
    if not isinstance(loop, scf.ForOp):
        return 1
    if isinstance(loop.ub.owner, plan.SizeOp):
        return loop.ub.owner.size.data
    return cast(IntegerAttr, cast(arith.ConstantOp, loop.ub.owner).value).value.data


def runs_of(op: Operation) -> Size:
    """In one call. A branch counts as taken, unless it says how often it is."""
    counts = [iterations_of(loop) for loop in enclosing_loops(op)]
    if isinstance(runs := cast(Operation, op.parent_op()).attributes.get(RUNS_ATTRIBUTE), SizeAttr):
        counts[0] = runs.data
    return product(counts)


def is_leaf_copy(copy: plan.CopyOp) -> bool:
    """Whether it takes elements of a parameter to the same places in a result like it."""
    source, target = copy.views
    old, new = source.buffer, target.buffer
    if not (isinstance(old, BlockArgument) and isinstance(new, BlockArgument)):
        return False
    count = parameter_count(cast(func.FuncOp, old.block.parent_op()))
    return old.index < count and old.type == new.type and source.layout == target.layout


def insert_before(step: Operation, *new: Operation) -> None:
    """The new ops take the source location of `step`."""
    for op in new:
        op.location = step.location
    Rewriter.insert_op(new, InsertPoint.before(step))


def insert_after(step: Operation, *new: Operation) -> None:
    for op in new:
        op.location = step.location
    Rewriter.insert_op(new, InsertPoint.after(step))


def erase(op: Operation) -> None:
    cast(Block, op.parent).erase_op(op)


def allocate(before: Operation, element: Attribute, shape: Sequence[Size], beside: View) -> View:
    """A new temporary, in the memory that holds `beside`."""
    alloc = plan.AllocOp.of(element, product(shape), plan.space_of(beside.buffer))
    insert_before(before, alloc)
    return View.dense(alloc.buffer, shape)


def readers(buffer: SSAValue, writer: Operation) -> Iterator[tuple[plan.AccessOp, int]]:
    """Each other op that uses `buffer`, and the position of its view."""
    for use in buffer.uses:
        if use.operation is not writer:
            yield cast(plan.AccessOp, use.operation), use.index


def copy_as_nest(copy: plan.CopyOp) -> NestOp:
    source, target = copy.views
    nest = NestOp.of([source], [target], identity_body(plan.element_of(source.buffer)))
    nest.location = copy.location
    return nest


def copy_to_kernel(copy: plan.CopyOp) -> plan.KernelOp:
    """Replaces a copy by a kernel that does the same."""
    kernel = plan.KernelOp([copy_as_nest(copy)], 0)
    insert_before(copy, kernel)
    erase(copy)
    return kernel


def detach_epilogue(op: ContractOp, sums: View) -> NestOp:
    """Has `op` write `sums` and nothing else. Gives the nest that does the rest, not yet placed."""
    body, outputs = op.epilogue.clone().detach_block(0), op.outputs
    end = cast(Operation, body.last_op)
    kept = [n for n, view in enumerate(outputs) if not (op.stores_the_sum(n) and view == sums)]
    end.operands = [end.operands[n] for n in kept]
    nest = NestOp.of([sums, *op.inputs], [outputs[n] for n in kept], body)
    nest.location = op.location
    replace_body(op.epilogue, identity_body(op.accumulator))
    op.set_groups([op.lhs, op.rhs, [], [sums]])
    return nest
