"""A derivative is a tree to the program, and a tensor for each floating leaf to the IR."""

from collections.abc import Iterator

from kina.frontend.elaborate import scalars
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.describe import require_same
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.source import Span
from kina.frontend.typed import Var


def is_floating(leaf: Value) -> bool:
    return isinstance(leaf, Var) and leaf.type.dtype.is_float


def floating(tree: Value) -> list[Var]:
    return [leaf for leaf in v.leaves(tree) if isinstance(leaf, Var) and is_floating(leaf)]


def as_leaves(ctx: Context, seed: Arg, primal: Arg, subject: str) -> list[Var]:
    """A tensor for each floating leaf of `primal`. In `seed`, a number stands for a subtree."""
    given, tree = seed.value, primal.value
    if v.is_number(given):
        return [scalars.full(ctx, seed.span, leaf.type, given) for leaf in floating(tree)]
    if isinstance(given, v.Group) and isinstance(tree, v.Group) and given.layout == tree.layout:
        return [
            var
            for part, item in zip(given.items, tree.items, strict=True)
            for var in as_leaves(ctx, Arg(part, seed.span), Arg(item, primal.span), subject)
        ]
    require_same(seed, primal, subject)
    return floating(given)


def as_tree(ctx: Context, span: Span, tree: Value, results: Iterator[Var]) -> Value:
    """`tree` with the next of `results` for each floating leaf, and zeros for other tensors."""

    def of(leaf: Value) -> Value:
        if is_floating(leaf):
            return next(results)
        return scalars.full(ctx, span, leaf.type, 0) if isinstance(leaf, Var) else leaf

    return v.with_leaves(tree, map(of, v.leaves(tree)))
