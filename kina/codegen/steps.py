"""Describes each step of a planned function, for `kinac --report` and `--profile`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Block, Operation

from kina.codegen.bodies import Step
from kina.dialects import plan
from kina.dialects.plan import NestOp
from kina.symbolic import Size, product, typical
from kina.transforms.plan.estimates import bytes_of, operations
from kina.transforms.plan.memory.hazards import accesses
from kina.transforms.plan.memory.updates import LEAST_ELEMENTS
from kina.transforms.plan.rewriting import enclosing_loops, is_leaf_copy, runs_of

WHOLE_CARRY = "(of a whole carry, on every iteration)"
UNLESS_IN_PLACE = "(skipped when the parameter is also passed as the result)"

_MOST_NAMES = 6
_PLUMBING = ("constant", "yield", "index_cast", "extsi", "extui", "trunci", "bitcast")


class Work(NamedTuple):
    summary: str
    operations: Size
    traffic: Size


def _size(size: Size) -> str:
    """One word, in which a run-time size stands apart."""
    return str(size) if isinstance(size, int) else f"({size})".replace(" ", "")


def _sizes(shape: Sequence[Size]) -> str:
    return "x".join(map(_size, shape)) or "scalar"


def _names(bodies: Iterable[Block], first: Sequence[str] = ()) -> str:
    """The most telling ops."""
    ops = sorted((op for b in bodies for op in b.ops), key=lambda op: op.dialect_name() == "arith")
    names = [name for op in ops if (name := op.name.partition(".")[2]) not in _PLUMBING]
    distinct = list(dict.fromkeys([*first, *names])) or ["copy"]
    return " ".join(distinct[:_MOST_NAMES] + ["..."] * (len(distinct) > _MOST_NAMES))


def describe_nests(kernel: plan.KernelOp) -> Work:
    nests: list[NestOp] = kernel.nests
    views = {view for nest in nests for view in nest.loop_views}
    stored = (view for view in views if view.buffer.owner.parent_op() is not kernel)
    reductions = [f"reduce-{c}" for n in nests for c in n.combiner_names if c != plan.STORE]
    shape = max((nest.shape for nest in nests), key=lambda each: typical(product(each)))
    summary = f"{_sizes(shape)} {_names((nest.body.block for nest in nests), reductions)}"
    return Work(summary, sum(map(operations, nests)), sum(map(bytes_of, stored)))


def _of_contraction(op: plan.ContractOp) -> Work:
    batch, m, n, k = op.loops.sizes
    summary = f"matmul {_sizes((m, k, n))}" + (f" in {_size(batch)}" if op.loops.batch else "")
    views = op.lhs + op.rhs
    stored = (plan.element_of(view.buffer) for view in views if not plan.is_positions(view.buffer))
    if (types := sorted(set(map(str, stored)))) not in ([], [str(op.accumulator)]):
        summary += f" of {' '.join(types)}"
    if op.packed:
        summary += ", packed"
    if op.direct:
        summary += ", direct"
    if op.has_epilogue:
        summary += f", then {_names([op.epilogue.block])}"
    return Work(summary, 2 * batch * m * n * k, sum(map(bytes_of, op.views)))


def _of_attention(op: plan.ScoredOp) -> Work:
    """As if no score were masked."""
    (*heads, t, n), d, e = op.score_shape, op.k.shape[-1], op.v.shape[-1]
    products = d + e if isinstance(op, plan.AttentionOp) else 3 * d + 2 * e
    if isinstance(op, plan.QueryGradientOp | plan.KeyGradientOp):  # each makes the scores again
        products = 2 * d + (2 * e if isinstance(op, plan.KeyGradientOp) else e)
    summary = f"{op.name.removeprefix('plan.')} {_sizes((t, d, n))} in {_size(product(heads))}"
    return Work(summary, 2 * product(op.score_shape) * products, sum(map(bytes_of, op.views)))


def _of_kernel(kernel: plan.KernelOp) -> Work:
    work = (
        describe_nests(kernel)
        if kernel.nests
        else _work(cast(Operation, kernel.body.block.last_op))
    )
    if not kernel.product:
        return work
    # The epilogue finds the product in cache, and its arithmetic is not the matmul's.
    summary, count, traffic = _of_contraction(kernel.product)
    extra = work.traffic - bytes_of(kernel.product.outputs[0])
    return Work(f"{summary}, then {work.summary.partition(' ')[2]}", count, traffic + extra)


def _copies_a_carry(op: plan.CopyOp) -> bool:
    """Whether it moves all of a large buffer that its loop changes and keeps."""
    loop = next(enclosing_loops(op), None)
    is_small = typical(op.target.size) < LEAST_ELEMENTS
    if loop is None or is_small or any(view.dynamic for view in op.views):
        return False
    whole = (view.buffer for view in op.views if view.size == plan.size_of(view.buffer))
    outer = (buffer for buffer in whole if not loop.is_ancestor(buffer.owner))
    writers = (use.op for buffer in outer for use in accesses(buffer) if use.is_write)
    return any(map(loop.is_ancestor, writers))


def _work(op: Operation) -> Work:
    match op:
        case plan.ContractOp():
            return _of_contraction(op)
        case plan.ScoredOp():
            return _of_attention(op)
        case plan.KernelOp():
            return _of_kernel(op)
        case plan.LaunchOp():
            return Work(op.summary.data, op.operations.data, op.traffic.data)
        case plan.CumsumOp() | plan.ArgsortOp():
            source, result, *_ = op.views
            summary = f"{_sizes(source.squeezed().shape)} {op.name.removeprefix('plan.')}"
            if result.shape != source.shape:
                summary += f", first {_size(result.shape[1])}"
            return Work(summary, source.size, bytes_of(source) + bytes_of(result))
        case plan.ScatterAddOp():
            updates = op.updates
            return Work(f"{_sizes(updates.shape)} scatter_add", updates.size, 3 * bytes_of(updates))
        case plan.CopyOp() if is_leaf_copy(op):
            summary = f"{_sizes(op.target.shape)} copy {UNLESS_IN_PLACE}"
            return Work(summary, 0, 2 * bytes_of(op.target))
        case plan.CopyOp() if _copies_a_carry(op):
            summary = f"{_sizes(op.target.shape)} copy {WHOLE_CARRY}"
            return Work(summary, 0, 2 * bytes_of(op.target))
        case _:
            views = cast(plan.AccessOp, op).views
            summary = f"{_sizes(views[-1].shape)} {op.name.removeprefix('plan.')}"
            return Work(summary, 0, sum(map(bytes_of, views)))


def is_step(op: Operation) -> bool:
    """Whether `op` is work, and not a declaration or a look at one element."""
    is_work = isinstance(op, plan.AccessOp | plan.KernelOp)
    return is_work and not isinstance(op, plan.LoadOp | plan.CheckIndexOp)


def describe(op: Operation) -> Step:
    at = op.location
    line = f"{at.filename.data}:{at.line.data}" if isinstance(at, FileLineColLoc) else ""
    return Step(line, *_work(op), runs_of(op))
