"""The ops that move or print elements, check an index, or call an outlined kernel."""

from xdsl.dialects.builtin import IntegerType, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, result_def

from kina.dialects.kina import DType, Placement
from kina.dialects.kina.base import SizeAttr, require, require_types
from kina.dialects.kina.module import describe_location
from kina.dialects.kina.types import SizesAttr
from kina.dialects.plan.access import AccessOp, var_view_def, view_def
from kina.dialects.plan.buffers import element_of, space_of
from kina.dialects.plan.views import View
from kina.symbolic import less


def _require_integers(view: View, rank: int) -> None:
    is_integer = isinstance(element_of(view.buffer), IntegerType)
    require(is_integer and len(view.shape) == rank, f"needs integers of rank {rank}")


@irdl_op_definition
class CopyOp(AccessOp):
    """Copies one view to another of the same shape. Between memory spaces, both are dense."""

    name = "plan.copy"
    source = view_def()
    target = view_def(written=True)

    @property
    def is_transfer(self) -> bool:
        return space_of(self.operands[0]) != space_of(self.operands[1])

    @property
    def is_contiguous(self) -> bool:
        return all(view.is_dense for view in self.views)

    def verify_views(self) -> None:
        source, target = self.views
        require(source.shape == target.shape, "its views must have one shape")
        require_types("a target", [element_of(target.buffer)], [element_of(source.buffer)])
        require(self.is_contiguous or not self.is_transfer, "a transfer must be dense")


@irdl_op_definition
class ScatterAddOp(AccessOp):
    """Adds each row of `updates`, in order, to the row of `table` that `indices` names.

    The indices have been checked, so they may be read as unsigned.
    """

    name = "plan.scatter_add"
    indices = view_def()
    updates = view_def()
    table = view_def(written=True)

    def verify_views(self) -> None:
        indices, updates, table = self.views
        _require_integers(indices, 1)
        rows = (*indices.shape, *table.shape[1:])
        require(bool(table.shape) and updates.shape == rows, f"needs updates of {list(rows)}")
        require_types("updates", [element_of(updates.buffer)], [element_of(table.buffer)])


@irdl_op_definition
class LoadOp(AccessOp):
    """The element of a view of rank 0, for control flow or an index."""

    name = "plan.load"
    source = view_def()
    element = result_def()

    def verify_views(self) -> None:
        require(not self.source.shape, "needs a view of rank 0")
        require_types("a result", self.result_types, [element_of(self.source.buffer)])


@irdl_op_definition
class CheckIndexOp(AccessOp):
    """Ends the call with an error unless `index`, of rank 0, is in `[0, limit)`.

    No op after it may then touch memory. Its location is the line that the error names. With
    `after_results`, some of a result is written before it runs.
    """

    name = "plan.check_index"
    index = view_def()
    limit = prop_def(SizeAttr)
    unsigned = opt_prop_def(UnitAttr)
    after_results = opt_prop_def(UnitAttr)

    def verify_views(self) -> None:
        _require_integers(self.index, 0)

    @property
    def explanation(self) -> str:
        """How its error ends."""
        damage = "; the results were partly written" if self.after_results else ""
        return describe_location(self.location) + damage


@irdl_op_definition
class LaunchOp(AccessOp):
    """Calls the outlined `kernel` with the address of each of `arguments`, and then any `sizes`.

    On a CPU the shape of the views is a grid. A call gets their addresses at one point, and covers
    `tile` points of the last axis and `band` of the one before; `tasks` is how many chunks the grid
    is cut into for threads. On a GPU, `tasks` blocks each have `tile` threads. `operations` and
    `traffic` are estimates of its arithmetic and of the bytes that it moves.
    """

    name = "plan.launch"
    arguments = var_view_def()
    kernel = prop_def(SymbolRefAttr)
    sizes = opt_prop_def(SizesAttr)
    tile = prop_def(SizeAttr)
    band = opt_prop_def(SizeAttr)
    tasks = prop_def(SizeAttr)
    operations = prop_def(SizeAttr)
    traffic = prop_def(SizeAttr)
    summary = prop_def(StringAttr)

    def verify_views(self) -> None:
        require(len({view.shape for view in self.arguments}) <= 1, "needs views of one shape")
        require(
            not any(less(x.data, 1) for x in (self.tile, self.tasks)), "needs a tile and a task"
        )


@irdl_op_definition
class PrintOp(AccessOp):
    """Writes `label` and some of `source`, whose elements are of the Kina dtype named `dtype`."""

    name = "plan.print"
    source = view_def()
    label = prop_def(StringAttr)
    dtype = prop_def(StringAttr)

    def verify_views(self) -> None:
        require(self.placement is Placement.HOST, "prints only the host's memory")
        require(self.dtype.data in DType.__members__, "needs the name of a dtype")
