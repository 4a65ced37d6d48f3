"""Built-ins that work at compile time only."""

from kina import limits
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import wrong_kind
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
    return v.List(range(min(expect.integer(n), limits.VALUE_PARTS)))


def static_assert(site: Site, condition: Arg, message: Arg) -> Value:
    if not isinstance(message.value, str):
        raise wrong_kind(message, "a string")
    if not expect.boolean(condition):
        help = "change the call so that the condition holds"
        raise Failure.at(condition.span, Code.ASSERTION, message.value, help)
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
