"""`fold`, `scan`, `map` and `while_loop`."""

from kina.dialects import kina as k
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Region
from kina.frontend.elaborate.describe import (
    blame,
    describe,
    require_run_time,
    require_same,
    wrong_kind,
)
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Size


def carry_and_output(site: Site, f: Arg, result: Value) -> tuple[Value, Value]:
    if isinstance(result, v.Tuple) and len(result.items) == 2:
        return result.items[0], result.items[1]
    message = f"the function of `{site.name}` must give `(carry, y)`, but gives {describe(result)}"
    raise blame(f, Code.LOOP, message, "return a pair")


def unrolled(site: Site, f: Arg, init: Arg, items: list[Arg]) -> Value:
    carry = init.value
    for item in items:
        carry = site.apply(f, [Arg(carry, init.span), item], "f(carry, x)")
    return carry


def _length(site: Site, xs: Arg) -> Size:
    repeat = "to repeat `n` times, loop over `iota(I32, [n], 0)`"
    if v.is_number(xs.value) or isinstance(xs.value, v.List):
        raise wrong_kind(xs, "a tensor or a tree of tensors to loop over", repeat)
    require_run_time(xs, f"what `{site.name}` loops over")
    tensors = v.vars_of(xs.value)
    if not tensors or any(var.type.rank == 0 for var in tensors):
        message = f"`{site.name}` needs a leading axis to loop over"
        raise blame(xs, Code.LOOP, message, repeat)
    first, *others = (Arg(var, xs.span) for var in tensors)
    length = tensors[0].type.shape[0]
    for var, other in zip(tensors[1:], others, strict=True):
        if var.type.shape[0] != length:
            message = f"the leading axes differ: {length} against {var.type.shape[0]}"
            raise blame(first, Code.LOOP, message, "give every leaf the same length", other)
    return length


def _row(xs: Arg) -> Arg:
    rows = (Var(var.type.without([0]), xs.span) for var in v.vars_of(xs.value))
    return Arg(v.with_vars(xs.value, rows), xs.span)


def _loop(site: Site, f: Arg, init: Arg, xs: Arg, stacks: bool) -> Value:
    ctx, length = site.ctx, _length(site, xs)
    carry, row = Arg(v.fresh(init.value), init.span), _row(xs)
    with ctx.new_block() as body:
        result = site.apply(f, [carry, row], "f(carry, x)")
    following, y = carry_and_output(site, f, result) if stacks else (result, v.Tuple(()))
    require_same(init, Arg(following, f.span), "the first carry and the next")
    if isinstance(y, v.Nothing):
        help = "use `fold`, whose function gives only the carry"
        raise wrong_kind(Arg(y, f.span), "a tensor or a tree of tensors to stack", help)
    require_run_time(Arg(y, f.span), f"what `{site.name}` stacks")

    initial, items = v.vars_of(init.value), v.vars_of(xs.value)
    region = Region([*v.vars_of(carry.value), *v.vars_of(row.value)], body, v.vars_of(result))
    results = ctx.emit_regions(
        site.span, k.ScanOp, [*initial, *items], region, length=length, carried=len(initial)
    )
    return v.with_vars(result, results)


def fold(site: Site, f: Arg, init: Arg, xs: Arg) -> Value:
    if isinstance(xs.value, v.List):
        return unrolled(site, f, init, [Arg(item, xs.span) for item in xs.value.items])
    return _loop(site, f, init, xs, stacks=False)


def scan(site: Site, f: Arg, init: Arg, xs: Arg) -> Value:
    return _loop(site, f, init, xs, stacks=True)


def map_rows(site: Site, f: Arg, xs: Arg) -> Value:
    ctx = site.ctx
    if isinstance(xs.value, v.List):
        return v.List([site.apply(f, [item], "f(x)") for item in expect.items(xs)])
    length, row = _length(site, xs), _row(xs)
    with ctx.new_block() as body:
        y = site.apply(f, [row], "f(x)")
    require_run_time(Arg(y, f.span), "what `map` stacks")
    items, region = v.vars_of(xs.value), Region(v.vars_of(row.value), body, v.vars_of(y))
    return v.with_vars(y, ctx.emit_regions(site.span, k.MapOp, items, region, length=length))


def while_loop(site: Site, condition: Arg, step: Arg, init: Arg) -> Value:
    ctx, initial = site.ctx, v.vars_of(init.value)
    tested, stepped = (Arg(v.fresh(init.value), init.span) for _ in range(2))
    with ctx.new_block() as body:
        following = site.apply(step, [stepped], "step(carry)")
    require_same(init, Arg(following, step.span), "the first carry and the next")
    with ctx.new_block() as test:
        holds = site.apply(condition, [tested], "condition(carry)")
        goes_on = [expect.condition(Arg(holds, condition.span))]
    regions = [
        Region(v.vars_of(tested.value), test, goes_on),
        Region(v.vars_of(stepped.value), body, v.vars_of(following)),
    ]
    return v.with_vars(following, ctx.emit_regions(site.span, k.WhileOp, initial, *regions))


BUILTINS = {"fold": fold, "scan": scan, "map": map_rows, "while_loop": while_loop}
