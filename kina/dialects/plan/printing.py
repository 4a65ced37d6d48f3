"""The op that shows a view as the program runs."""

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def

from kina.dialects.kina import DType, Placement
from kina.dialects.kina.base import require
from kina.dialects.plan.access import AccessOp, view_def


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
