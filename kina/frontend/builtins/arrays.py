"""Built-ins of NumPy's that are composed of simpler ops."""

from collections.abc import Callable, Sequence

from kina.dialects import kina as k
from kina.dialects.kina import DType, Placement, Tensor
from kina.dialects.kina.types import INTEGERS, NUMERIC
from kina.frontend.builtins import compose
from kina.frontend.builtins.compose import applied, converted
from kina.frontend.builtins.elementwise import elementwise, where
from kina.frontend.builtins.indexing import rows_and_updates
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Region
from kina.frontend.elaborate.describe import blame, require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import fixed


def _with_axes_of(site: Site, T: Arg, n: Arg, rank: int, placement: Arg | None) -> Tensor:
    return expect.tensor_type(site.ctx, T, Arg(v.List([n.value] * rank), n.span), placement)


def eye(site: Site, T: Arg, n: Arg, placement: Arg | None = None) -> Value:
    tensor = _with_axes_of(site, T, n, 2, placement)
    positions = tensor.with_dtype(DType.I32)
    row, column = (site.emit(k.IotaOp, tensor=positions, axis=axis) for axis in (0, 1))
    return converted(site, applied(site, k.EqOp, row, column), tensor.dtype)


def linspace(
    site: Site, T: Arg, start: Arg, stop: Arg, n: Arg, placement: Arg | None = None
) -> Value:
    """It is worked out in F64 and rounded once, and both ends are exact."""
    tensor = _with_axes_of(site, T, n, 1, placement)
    if not tensor.dtype.is_float:
        help = "for evenly spaced integers, scale `iota(I32, [n], 0)`"
        raise blame(T, Code.WRONG_DTYPE, "`linspace` needs a floating dtype", help)
    wide = tensor.with_dtype(DType.F64)

    def spread(end: Arg) -> Var:
        if not isinstance(end.value, Var):
            return expect.beside(site.ctx, end, wide)
        like = Arg(Var(tensor.with_shape(()), T.span), T.span)
        require_same(end, like, "an end of `linspace` and an element of its result")
        return compose.broadcast_to(site, converted(site, end.value, DType.F64), wide.shape)

    first, last, position = spread(start), spread(stop), site.emit(k.IotaOp, tensor=wide, axis=0)
    steps = applied(site, k.MaximumOp, site.full(wide, tensor.size - 1), 1)
    step = applied(site, k.DivOp, applied(site, k.SubOp, last, first), steps)
    inner = applied(site, k.AddOp, applied(site, k.MulOp, position, step), first)
    result = site.emit(k.WhereOp, applied(site, k.EqOp, position, steps), last, inner)
    return converted(site, result, tensor.dtype)


def clip(site: Site, x: Arg, low: Arg | None = None, high: Arg | None = None) -> Value:
    """At a bound, `x` itself is chosen, and so gets the whole gradient."""
    for bound, within, limited in (low, k.GeOp, k.MaximumOp), (high, k.LeOp, k.MinimumOp):
        if bound is not None and bound.value is not v.NONE:
            result = elementwise(site, limited, x, bound)
            if isinstance(result, Var):
                is_within = Arg(elementwise(site, within, x, bound), x.span)
                result = where(site, is_within, x, Arg(result, x.span))
            x = Arg(result, x.span)
    return x.value


def roll(site: Site, x: Arg, shift: Arg, axis: Arg) -> Value:
    var = expect.tensor(x)
    along = expect.axis(axis, x, var.type.rank)
    size = var.type.shape[along]
    if isinstance(shift.value, Var):
        count = site.tensor(shift, INTEGERS)
        if count.type.rank:
            raise wrong_kind(shift, "a number or a tensor of rank 0", "`map` over several shifts")
        count = converted(site, compose.moved(site, count, var.type.placement), DType.I64)
        start = applied(site, k.NegOp, applied(site, k.RemOp, count, size))
        twice = compose.concatenated(site, [var, var], along)
        return compose.sliced(site, twice, along, compose.wrapped(site, start, size), size)
    if (moved := site.size(shift) % site.ctx.facts.maximum(size, 1)) == 0:
        return var
    parts = (size - moved, moved), (0, size - moved)
    return compose.concatenated(site, [compose.sliced(site, var, along, *p) for p in parts], along)


