"""`cheaper_mode`, by which a program chooses between the two handlers at compile time."""

from collections.abc import Iterator, Sequence

from kina.dialects import kina as k
from kina.frontend import typed
from kina.frontend.builtins.site import Site
from kina.frontend.elaborate import seeds
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.values import Arg, Value
from kina.symbolic import typical


def _computations(term: typed.Term) -> Iterator[typed.Computation]:
    """All that it runs, also in its regions and in the functions that it calls."""
    pending, seen = [term], set[typed.Function]()
    while pending:
        if isinstance(term := pending.pop(), typed.Result):
            continue
        yield (rhs := term.rhs)
        pending.append(term.body)
        if isinstance(rhs, typed.Structured):
            pending += (region.body for region in rhs.regions)
        elif isinstance(rhs, typed.Call | typed.Handle) and rhs.callee not in seen:
            seen.add(rhs.callee)
            pending.append(rhs.callee.body)


def _elements(leaves: Sequence[typed.Var]) -> int:
    return sum(typical(leaf.type.size) for leaf in leaves)


def cheaper_mode(site: Site, f: Arg, x: Arg) -> Value:
    """A Jacobian takes a forward pass for each input, or a reverse pass for each output."""
    with site.ctx.new_block() as body:
        y = site.apply(f, [x], "f(x)")
    has_reverse_rule = any(
        isinstance(each, typed.Structured) and each.op is k.CustomVjpOp
        for each in _computations(body.term(v.vars_of(y)))
    )
    is_tall = 0 < _elements(seeds.floating(x.value)) <= _elements(seeds.floating(y))
    return "forward" if is_tall and not has_reverse_rule else "reverse"


BUILTINS = {"cheaper_mode": cheaper_mode}
