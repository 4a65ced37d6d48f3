"""Ops along the middle axis of `[outer, length, inner]` views."""

from xdsl.dialects.builtin import UnitAttr, i32
from xdsl.irdl import irdl_op_definition, opt_prop_def

from kina.dialects.kina.base import require, require_types
from kina.dialects.plan.access import AccessOp, view_def
from kina.dialects.plan.buffers import element_of
from kina.symbolic import less


@irdl_op_definition
class CumsumOp(AccessOp):
    """Writes the running sums of `source`, from its far end with `reverse`."""

    name = "plan.cumsum"
    source = view_def()
    sums = view_def(written=True)
    reverse = opt_prop_def(UnitAttr)

    def verify_views(self) -> None:
        source, sums = self.views
        require(len(source.shape) == 3 and sums.shape == source.shape, "needs one shape of rank 3")
        require_types("sums", [element_of(sums.buffer)], [element_of(source.buffer)])


@irdl_op_definition
class ArgsortOp(AccessOp):
    """Writes the first positions of a stable sort of `keys`, which are floats or signed."""

    name = "plan.argsort"
    keys = view_def()
    order = view_def(written=True)
    descending = opt_prop_def(UnitAttr)

    def verify_views(self) -> None:
        keys, order = self.keys.shape, self.order.shape
        require(len(keys) == len(order) == 3, "needs views of rank 3")
        fits = keys[::2] == order[::2] and not less(keys[1], order[1])
        require(fits, "its order must fit its keys")
        require_types("an order", [element_of(self.order.buffer)], [i32])
