"""Chooses how the CPU runs each step that is not a kernel of nests already."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, i64
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.kina import Placement
from kina.dialects.plan import NestOp
from kina.targets.cpu.attention.select import WidenGradients
from kina.targets.cpu.direct.blocking import Registers
from kina.targets.cpu.direct.select import SelectDirectProduct
from kina.targets.cpu.gemm.select import SelectProduct
from kina.targets.cpu.handles import bound_buffers
from kina.targets.cpu.long_reductions import ReduceInBlocks, WidenLongSums
from kina.transforms.plan.rewriting import insert_before, rewrite_steps
from kina.transforms.to_linalg.scalars import add


class ScatterRowByRow(RewritePattern):
    """A loop that adds one row on each iteration, so that repeated rows add up in order."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, plan.ScatterAddOp) or op.placement is not Placement.HOST:
            return
        indices, updates, table = op.views
        loop = Block(arg_types=[INDEX])
        e, (position,) = Builder.at_end(loop), loop.args
        element = plan.element_of(indices.buffer)
        number = e.add(plan.LoadOp.on(indices.row(position), results=[element])).element
        wide = number if element == i64 else e.convert("extui", number, i64)
        row = table.row(e.convert("index_cast", wide, INDEX))

        body = Block(arg_types=[plan.element_of(table.buffer)] * 2)
        body.add_op(plan.YieldOp(add(Builder.at_end(body), *body.args)))
        terms = [row.squeezed(), updates.row(position).squeezed()]
        kernel = e.add(plan.KernelOp([NestOp.of(terms, terms[:1], body)], 0))
        kernel.location = op.location
        loop.add_op(scf.YieldOp())
        outer = Builder(lambda new: insert_before(op, new))
        start, count = outer.constant(0), indices.size
        stop = (
            outer.constant(count)
            if isinstance(count, int)
            else outer.add(plan.SizeOp(count)).result
        )
        outer.add(scf.ForOp(start, stop, outer.constant(1), [], loop))
        rewriter.erase(op)


@dataclass(frozen=True)
class SelectKernelsPass(ModulePass):
    """Restate the host's contractions, scatters, attention and long sums as the CPU runs them."""

    name = "kina-select-kernels"
    vector_bytes: int = 32
    vector_registers: int = 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        registers = Registers(self.vector_bytes, self.vector_registers)
        rewrite_steps(op, [SelectDirectProduct(registers, bound_buffers(op))])
        rewrite_steps(op, [SelectProduct(), ScatterRowByRow(), WidenGradients()])
        rewrite_steps(op, [ReduceInBlocks(), WidenLongSums()])