def _scanned(
    site: Site, step: Callable[..., Sequence[Var]], carry: Var, *items: Var
) -> Sequence[Var]:
    """A loop over the leading axis. `step` gives the next carry, and then anything to stack."""
    types = [carry.type, *(item.type.without([0]) for item in items)]
    parameters = [Var(type, site.span) for type in types]
    with site.ctx.new_block() as body:
        results = step(*parameters)
    region, length = Region(parameters, body, results), items[0].type.shape[0]
    operands = [carry, *items]
    return [*site.ctx.emit_regions(site.span, k.ScanOp, operands, region, length=length, carried=1)]


def _products_in_turn(site: Site, x: Var, axis: int) -> Var:
    def step(product: Var, factor: Var) -> list[Var]:
        return [applied(site, k.MulOp, product, factor)] * 2

    others = [each for each in range(x.type.rank) if each != axis]
    factors = compose.transposed(site, x, [axis, *others])
    _, products = _scanned(site, step, site.full(x.type.without([axis]), 1), factors)
    order = [*range(1, axis + 1), 0, *range(axis + 1, x.type.rank)]
    return compose.transposed(site, products, order)


def _products_by_doubling(site: Site, x: Var, axis: int) -> Var:
    size, span = fixed(x.type.shape[axis]), 1
    while span < size:
        ones = site.full(x.type.with_size(axis, span), 1)
        earlier = [ones, compose.sliced(site, x, axis, 0, size - span)]
        x, span = applied(site, k.MulOp, compose.concatenated(site, earlier, axis), x), 2 * span
    return x


def cumprod(site: Site, x: Arg, axis: Arg) -> Value:
    """Nothing is divided, so derivatives are right at zeros. A GPU would launch each step."""
    var = compose.promoted(site, site.tensor(x, NUMERIC))
    along = expect.axis(axis, x, var.type.rank)
    products = _products_in_turn if var.type.placement is Placement.HOST else _products_by_doubling
    return converted(site, products(site, compose.widened(site, var), along), var.type.dtype)


def _scattered_in_turn(site: Site, table: Var, index: Var, updates: Var) -> Var:
    def step(table: Var, position: Var, row: Var) -> list[Var]:
        row = compose.with_new_axis(site, row, 0)
        return [site.emit(k.UpdateSliceOp, table, position, row, axis=0)]

    return _scanned(site, step, table, index, updates)[0]


def _scattered_at_once(site: Site, table: Var, index: Var, updates: Var) -> Var:
    """Each row finds its last update, which ends a run of equal indices once they are sorted."""
    (count,), rows = index.type.shape, table.type.shape[0]
    order = site.emit(k.ArgsortOp, index, axis=0, count=count, descending=False)
    ordered = converted(site, site.emit(k.TakeAlongAxisOp, index, order, axis=0), DType.I64)
    beyond = site.full(ordered.type.with_shape([1]), -1)
    following = [compose.sliced(site, ordered, 0, 1, count - 1), beyond]
    is_last = applied(site, k.NeOp, ordered, compose.concatenated(site, following, 0))
    marks = site.emit(
        k.WhereOp, is_last, applied(site, k.AddOp, order, 1), site.full(order.type, 0)
    )
    source = site.emit(k.ScatterAddOp, site.full(order.type.with_shape([rows]), -1), ordered, marks)
    found = site.emit(k.GatherOp, updates, applied(site, k.MaximumOp, source, 0))
    is_set = compose.with_axis_as(
        site, applied(site, k.GeOp, source, 0), 0, [rows, *[1] * (table.type.rank - 1)]
    )
    return site.emit(k.WhereOp, compose.broadcast_to(site, is_set, table.type.shape), found, table)


def scatter(site: Site, table: Arg, i: Arg, updates: Arg) -> Value:
    """The host writes each row in place. A GPU would launch each of those writes."""
    var = expect.tensor(table)
    index, rows = rows_and_updates(site, table, i, updates)
    if rows.type.size == 0:
        return var
    count = index.type.size
    rows = compose.reshaped(site, rows, var.type.with_size(0, count).shape)
    if count == 1:
        return site.emit(k.UpdateSliceOp, var, compose.reshaped(site, index, []), rows, axis=0)
    scattered = _scattered_in_turn if var.type.placement is Placement.HOST else _scattered_at_once
    return scattered(site, var, compose.reshaped(site, index, [count]), rows)


BUILTINS = {
    "eye": eye,
    "linspace": linspace,
    "clip": clip,
    "roll": roll,
    "cumprod": cumprod,
    "scatter": scatter,
}
