"""Built-ins that rearrange elements."""

from kina.dialects import kina as k
from kina.frontend.builtins.compose import (
    broadcast_to,
    concatenated,
    reshaped,
    transposed,
    with_new_axis,
)
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.describe import blame, lacks_an_axis, require_same, show, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Polynomial, Quotient, Size, product, variables


def broadcast(site: Site, x: Arg, shape: Arg) -> Value:
    target = expect.shape(site.ctx, shape)
    if isinstance(x.value, v.Operand):
        return x.value
    var = expect.tensor(x)
    source = var.type.shape
    if k.broadcasts(source, target):
        return broadcast_to(site, var, target)

    message = f"cannot broadcast {list(source)} to {list(target)}"
    help = "trailing axes are aligned, and only size 1 stretches: `reshape` to add such an axis"
    if len(source) > len(target):
        raise blame(x, Code.BROADCAST, f"{message}, which has fewer axes", "reduce or reshape it")
    if lacks_an_axis(source, target):
        help = f"if a reduction dropped the axis, give it `keepdims = true`; {help}"
    axis = next(i for i in range(-1, -len(source) - 1, -1) if source[i] not in (1, target[i]))
    message += f": axis {axis} differs, {source[axis]} against {target[axis]}"
    raise blame(x, Code.BROADCAST, message, help)


def reshape(site: Site, x: Arg, shape: Arg) -> Value:
    ctx, var, sizes = site.ctx, expect.tensor(x), expect.shape(site.ctx, shape, least=-1)
    count, known = var.type.size, product(size for size in sizes if size != -1)

    def failure(help: str) -> Failure:
        message = f"cannot reshape {list(var.type.shape)} to {list(sizes)}"
        return blame(x, Code.RESHAPE, message, help)

    if -1 in sizes:
        help = "only one size may be -1, and then no other may be 0"
        ctx.require(lambda: failure(help), 1 - sizes.count(-1), known - 1)
        help = f"its {count} elements are no multiple of {known}"
        ctx.require_zero(lambda: failure(help), count % known)
        return reshaped(site, var, [count // known if size == -1 else size for size in sizes])
    help = f"it has {count} elements, and that shape holds {known}"
    excess = ctx.facts.canonical(count - known)
    is_equal = ctx.facts.holds(excess) and ctx.facts.holds(-excess)
    if not is_equal and not _differ_by_rounding(count, known):
        raise failure(help)
    ctx.require_zero(lambda: failure(help), excess)
    return reshaped(site, var, sizes)


def _differ_by_rounding(a: Size, b: Size) -> bool:
    """Whether a division being exact may make them equal, as it does `n` and `2 * floor(n / 2)`."""
    difference = a - b
    terms = difference.terms if isinstance(difference, Polynomial) else ()
    has_quotient = any(isinstance(atom, Quotient) for monomial, _ in terms for atom in monomial)
    return has_quotient and variables([a]) == variables([b])


def transpose(site: Site, x: Arg, perm: Arg | None = None) -> Value:
    var = expect.tensor(x)
    rank = var.type.rank
    if perm:
        order = [expect.axis(item, x, rank) for item in expect.items(perm)]
        if sorted(order) != list(range(rank)):
            message = f"{show(perm.value)} does not name each of {rank} axes once"
            raise blame(perm, Code.AXIS, message, "list the axes in their new order", x)
    elif rank < 2:
        message = f"a tensor of rank {rank} has no two axes to swap"
        raise blame(x, Code.AXIS, message, "add an axis with `reshape`")
    else:
        order = [*range(rank - 2), rank - 1, rank - 2]
    return transposed(site, var, order)


def require_same_off_axis(found: Arg, expected: Arg, axis: int, subject: str) -> None:
    """Fail unless two tensors have one type, but for their sizes along `axis`."""
    a, b = expect.tensor(found), expect.tensor(expected)
    if a.type.rank == b.type.rank:
        fitting = b.type.with_size(axis, a.type.shape[axis])
        expected = Arg(Var(fitting, b.origin), expected.span)
        subject = f"{subject}, which must agree off axis {axis},"
    require_same(found, expected, subject)


def _parts(site: Site, parts: Arg) -> list[Arg]:
    if not isinstance(parts.value, v.Tuple | v.List) or not parts.value.items:
        raise wrong_kind(parts, "a tuple of tensors", f"write `{site.name}((a, b), axis)`")
    return [Arg(item, parts.span) for item in parts.value.items]


def concat(site: Site, parts: Arg, axis: Arg) -> Value:
    args = _parts(site, parts)
    tensors = [expect.tensor(arg) for arg in args]
    along = expect.axis(axis, args[0], tensors[0].type.rank)
    for arg in args[1:]:
        require_same_off_axis(arg, args[0], along, "the parts of `concat`")
    return concatenated(site, tensors, along)


def stack(site: Site, parts: Arg, axis: Arg | None = None) -> Value:
    args = _parts(site, parts)
    tensors = [expect.tensor(arg) for arg in args]
    along = expect.axis(axis, args[0], tensors[0].type.rank + 1) if axis else 0
    for arg in args[1:]:
        require_same(arg, args[0], "the parts of `stack`")
    return concatenated(site, [with_new_axis(site, tensor, along) for tensor in tensors], along)


BUILTINS = {
    "broadcast": broadcast,
    "reshape": reshape,
    "transpose": transpose,
    "concat": concat,
    "stack": stack,
}
