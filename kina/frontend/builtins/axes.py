"""Built-ins that work along an axis."""

from kina.dialects import kina as k
from kina.dialects.kina.types import NUMERIC
from kina.frontend.builtins import compose
from kina.frontend.builtins.reductions import axes_of, require_positions_fit
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate.describe import blame
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Size


def cumsum(site: Site, x: Arg, axis: Arg) -> Value:
    var = compose.promoted(site, site.tensor(x, NUMERIC))
    return site.emit(k.CumsumOp, var, axis=expect.axis(axis, x, var.type.rank))


def _order(site: Site, x: Arg, axis: Arg | None, descending: Arg | None) -> tuple[Var, int]:
    """The positions that sort `x`, and the axis that they are on."""
    var = site.tensor(x, NUMERIC)
    along = expect.axis(axis or Arg(-1, x.span), x, var.type.rank)
    require_positions_fit(site, x, along)
    count, is_descending = var.type.shape[along], bool(descending and expect.boolean(descending))
    return site.emit(k.ArgsortOp, var, axis=along, count=count, descending=is_descending), along


def argsort(site: Site, x: Arg, axis: Arg | None = None, descending: Arg | None = None) -> Value:
    return _order(site, x, axis, descending)[0]


def sort(site: Site, x: Arg, axis: Arg | None = None, descending: Arg | None = None) -> Value:
    (order, along), var = _order(site, x, axis, descending), expect.tensor(x)
    return site.emit(k.TakeAlongAxisOp, var, order, axis=along)


def flip(site: Site, x: Arg, axis: Arg | None = None) -> Value:
    var = expect.tensor(x)
    for along in axes_of(x, axis):
        var = compose.flipped(site, var, along)
    return var


def at_least(site: Site, least: int, arg: Arg, name: str, help: str = "") -> Size:
    number, help = site.size(arg), help or "check how it is computed"
    message = f"`{name}` must be {least} or more, but is {number}"
    site.require(lambda: blame(arg, Code.OUT_OF_RANGE, message, help), number - least)
    return number


def windows(
    site: Site, x: Arg, axis: Arg, size: Arg, stride: Arg | None = None, dilation: Arg | None = None
) -> Value:
    var = expect.tensor(x)
    along, taps = expect.axis(axis, x, var.type.rank), at_least(site, 1, size, "size")
    step = at_least(site, 1, stride, "stride") if stride else 1
    spacing = at_least(site, 1, dilation, "dilation") if dilation else 1
    length, extent = var.type.shape[along], (taps - 1) * spacing + 1

    def too_long() -> Failure:
        message = f"a window that spans {extent} does not fit axis {along}, which has size {length}"
        return blame(size, Code.OUT_OF_RANGE, message, "`pad` the axis first", x)

    site.require(too_long, length - extent)
    return compose.windowed(site, var, along, (length - extent) // step + 1, taps, (step, spacing))


BUILTINS = {
    "cumsum": cumsum,
    "sort": sort,
    "argsort": argsort,
    "flip": flip,
    "windows": windows,
}
