"""Built-ins that read or write at positions. Every position is checked, now or at run time."""

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.dialects.kina.types import INTEGERS, NUMERIC
from kina.frontend.builtins import compose
from kina.frontend.builtins.shapes import require_same_off_axis
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate.describe import blame, require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, List, Value
from kina.frontend.typed import Var
from kina.symbolic import Size, product


def _checked(site: Site, index: Arg, into: Arg, limit: Size, what: str) -> Var:
    """`index` as a tensor whose elements are known to be in `[0, limit)`."""
    table = expect.tensor(into)
    if not isinstance(index.value, Var):
        if isinstance(index.value, List):
            help = "make a tensor of a list with `constant(I32, [0, 1])`"
            raise wrong_kind(index, "an integer or an integer tensor", help)
        number = site.size(index)

        def outside() -> Failure:
            help = f"it must be from 0 to {limit - 1}" if limit else "the axis is empty"
            return blame(index, Code.OUT_OF_RANGE, f"{what} {number} is out of range", help, into)

        site.require(outside, number, limit - 1 - number)
        return site.full(Tensor(DType.I64, (), table.type.placement), number)
    var = site.tensor(index, INTEGERS)
    beside = Var(var.type.with_placement(table.type.placement), table.origin)
    require_same(index, Arg(beside, into.span), "an index and the tensor that it indexes")
    checked = site.emit(k.CheckIndexOp, var, limit=limit)
    return compose.converted(site, checked, DType.I32) if var.type.dtype.itemsize == 1 else checked


def _start(site: Site, x: Arg, axis: int, start: Arg, length: Size, blamed: Arg) -> Var:
    size = expect.tensor(x).type.shape[axis]

    def too_long() -> Failure:
        message = f"a slice of {length} does not fit axis {axis}, which has size {size}"
        return blame(blamed, Code.OUT_OF_RANGE, message, f"its size must be from 0 to {size}", x)

    site.require(too_long, length, size - length)
    if isinstance(start.value, Var) and start.value.type.rank:
        message = f"the start of a slice has rank 0, but this has rank {start.value.type.rank}"
        help = "write `.reshape([])`, or use `gather` for several positions"
        raise blame(start, Code.SHAPE_MISMATCH, message, help)
    return _checked(site, start, x, size - length + 1, f"a slice of {length} that starts at")


def slice(site: Site, x: Arg, axis: Arg, start: Arg, size: Arg) -> Value:
    var = expect.tensor(x)
    along, length = expect.axis(axis, x, var.type.rank), site.size(size)
    first = _start(site, x, along, start, length, size)
    return compose.sliced(site, var, along, first, length)


def update_slice(site: Site, x: Arg, axis: Arg, start: Arg, y: Arg) -> Value:
    var, update = expect.tensor(x), expect.tensor(y)
    along = expect.axis(axis, x, var.type.rank)
    require_same_off_axis(y, x, along, "the update and the tensor")
    first = _start(site, x, along, start, update.type.shape[along], y)
    return site.emit(k.UpdateSliceOp, var, first, update, axis=along)


def _row_index(site: Site, table: Arg, i: Arg) -> Var:
    tensor = expect.tensor(table).type
    if tensor.rank == 0:
        raise blame(
            table, Code.AXIS, "a tensor of rank 0 has no rows", "add an axis with `reshape`"
        )
    return _checked(site, i, table, tensor.shape[0], "row")


def gathered(site: Site, table: Arg, i: Arg, axis: int) -> Var:
    """`table` with the axes of `i` in place of `axis`."""
    x = expect.tensor(table)
    if axis == 0:
        return site.emit(k.GatherOp, x, _row_index(site, table, i))
    before, size, after = x.type.shape[:axis], x.type.shape[axis], x.type.shape[axis + 1 :]
    index = _checked(site, i, table, size, "index")
    sizes = index.type.shape
    if not sizes and size:
        return compose.with_axis_as(site, compose.sliced(site, x, axis, index, 1), axis, [])
    if not after:  # each row is read on its own, so nothing is transposed
        flat = compose.reshaped(site, index, [product(sizes)])
        each = compose.broadcast_to(site, flat, [*before, *flat.type.shape])
        found = site.emit(k.TakeAlongAxisOp, x, each, axis=axis)
        return compose.with_axis_as(site, found, axis, sizes)
    return compose.taken(site, x, index, axis)


def gather(site: Site, table: Arg, i: Arg, axis: Arg | None = None) -> Value:
    along = expect.axis(axis, table, expect.tensor(table).type.rank) if axis else 0
    return gathered(site, table, i, along)


def rows_and_updates(site: Site, table: Arg, i: Arg, updates: Arg) -> tuple[Var, Var]:
    index, given = _row_index(site, table, i), expect.tensor(updates)
    rows = k.GatherOp.infer(expect.tensor(table).type, index.type)
    subject = "the updates and the rows that the index names"
    require_same(updates, Arg(Var(rows, i.span), i.span), subject)
    return index, given


def scatter_add(site: Site, table: Arg, i: Arg, updates: Arg) -> Value:
    var = site.tensor(table, NUMERIC)
    return site.emit(k.ScatterAddOp, var, *rows_and_updates(site, table, i, updates))


def take_along_axis(site: Site, x: Arg, i: Arg, axis: Arg) -> Value:
    var, given = expect.tensor(x), site.tensor(i, INTEGERS).type
    along = expect.axis(axis, x, var.type.rank)
    like = Arg(Var(var.type.with_dtype(given.dtype), var.origin), x.span)
    require_same_off_axis(i, like, along, "the index and the tensor")
    index = _checked(site, i, x, var.type.shape[along], "index")
    return site.emit(k.TakeAlongAxisOp, var, index, axis=along)


BUILTINS = {
    "slice": slice,
    "update_slice": update_slice,
    "gather": gather,
    "scatter_add": scatter_add,
    "take_along_axis": take_along_axis,
}
