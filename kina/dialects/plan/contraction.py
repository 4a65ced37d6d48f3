"""The contraction: a product, with the elementwise work before and after it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Region
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, region_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kina.dialects.kina.base import IntsAttr, require
from kina.dialects.kina.types import Shape
from kina.dialects.plan.access import AccessOp, var_view_def
from kina.dialects.plan.buffers import element_of
from kina.dialects.plan.scalars import identity_body, is_identity, verify_body, yielded
from kina.dialects.plan.views import View, coalesced_by_kind
from kina.symbolic import Size, product


class Loops(NamedTuple):
    """The sizes of a contraction's loops. Each kind has any number of them, none included."""

    batch: Shape
    rows: Shape
    columns: Shape
    reduction: Shape

    @property
    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The count of matrices, and their m, n and k."""
        batch, m, n, k = map(product, self)
        return batch, m, n, k


_KINDS = {"lhs": (0, 1, 3), "rhs": (0, 3, 2), "inputs": (0, 1, 2), "outputs": (0, 1, 2)}
"""For each named operand, which of `Loops` give the axes of its views."""
_MARKS = ("packed", "direct")


@irdl_op_definition
class ContractOp(AccessOp):
    """`outputs = epilogue(sum(lhs_body(lhs) * rhs_body(rhs)), inputs)`, summed in any order.

    | Views | Their axes |
    |---|---|
    | `lhs` | batch, rows, reduction |
    | `rhs` | batch, reduction, columns |
    | `inputs`, `outputs` | batch, rows, columns |

    `ranks` counts the batch, row, column and reduction axes. With several of a kind, the windows
    of a convolution and the blocks of packed weights are only strides.

    Views have their own storage types. The prologue of an operand, `lhs_body` or `rhs_body`, takes
    an element of each of its views, and yields one of type `accumulator`. The epilogue takes the
    sum and an element of each of `inputs`, and yields an element for each of `outputs`. The text
    leaves out a region that does nothing.

    With `packed`, each matrix of `rhs` is stored as the CPU's panels, in the memory that its view
    covers. Only memory is planned after a contraction is marked so. With `direct`, the CPU runs it
    in a kernel of its own.
    """

    name = "plan.contract"
    lhs = var_view_def()
    rhs = var_view_def()
    inputs = var_view_def()
    outputs = var_view_def(written=True)
    ranks = prop_def(IntsAttr)
    accumulator = prop_def(Attribute)
    packed = opt_prop_def(UnitAttr)
    direct = opt_prop_def(UnitAttr)
    lhs_body = region_def("single_block")
    rhs_body = region_def("single_block")
    epilogue = region_def("single_block")

    @classmethod
    def product(cls, lhs: View, rhs: View, result: View) -> Self:
        """A plain product of `[..batch, m, k]` and `[..batch, k, n]`."""
        type, ranks = element_of(result.buffer), IntsAttr((len(result.shape) - 2, 1, 1, 1))
        regions = [Region(identity_body(type)) for _ in range(3)]
        return cls.on([lhs], [rhs], [], [result], regions=regions, ranks=ranks, accumulator=type)

    @property
    def loops(self) -> Loops:
        batch, rows, _, _ = self.ranks.data
        left, result = self.layouts.data[0].shape, self.layouts.data[-1].shape
        split = batch + rows
        return Loops(result[:batch], result[batch:split], result[split:], left[split:])

    @property
    def has_epilogue(self) -> bool:
        return not is_identity(self.epilogue.block)

    def stores_the_sum(self, output: int) -> bool:
        """Whether an output is the accumulator itself, so that a target may accumulate in it."""
        return yielded(self.epilogue.block)[output] is self.epilogue.block.args[0]

    def _loops_of(self, name: str) -> list[int]:
        """The loop of each axis of that operand, as a position among all of `Loops`."""
        ranks = self.ranks.data
        return [sum(ranks[:kind]) + axis for kind in _KINDS[name] for axis in range(ranks[kind])]

    def loop_of(self, name: str, axis: int) -> int:
        """Which of all the loops moves along that axis of the operand `name`."""
        return self._loops_of(name)[axis]

    def over_all_loops(self) -> list[View]:
        """Each view with an axis for every loop, in the order of `Loops`."""
        sizes = [size for shape in self.loops for size in shape]
        spread: list[View] = []
        for name, views in zip(_KINDS, self.groups, strict=True):
            for view in views:
                strides = dict(zip(self._loops_of(name), view.strides, strict=True))
                spread.append(view.with_axes((s, strides.get(n, 0)) for n, s in enumerate(sizes)))
        return spread

    def set_loops(self, views: Sequence[View], ranks: Sequence[int]) -> None:
        """The inverse of `over_all_loops`, for loops that have been split or merged."""
        self.ranks = IntsAttr(tuple(ranks))
        self.set_views([v.permuted(self._loops_of(self.role(n))) for n, v in enumerate(views)])

    def split_loop(self, loop: int, inner: Size) -> None:
        ranks = list(self.ranks.data)
        ranks[next(kind for kind in range(4) if loop < sum(ranks[: kind + 1]))] += 1
        self.set_loops([view.split(loop, inner) for view in self.over_all_loops()], ranks)

    def merge_loops(self) -> None:
        """Leaves as few loops as will do, but at least one for rows, columns and the reduction."""
        self.set_loops(*coalesced_by_kind(self.over_all_loops(), self.ranks.data))

    def verify_views(self) -> None:
        lhs, rhs, inputs, outputs = groups = self.groups
        require(bool(lhs and rhs and outputs), "needs a view for each operand, and an output")
        require(len(self.ranks.data) == 4, "needs four ranks")
        loops = self.loops
        require(tuple(map(len, loops)) == self.ranks.data, "its ranks do not match its views")
        for (name, kinds), views in zip(_KINDS.items(), groups, strict=True):
            shape = tuple(size for kind in kinds for size in loops[kind])
            agree = all(view.shape == shape for view in views)
            require(agree, f"`{name}` must have the shape {list(shape)}")

        def types(views: Sequence[View]) -> list[Attribute]:
            return [element_of(view.buffer) for view in views]

        verify_body("the left prologue", self.lhs_body.block, types(lhs), [self.accumulator])
        verify_body("the right prologue", self.rhs_body.block, types(rhs), [self.accumulator])
        arguments = [self.accumulator, *types(inputs)]
        verify_body("the epilogue", self.epilogue.block, arguments, types(outputs))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" <{', '.join(map(str, self.ranks.data))}> in {self.accumulator}")
        printer.print_string("".join(f" {mark}" for mark in _MARKS if mark in self.properties))
        operands = ("lhs",), ("rhs",), ("inputs", "outputs")
        for names, region in zip(operands, self.regions, strict=True):
            self.print_groups(printer, *names)
            if not is_identity(region.block):
                printer.print_string(" ")
                printer.print_region(region)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        ranks = IntsAttr(IntsAttr.parse_parameter(parser))
        parser.parse_keyword("in")
        type = parser.parse_type()
        marks = {mark: UnitAttr() for mark in _MARKS if parser.parse_optional_keyword(mark)}
        groups: list[list[View]] = []
        regions: list[Region] = []
        for name in _KINDS:
            groups.append(cls.parse_group(parser, name))
            if name != "inputs":
                regions.append(parser.parse_optional_region() or Region(identity_body(type)))
        op = cls.on(*groups, regions=regions, ranks=ranks, accumulator=type)
        op.properties.update(marks)
        return op
