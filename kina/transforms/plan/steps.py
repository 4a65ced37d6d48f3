"""Describes each step of a planned function, for `kinac --report` and `--profile`."""

import math
from typing import cast

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import FileLineColLoc, IntegerAttr
from xdsl.ir import Operation

from kina.codegen.bodies import Step
from kina.dialects import plan
from kina.dialects.plan import NestOp, View
from kina.targets.cpu import tiling

_MOST_NAMES = 6
_PLUMBING = ("constant", "yield", "index_cast", "extsi", "extui", "trunci", "bitcast")


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def summarise(nests: list[NestOp]) -> str:
    """The shape of a kernel, and its most telling ops."""
    ops = [op for nest in nests for op in nest.body.block.ops]
    ops.sort(key=lambda op: op.dialect_name() == "arith")
    reductions = [f"reduce-{c}" for n in nests for c in n.combiner_names if c != plan.STORE]
    names = [name for op in ops if (name := op.name.partition(".")[2]) not in _PLUMBING]
    distinct = list(dict.fromkeys(reductions + names)) or ["copy"]
    shown = distinct[:_MOST_NAMES] + ["..."] * (len(distinct) > _MOST_NAMES)
    return f"{_sizes(max((nest.shape for nest in nests), key=math.prod))} {' '.join(shown)}"


def bytes_of(view: View) -> int:
    """The bytes of the distinct elements of `view`."""
    return math.prod(size for size, stride in view.axes if stride) * plan.itemsize(view.buffer)


def _work_of_nests(kernel: plan.KernelOp) -> tuple[str, int, int]:
    nests = kernel.nests
    views = {view for nest in nests for n, view in enumerate(nest.views) if not nest.is_table(n)}
    owners = ((view, view.buffer.owner) for view in views)
    stored = (
        v
        for v, op in owners
        if op.parent_op() is not kernel and not isinstance(op, plan.PositionsOp)
    )
    return summarise(nests), sum(map(tiling.operations, nests)), sum(map(bytes_of, stored))


def _work(op: Operation) -> tuple[str, int, int]:
    match op:
        case plan.MatmulOp():
            a, _, c = op.views
            *batch, m, n = c.shape
            sizes = _sizes((m, a.shape[-1], n)) + (f" in {math.prod(batch)}" if batch else "")
            return f"matmul {sizes}", 2 * c.size * a.shape[-1], sum(map(bytes_of, op.views))
        case plan.LaunchOp():
            return op.summary.data, op.operations.data, op.traffic.data
        case plan.ScatterAddOp():
            updates = op.views[1]
            return f"{_sizes(updates.shape)} scatter_add", updates.size, 3 * bytes_of(updates)
        case plan.KernelOp():
            launch = cast(Operation, op.body.block.last_op)
            text, operations, traffic = _work_of_nests(op) if op.nests else _work(launch)
            if not op.product:
                return text, operations, traffic
            # The epilogue finds the product in cache, and its arithmetic is not the matmul's.
            product, operations, moved = _work(op.product)
            extra = traffic - bytes_of(op.product.writes[0])
            return f"{product}, then {text.partition(' ')[2]}", operations, moved + extra
        case _:
            target = cast(plan.CopyOp, op).writes[0]
            return f"{_sizes(target.shape)} copy", 0, 2 * bytes_of(target)


def _iterations(op: Operation) -> int:
    loop = op.parent_op()
    if loop is None:
        return 1
    if not isinstance(loop, scf.ForOp):
        return _iterations(loop)
    return cast(IntegerAttr, cast(arith.ConstantOp, loop.ub.owner).value).value.data * _iterations(
        loop
    )


def describe(op: Operation) -> Step:
    at = op.location
    line = f"{at.filename.data}:{at.line.data}" if isinstance(at, FileLineColLoc) else ""
    return Step(line, *_work(op), _iterations(op))
