"""Loop nests, and the kernels that they are fused into."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, MemRefType, StringAttr, UnitAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from kina.dialects.kina.base import IntAttr, require
from kina.dialects.kina.types import Placement, Shape, upstream_shape
from kina.dialects.plan.access import AccessOp, var_view_def
from kina.dialects.plan.buffers import AllocOp, element_of
from kina.dialects.plan.contraction import ContractOp
from kina.dialects.plan.scalars import REDUCTIONS, STORE, verify_body, yielded
from kina.dialects.plan.views import View
from kina.dialects.reshaping import may_move


def table_type(view: View) -> MemRefType:
    """That of the argument through which the body of a nest reads a table."""
    return MemRefType(element_of(view.buffer), upstream_shape(view.shape))


@irdl_op_definition
class NestOp(AccessOp):
    """A loop nest: `linalg.generic`, with strides for indexing maps.

    `inputs` and `outputs` have the shape of the loops. The body takes an element of each input and
    then each of `tables` as a memref, which it indexes as it likes. It yields an element for each
    output. An output's combiner is `store`, or the `arith` op that reduces the axes where its
    stride is 0.
    """

    name = "plan.nest"
    inputs = var_view_def()
    tables = var_view_def()
    outputs = var_view_def(written=True)
    combiners = prop_def(ArrayAttr[StringAttr])
    body = region_def("single_block")

    @classmethod
    def of(
        cls,
        inputs: Sequence[View],
        outputs: Sequence[View],
        body: Block,
        combiners: Sequence[str] = (),
        tables: Sequence[View] = (),
    ) -> Self:
        """Without `combiners`, every output is stored."""
        names = ArrayAttr([StringAttr(name) for name in combiners or [STORE] * len(outputs)])
        return cls.on(inputs, tables, outputs, regions=[Region(body)], combiners=names)

    @property
    def shape(self) -> Shape:
        return self.layouts.data[-1].shape

    @property
    def loop_views(self) -> list[View]:
        """The inputs and then the outputs: all that move with the loops."""
        inputs, _, outputs = self.groups
        return inputs + outputs

    def set_loop_views(self, views: Sequence[View]) -> None:
        count = self.segments.data[0]
        self.set_views([*views[:count], *self.tables, *views[count:]])

    @property
    def parallel_axes(self) -> list[int]:
        """Those that no output reduces, in the order in which the first output lies in memory."""
        outputs = self.outputs
        return [a for a in outputs[0].memory_order if all(view.strides[a] for view in outputs)]

    @property
    def combiner_names(self) -> list[str]:
        return [name.data for name in self.combiners]

    @property
    def reduces(self) -> bool:
        return any(name.data != STORE for name in self.combiners)

    @property
    def yielded(self) -> Sequence[SSAValue]:
        return yielded(self.body.block)

    def verify_views(self) -> None:
        inputs, tables, outputs = self.groups
        require(bool(outputs), "needs an output")
        agree = all(view.shape == self.shape for view in inputs + outputs)
        require(agree, "its inputs and outputs must have one shape")
        require(len(self.combiners) == len(outputs), "needs a combiner for each output")
        for view, name in zip(outputs, self.combiner_names, strict=True):
            require(name == STORE or name in REDUCTIONS, f"cannot combine with {name}")
            repeats = any(may_move(size) and not stride for size, stride in view.axes)
            require(name != STORE or not repeats, "stores to one element several times")
        arguments = [element_of(view.buffer) for view in inputs]
        arguments += map(table_type, tables)
        results = [element_of(view.buffer) for view in outputs]
        verify_body("the body", self.body.block, arguments, results)

    def print(self, printer: Printer) -> None:
        self.print_groups(printer)
        printer.print_string(f" {self.combiners} ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        groups = cls.parse_groups(parser)
        combiners = parser.parse_attribute()
        return cls.on(*groups, regions=[parser.parse_region()], combiners=combiners)


@irdl_op_definition
class KernelOp(IRDLOperation):
    """Work that runs as one pass over memory, with the temporaries that only it uses.

    Its nests share their first `outer` axes, and run one after another on a few rows at a time. A
    target that keeps accumulators in memory may put a contraction first: the nest then runs on
    each finished block. Outlining leaves a launch in place of the nests, unless the kernel is
    `unrolled`: then its function runs them itself.
    """

    name = "plan.kernel"
    outer = prop_def(IntAttr)
    unrolled = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = "`outer` $outer (`unrolled` $unrolled^)? attr-dict-with-keyword $body"

    def __init__(self, ops: Sequence[Operation], outer: int):
        super().__init__(properties={"outer": IntAttr(outer)}, regions=[Region(Block(ops))])

    @property
    def nests(self) -> list[NestOp]:
        return [op for op in self.body.block.ops if isinstance(op, NestOp)]

    @property
    def temporaries(self) -> list[AllocOp]:
        return [op for op in self.body.block.ops if isinstance(op, AllocOp)]

    @property
    def product(self) -> ContractOp | None:
        return next((op for op in self.body.block.ops if isinstance(op, ContractOp)), None)

    @property
    def placement(self) -> Placement:
        return next(op for op in self.body.block.ops if isinstance(op, AccessOp)).placement

    def verify_(self) -> None:
        ops = [op for op in self.body.block.ops if not isinstance(op, AllocOp)]
        is_work = bool(ops) and all(isinstance(op, AccessOp) for op in ops)
        require(is_work, "holds work on views, and nothing else but temporaries")
        rows = {nest.shape[: self.outer.data] for nest in self.nests}
        agree = len(rows) <= 1 and all(len(shape) == self.outer.data for shape in rows)
        require(agree, f"its nests must share their first {self.outer.data} axes")
