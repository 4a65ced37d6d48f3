"""`pad`, in each of its modes."""

from kina.dialects import kina as k
from kina.dialects.kina import DType, Tensor
from kina.frontend.builtins import compose
from kina.frontend.builtins.axes import at_least
from kina.frontend.builtins.compose import applied
from kina.frontend.builtins.constructors import element
from kina.frontend.builtins.indexing import gathered
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure, listing
from kina.frontend.elaborate import expect
from kina.frontend.elaborate.describe import blame, require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Size, maximum

_MODES = ("constant", "edge", "reflect", "wrap")


def _fill(site: Site, x: Arg, value: Arg) -> Var:
    var = expect.tensor(x)
    scalar = var.type.with_shape(())
    if not isinstance(value.value, Var):
        if value.value in _MODES:
            raise wrong_kind(value, "a number", f'name the argument: `mode = "{value.value}"`')
        return site.full(scalar, element(site, value, scalar.dtype))
    like = Arg(Var(scalar, var.origin), x.span)
    require_same(value, like, "the value of `pad` and an element of the tensor")
    return value.value


def _mode(mode: Arg | None, value: Arg | None) -> str:
    if mode is None:
        return "constant"
    if not isinstance(mode.value, str) or mode.value not in _MODES:
        modes = listing(f'"{name}"' for name in _MODES)
        raise blame(mode, Code.ARGUMENTS, "this is no mode of `pad`", f"the modes are {modes}")
    if value and mode.value != "constant":
        message = f'`pad` takes no value in the mode `"{mode.value}"`'
        raise blame(value, Code.ARGUMENTS, message, "leave the value out")
    return mode.value


def _repeated(site: Site, x: Arg, axis: int, before: Size, after: Size, mode: str) -> Var:
    """Margins of any width, as a look-up of positions that stop, wrap or bounce at the ends."""
    tensor = expect.tensor(x).type
    size = tensor.shape[axis]
    positions = Tensor(DType.I64, (before + size + after,), tensor.placement)
    index = applied(site, k.SubOp, site.emit(k.IotaOp, tensor=positions, axis=0), before)
    if mode == "edge":
        index = applied(site, k.MinimumOp, applied(site, k.MaximumOp, index, 0), size - 1)
    elif mode == "wrap":
        index = compose.wrapped(site, index, size)
    else:
        period = applied(site, k.MaximumOp, site.full(positions, 2 * (size - 1)), 1)
        index = compose.wrapped(site, index, period)
        index = applied(site, k.MinimumOp, index, applied(site, k.SubOp, period, index))
    return gathered(site, x, Arg(index, site.span), axis)


def pad(
    site: Site,
    x: Arg,
    axis: Arg,
    before: Arg,
    after: Arg,
    value: Arg | None = None,
    mode: Arg | None = None,
) -> Value:
    var = expect.tensor(x)
    along, kind = expect.axis(axis, x, var.type.rank), _mode(mode, value)
    fill = _fill(site, x, value or Arg(0, site.span)) if kind == "constant" else None
    size, help = var.type.shape[along], "to drop elements, take a slice"
    widths = at_least(site, 0, before, "before", help), at_least(site, 0, after, "after", help)
    if widths == (0, 0):
        return var

    def empty() -> Failure:
        message = f"axis {along} is empty, so `pad` has no elements to repeat"
        return blame(x, Code.OUT_OF_RANGE, message, "pad it with a value")

    if fill is None:
        site.require(empty, maximum(size - 1, -sum(widths)))
    skipped = int(kind == "reflect")
    runs = (1,) if kind == "edge" else widths
    if fill is None and not all(site.ctx.facts.simplifies(size - skipped - n) for n in runs):
        return _repeated(site, x, along, *widths, kind)

    def run(length: Size, from_start: bool) -> Var:
        start = skipped if from_start else size - skipped - length
        return compose.sliced(site, var, along, start, length)

    def margin(width: Size, is_before: bool) -> list[Var]:
        if width == 0:
            return []
        if kind == "reflect":
            return [compose.flipped(site, run(width, is_before), along)]
        if kind == "wrap":
            return [run(width, not is_before)]
        shape = var.type.with_size(along, width).shape
        return [compose.broadcast_to(site, fill or run(1, is_before), shape)]

    parts = [*margin(widths[0], True), var, *margin(widths[1], False)]
    return compose.concatenated(site, parts, along)


BUILTINS = {"pad": pad}
