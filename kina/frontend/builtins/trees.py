"""Built-ins over the leaves of trees."""

from kina.frontend.builtins.loops import carry_and_output, unrolled
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import blame, show
from kina.frontend.elaborate.values import Arg, Value


def _leaves(tree: Arg) -> list[Arg]:
    return [Arg(leaf, tree.span) for leaf in v.leaves(tree.value)]


def _aligned(a: Arg, b: Arg) -> list[Arg]:
    """The leaf of `b` for each leaf of `a`. A leaf of `b` may stand for a subtree."""
    if not isinstance(b.value, v.Tuple | v.Record):
        return [b] * len(v.leaves(a.value))
    if not isinstance(a.value, v.Group) or a.value.layout != b.value.layout:
        message = f"the trees differ in structure: `{show(b.value)}` against `{show(a.value)}`"
        help = "a later tree has the structure of the first, or a leaf in place of a subtree"
        raise blame(b, Code.STRUCTURE_MISMATCH, message, help, a)
    pairs = zip(a.value.items, b.value.items, strict=True)
    return [leaf for x, y in pairs for leaf in _aligned(Arg(x, a.span), Arg(y, b.span))]


def tree_map(site: Site, f: Arg, a: Arg, *others: Arg) -> Value:
    groups = zip(_leaves(a), *(_aligned(a, other) for other in others), strict=True)
    results = [site.apply(f, group, "f(a_leaf, ...)") for group in groups]
    return v.with_leaves(a.value, iter(results))


def tree_reduce(site: Site, f: Arg, init: Arg, a: Arg) -> Value:
    return unrolled(site, f, init, _leaves(a))


def tree_scan(site: Site, f: Arg, init: Arg, a: Arg) -> Value:
    carry, results = init.value, list[Value]()
    for leaf in _leaves(a):
        pair = site.apply(f, [Arg(carry, init.span), leaf], "f(carry, leaf)")
        carry, result = carry_and_output(site, f, pair)
        results.append(result)
    return v.Tuple([carry, v.with_leaves(a.value, iter(results))])


BUILTINS = {"tree_map": tree_map, "tree_reduce": tree_reduce, "tree_scan": tree_scan}
