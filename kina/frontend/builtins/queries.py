"""Built-ins that work at compile time only."""

from kina import limits
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect, formulas
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import known_too_late, wrong_kind
from kina.frontend.elaborate.values import Arg, Value


def shape(site: Site, x: Arg) -> Value:
    return v.List(expect.tensor(x).type.shape)


def rank(site: Site, x: Arg) -> Value:
    return expect.tensor(x).type.rank


def size(site: Site, x: Arg) -> Value:
    return expect.tensor(x).type.size


def dtype(site: Site, x: Arg) -> Value:
    return expect.tensor(x).type.dtype


def placement(site: Site, x: Arg) -> Value:
    return expect.tensor(x).type.placement


def is_number(site: Site, x: Arg) -> Value:
    return v.is_number(x.value)


def has_field(site: Site, x: Arg, name: Arg) -> Value:
    if not isinstance(name.value, str):
        raise wrong_kind(name, "a string", 'write `has_field(layer, "bias")`')
    return isinstance(x.value, v.Record) and name.value in x.value.fields


def length(site: Site, list: Arg) -> Value:
    if not isinstance(list.value, v.List):
        raise wrong_kind(list, "a list", "the length of a tensor is `shape(x)[0]`")
    return len(list.value.items)


def integers_below(site: Site, n: Arg) -> Value:
    count = expect.integer(n, "the length of a list", "loop over a tensor: `iota(I32, [n], 0)`")
    return v.List(range(min(count, limits.VALUE_PARTS)))


def static_assert(site: Site, condition: Arg, message: Arg) -> Value:
    if not isinstance(message.value, str):
        raise wrong_kind(message, "a string")
    facts, text = site.ctx.facts, message.value
    holds = condition.value if v.is_truth(condition.value) else expect.boolean(condition)
    if (margin := formulas.margin_of(facts, holds)) is None:
        raise known_too_late(condition, "a `static_assert`", "compare integers or their ratios")
    help = "change the call so that the condition holds"
    site.ctx.require(
        lambda: Failure.at(condition.span, Code.ASSERTION, text, help),
        margin,
        zeros=list(formulas.zeros_of(facts, holds)),
    )
    return True


BUILTINS = {
    "shape": shape,
    "rank": rank,
    "size": size,
    "dtype": dtype,
    "placement": placement,
    "is_number": is_number,
    "has_field": has_field,
    "len": length,
    "range": integers_below,
    "static_assert": static_assert,
}
