"""The ops that only a GPU's selection of kernels makes."""

from xdsl.dialects.builtin import IntegerType, MemRefType, i64
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, result_def

from kina.dialects.kina.base import IntAttr, require
from kina.dialects.plan.access import AccessOp, var_view_def, view_def
from kina.dialects.plan.attention import BackwardOp
from kina.dialects.plan.buffers import DEVICE, buffer_type, element_of


@irdl_op_definition
class StatusOp(IRDLOperation):
    """Where a failed index check is recorded, without the host having to wait for it.

    `flag` gets the check's number, and later kernels that could do harm then do nothing. `report`
    lies in the host's memory, and gets that number and the index.
    """

    name = "plan.gpu_status"
    flag = result_def(MemRefType)
    report = result_def(MemRefType)
    assembly_format = "attr-dict `:` type($flag) `,` type($report)"

    def __init__(self) -> None:
        super().__init__(result_types=[buffer_type(i64, size, DEVICE) for size in (1, 2)])


@irdl_op_definition
class KeepOp(AccessOp):
    """Does nothing, but counts as reading `kept`, so that their memory is not yet reused."""

    name = "plan.gpu_keep"
    kept = var_view_def()


@irdl_op_definition
class MergeRunsOp(AccessOp):
    """One level of a stable sort of each row, by signed integer keys.

    Each `run` keys of a row are in order, and each `ways` such runs become one. `order` says where
    each key first stood. Without it, none has moved yet.
    """

    name = "plan.gpu_merge_runs"
    keys = view_def()
    order = var_view_def()
    merged_keys = view_def(written=True)
    merged_order = view_def(written=True)
    run = prop_def(IntAttr)
    ways = prop_def(IntAttr)

    def verify_views(self) -> None:
        views = self.views
        require(all(view.shape == views[0].shape for view in views), "needs views of one shape")
        are_integers = all(isinstance(element_of(view.buffer), IntegerType) for view in views)
        require(bool(views[0].shape) and are_integers, "needs rows of integers")


@irdl_op_definition
class AddRunsOp(AccessOp):
    """A `plan.scatter_add` whose indices are sorted: `updates[order[i]]` is for `indices[i]`.

    Each element of `table` is widened to `accumulator`, gets all its updates, and is rounded once.
    """

    name = "plan.gpu_add_runs"
    indices = view_def()
    order = view_def()
    updates = view_def()
    table = view_def(written=True)
    accumulator = prop_def(Attribute)

    def verify_views(self) -> None:
        indices, order, updates, table = self.views
        rows = (*indices.shape, *table.shape[1:])
        require(order.shape == indices.shape and updates.shape == rows, "its shapes must agree")


@irdl_op_definition
class QueryGradientOp(BackwardOp):
    """The first half of a `plan.attention_gradient`. `delta` is each row's `result · cotangent`."""

    name = "plan.gpu_attention_dq"
    dq = view_def(written=True)
    delta = view_def(written=True)


@irdl_op_definition
class KeyGradientOp(BackwardOp):
    """The second half of a `plan.attention_gradient`."""

    name = "plan.gpu_attention_dkv"
    delta = view_def()
    dk = view_def(written=True)
    dv = view_def(written=True)
