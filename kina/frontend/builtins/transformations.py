"""`checkpoint`, `custom_jvp` and `custom_vjp`, which make one function from another."""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects.builtin import ArrayAttr, StringAttr

from kina.dialects import kina as k
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import seeds
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Region
from kina.frontend.elaborate.context import Invocation
from kina.frontend.elaborate.describe import require_run_time, wrong_kind
from kina.frontend.elaborate.values import Arg, Binding, Value
from kina.frontend.typed import Var


def _transformed(site: Site, run: Callable[..., Value], **functions: Arg) -> Value:
    for function in functions.values():
        if not isinstance(function.value, v.FUNCTIONS):
            help = f"`{site.name}` gives a function, which is then called: `{site.name}(...)(x)`"
            raise wrong_kind(function, "a function", help)
    held = {name: Binding(*function) for name, function in functions.items()}
    key, tensors = site.ctx.capture(site, held)
    return v.Transformed(site.name, key, held, tensors, tensors, run)


def checkpoint(site: Site, f: Arg) -> Value:
    return _transformed(site, _call_checkpoint, f=f)


def custom_jvp(site: Site, f: Arg, rule: Arg) -> Value:
    return _transformed(site, partial(_call_custom, k.CustomJvpOp), f=f, rule=rule)


def custom_vjp(site: Site, f: Arg, rule: Arg) -> Value:
    return _transformed(site, partial(_call_custom, k.CustomVjpOp), f=f, rule=rule)


def _call_checkpoint(site: Site, call: Invocation, f: Arg) -> Value:
    with site.ctx.new_block() as body:
        result = site.ctx.invoke(call._replace(callee=f))
    region = Region([], body, v.vars_of(result))
    return v.with_vars(result, site.ctx.emit_regions(site.span, k.CheckpointOp, [], region))


def _call_custom(op: type[k.CustomOp], site: Site, call: Invocation, f: Arg, rule: Arg) -> Value:
    if call.named:
        message = f"a function made by `{site.name}` takes no named arguments"
        help = "pass it by position, so that it has a place in the `x` of the rule"
        raise Failure.at(call.named[0][0].span, Code.ARGUMENTS, message, help)
    ctx, given = site.ctx, [arg.value for arg in call.positional]
    x = Arg(given[0] if len(given) == 1 else v.Tuple(given), site.span)

    # The body sees every tensor through a parameter, so that it captures nothing unnoticed.
    inner_f, *inner_arguments = (Arg(v.fresh(arg.value), arg.span) for arg in (f, *call.positional))
    outer = v.Tuple([f.value, *given])
    inner = v.Tuple([inner_f.value, *(arg.value for arg in inner_arguments)])
    outside = dict(zip(inner.vars, outer.vars, strict=True))
    with ctx.new_block() as body:
        y = Arg(ctx.invoke(call._replace(callee=inner_f, positional=inner_arguments)), f.span)
    require_run_time(y, f"the result of a function given to `{site.name}`")
    ends = v.vars_of(y.value)
    arguments = [leaf for arg in inner_arguments for leaf in _tensor_leaves(arg.value)]
    used = body.free_vars(ends).difference(arguments)
    captured = [var for var in inner.vars if var in used]
    names = ArrayAttr(StringAttr(_name_of(outside[var], f.value)) for var in captured)

    parameters = [*arguments, *captured]
    operands = [outside[var] for var in parameters]
    regions = Region(parameters, body, ends), _rule_region(op, site, rule, x, y)
    return v.with_vars(y.value, ctx.emit_regions(site.span, op, operands, *regions, captured=names))


def _rule_region(op: type[k.CustomOp], site: Site, rule: Arg, x: Arg, y: Arg) -> Region:
    ctx, result = site.ctx, Arg(v.fresh(y.value), y.span)
    seeded, derived, form, subject = (
        (x, y, "rule(x, y, dx)", "the tangent that the rule gives and the function's result")
        if op is k.CustomJvpOp
        else (
            y,
            x,
            "rule(x, y, ct)",
            "the gradient that the rule gives and the function's argument",
        )
    )
    parameters = [Var(leaf.type, rule.span) for leaf in seeds.floating(seeded.value)]
    with ctx.new_block() as block:
        seed = Arg(seeds.as_tree(ctx, rule.span, seeded.value, iter(parameters)), rule.span)
        given = Arg(site._replace(span=rule.span).apply(rule, [x, result, seed], form), rule.span)
        derivatives = seeds.as_leaves(ctx, given, derived, subject)
    return Region([*v.vars_of(result.value), *parameters], block, derivatives)


def _tensor_leaves(tree: Value) -> Sequence[Var]:
    return [leaf for leaf in v.leaves(tree) if isinstance(leaf, Var)]


def _name_of(var: Var, function: Value) -> str:
    """The name by which `function` knows a tensor that it captures."""
    if isinstance(function, v.Capturing) and var in function.vars:
        for name, (value, _) in function.open(function.held).items():
            if value is not None and var in v.vars_of(value):
                return _name_of(var, value) if isinstance(value, v.FUNCTIONS) else name
    return var.name or "a tensor"


BUILTINS = {"checkpoint": checkpoint, "custom_jvp": custom_jvp, "custom_vjp": custom_vjp}
