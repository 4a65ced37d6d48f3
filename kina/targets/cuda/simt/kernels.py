"""The SIMT generator's kernel for a step, in which each thread has its own elements."""

from collections.abc import Sequence

from xdsl.dialects import gpu, scf
from xdsl.dialects.builtin import DenseArrayBase, UnitAttr, i32, i64
from xdsl.ir import Block, Operation, Region, SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import View
from kina.symbolic import fixed
from kina.targets.cuda.operands import Operands, accesses_of, start_of
from kina.targets.cuda.simt.matmul import emit_product
from kina.targets.cuda.simt.rows import emit_rows
from kina.targets.cuda.simt.scatter import emit_scatter_add
from kina.targets.cuda.simt.threads import GLOBAL, Grid, Kernel, Work, load, store

MOST_BLOCKS = 2**31 - 1


def _emit_checks(
    e: Builder, works: Sequence[Work], numbers: Sequence[int], flag: View, report: View
) -> Grid:
    """The last to store is the first that fails."""
    for (op, (view,)), number in reversed(list(zip(works, numbers, strict=True))):
        assert isinstance(op, plan.CheckIndexOp)
        index = load(e, view, [])
        if index.type != i64:
            index = e.convert("extui" if op.unsigned else "extsi", index, i64)

        def fail(e: Builder, index: SSAValue = index, number: int = number) -> list[SSAValue]:
            for target, value in (
                (flag, number),
                (report, number),
                (report._replace(offset=1), index),
            ):
                word = value if isinstance(value, SSAValue) else e.constant(value, i64)
                store(e, word, target.with_axes([]), [])
            return []

        e.when(e.compare("uge", index, fixed(op.limit.data)), fail)
    return Grid(1, 1)


def _emit(kernel: Kernel, step: Operation, works: Sequence[Work]) -> Grid:
    if isinstance(step, plan.ScatterAddOp):
        return emit_scatter_add(kernel, works[0])
    if isinstance(step, plan.ContractOp):
        return emit_product(kernel, works[0])
    assert isinstance(step, plan.KernelOp), f"the SIMT generator has no kernel for {step.name}"
    return emit_rows(kernel, works, step.outer.data)


def define_kernel(
    name: str,
    steps: Sequence[Operation],
    operands: Operands,
    status: Sequence[View],
    check_numbers: Sequence[int],
) -> tuple[list[Operation], Grid]:
    """The kernel and its shared buffers. Only index checks may be several steps.

    `status` is nothing; or the flag, while which is set it does nothing; or that and the report.
    """
    types = [
        plan.buffer_type(plan.element_of(start.buffer), extent, GLOBAL)
        for start, extent in operands.extents.items()
    ]
    body = Block(arg_types=types)
    arguments = dict(zip(operands.extents, body.args, strict=True))

    def moved(view: View) -> View:
        argument = arguments.get(start_of(view))
        return view if argument is None else View(argument, view.shape, view.strides)

    works = [Work(op, [*map(moved, op.views)]) for step in steps for op in accesses_of(step)]
    kernel = Kernel(name, inner := Block() if status else body, works)
    if isinstance(steps[0], plan.CheckIndexOp):
        grid = _emit_checks(kernel.e, works, check_numbers, *map(moved, status))
    else:
        grid = _emit(kernel, steps[0], works)
    if status:
        e = Builder.at_end(body)
        inner.add_op(scf.YieldOp())
        is_clear = e.compare("eq", load(e, moved(status[0]), []), 0)
        e.add(scf.IfOp(is_clear, [], Region(inner), Region()))
    body.add_op(gpu.ReturnOp([]))

    function = gpu.FuncOp(name, (types, []), Region(body))
    function.attributes["gpu.kernel"] = UnitAttr()  # MLIR ignores xDSL's spelling
    # Told the sizes, LLVM narrows the arithmetic and the assembler budgets the registers.
    for which, size in ("block", grid.threads), ("grid", min(grid.blocks, MOST_BLOCKS)):
        function.attributes[f"known_{which}_size"] = DenseArrayBase.from_list(i32, [size, 1, 1])
    return [*kernel.shared_buffers, function], grid
