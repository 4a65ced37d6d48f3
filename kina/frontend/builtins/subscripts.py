"""What `x[...]` means, for a tensor and for a list."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kina.dialects.kina import DType
from kina.frontend.builtins.compose import extent, flipped, selected, with_axis_as, with_new_axis
from kina.frontend.builtins.indexing import gathered
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure, counted
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import blame, known_too_late, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.source import Span
from kina.frontend.typed import Var
from kina.symbolic import Size, fixed


class Slice(NamedTuple):
    """`start:stop:step`, with None for a part that is left out."""

    start: Arg | None
    stop: Arg | None
    step: Arg | None
    span: Span


class OtherAxes(NamedTuple):
    """`...`"""

    span: Span


Subscript = Arg | Slice | OtherAxes


def index(site: Site, of: Arg, subscripts: Sequence[Subscript]) -> Value:
    if isinstance(of.value, Var):
        return _index_tensor(site, of, subscripts)
    if isinstance(of.value, v.List):
        return _index_list(site, of, of.value.items, subscripts)
    help = ""
    if isinstance(of.value, v.Tuple):
        help = "take a tuple apart with a pattern: `let (a, b) = pair in`"
    elif isinstance(of.value, v.Record):
        help = "a field follows a point: `record.name`"
    raise wrong_kind(of, "a tensor or a list", help)


def _index_list(
    site: Site, of: Arg, items: Sequence[Value], subscripts: Sequence[Subscript]
) -> Value:
    what = f"a list of {counted(len(items), 'item')}"
    for subscript in subscripts:
        for arg in subscript[:3] if isinstance(subscript, Slice) else [subscript]:
            if isinstance(arg, Arg) and isinstance(arg.value, v.RunTimeNumber):
                raise known_too_late(arg, "a part of a list", "index a tensor: `constant(T, list)`")
    match subscripts:
        case [Slice() as part]:
            site.ctx.spend(site.span, v.size_of(of.value))
            first, count, step, descend = _positions(site, part, of, len(items), what)
            chosen = items[fixed(first) :: fixed(step)][: fixed(count)]
            return v.List(chosen[::-1] if descend else chosen)
        case [Arg() as position]:
            return items[fixed(_position(site, position, of, len(items), what))]
        case _:
            message, help = "a list takes one index or one slice", "write `rows[i][j]`"
            raise Failure.at(subscripts[-1].span, Code.SUBSCRIPTS, message, help)


def _index_tensor(site: Site, of: Arg, subscripts: Sequence[Subscript]) -> Var:
    x = expect.tensor(of)
    skipped = _unnamed_axes(of, subscripts)
    axis = source_axis = 0
    lookup: tuple[Arg, int] | None = None
    for subscript in subscripts:
        if isinstance(subscript, OtherAxes):
            axis, source_axis = axis + skipped, source_axis + skipped
            continue
        if _is_new_axis(subscript):
            x, axis = with_new_axis(site, x, axis), axis + 1
            continue
        size = x.type.shape[axis]
        what, source_axis = f"axis {source_axis}, which has size {size}", source_axis + 1
        if isinstance(subscript, Slice):
            first, count, step, descend = _positions(site, subscript, of, size, what)
            x = selected(site, x, axis, first, count, step)
            x, axis = flipped(site, x, axis) if descend else x, axis + 1
        elif isinstance(subscript.value, Var):
            _require_one_integer_tensor(subscript, lookup is None)
            lookup, axis = (subscript, axis), axis + 1
        else:
            at = _position(site, subscript, of, size, what)
            x = with_axis_as(site, selected(site, x, axis, at, 1), axis, [])
    # The lookup copies, so it goes after the views have narrowed what it reads.
    return gathered(site, Arg(x, of.span), *lookup) if lookup else x


def _is_new_axis(subscript: Subscript) -> bool:
    return isinstance(subscript, Arg) and subscript.value is v.NONE


def _unnamed_axes(of: Arg, subscripts: Sequence[Subscript]) -> int:
    """How many axes a `...` stands for."""
    others = [each for each in subscripts if isinstance(each, OtherAxes)]
    if len(others) > 1:
        message, help = "an index has at most one `...`", "write `:` for a whole axis"
        raise Failure.at(others[1].span, Code.SUBSCRIPTS, message, help)
    rank = expect.tensor(of).type.rank
    named = len(subscripts) - len(others) - sum(map(_is_new_axis, subscripts))
    if named > rank:
        message = f"a tensor of rank {rank} is given {counted(named, 'subscript')}"
        raise blame(of, Code.SUBSCRIPTS, message, "each axis takes at most one")
    return rank - named


def _require_one_integer_tensor(subscript: Arg, is_first: bool) -> None:
    if expect.tensor(subscript).type.dtype is DType.Bool:
        message = (
            "a mask cannot be a subscript, since no size may depend on the elements of a tensor"
        )
        raise blame(subscript, Code.SUBSCRIPTS, message, "keep the shape: `where(mask, x, 0)`")
    if not is_first:
        help = "for one element of each row, use `take_along_axis`; for a grid, write `x[i][:, j]`"
        raise blame(subscript, Code.SUBSCRIPTS, "only one subscript may be a tensor", help)


def _from_the_start(site: Site, position: Size, size: Size) -> Size:
    """A negative position counts from the end."""
    facts = site.ctx.facts
    if facts.holds(-position - 1):
        return position + size
    return position + size * facts.minimum(facts.maximum(-position, 0), 1)


def _position(site: Site, subscript: Arg, of: Arg, size: Size, what: str) -> Size:
    if isinstance(subscript.value, v.List) and isinstance(of.value, Var):
        help = "make a tensor of a list with `constant(I32, [0, 1])`"
        raise wrong_kind(subscript, "an integer, a slice or an integer tensor", help)
    position = site.size(subscript)

    def outside() -> Failure:
        help = f"it must be from {-size} to {size - 1}" if size else "there is nothing to index"
        message = f"index {position} is out of range for {what}"
        return blame(subscript, Code.OUT_OF_RANGE, message, help, of)

    site.require(outside, size + position, size - 1 - position)
    return _from_the_start(site, position, size)


class _Positions(NamedTuple):
    first: Size
    """The least of them."""
    length: Size
    step: Size
    """Positive."""
    descend: bool


def _positions(site: Site, part: Slice, of: Arg, size: Size, what: str) -> _Positions:
    def outside(arg: Arg, bound: Size) -> Failure:
        help = f"it must be from {-size} to {size}, and is never clamped"
        message = f"the bound {bound} is out of range for {what}"
        return blame(arg, Code.OUT_OF_RANGE, message, help, of)

    facts = site.ctx.facts
    start, stop, step = (_optional_size(site, arg) for arg in part[:3])
    for bound, arg in (start, part.start), (stop, part.stop):
        if arg and bound is not None:
            site.require(partial(outside, arg, bound), size + bound, size - bound)
    step, descend = _direction(site, part, 1 if step is None else step)
    start, stop = (n if n is None else _from_the_start(site, n, size) for n in (start, stop))
    if descend:  # the same run of positions, from its other end
        start, stop = (n if n is None else facts.minimum(n + 1, size) for n in (stop, start))
    low, high = start or 0, size if stop is None else stop
    count = (facts.maximum(high - low, 0) + step - 1) // step
    return _Positions(high - extent(site, count, step) if descend else low, count, step, descend)


def _direction(site: Site, part: Slice, step: Size) -> tuple[Size, bool]:
    """The magnitude of a step, and whether it is negative."""
    facts = site.ctx.facts
    descend = facts.simplifies(-step)
    if part.step and not descend and not facts.simplifies(step):
        raise known_too_late(part.step, "the direction of a slice", "use `abs` and `flip`")
    message, help = "the step of a slice cannot be 0", "leave it out for a step of 1"
    step = -step if descend else step
    site.require(lambda: Failure.at(part.span, Code.SUBSCRIPTS, message, help), step - 1)
    return step, descend


def _optional_size(site: Site, arg: Arg | None) -> Size | None:
    if arg is None or arg.value is v.NONE:
        return None
    if isinstance(arg.value, Var):
        help = "for a start that is known only at run time, write `x.slice(axis, start, size)`"
        raise wrong_kind(arg, "a compile-time integer", help)
    return site.size(arg)
