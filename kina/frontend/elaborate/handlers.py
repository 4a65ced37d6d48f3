"""`handle f(x) with reverseMode` and `forwardMode`."""

from collections.abc import Sequence

from kina.dialects import kina as k
from kina.frontend import typed
from kina.frontend.diagnostics import Code, Failure, counted, suggestion
from kina.frontend.elaborate import calls, names, seeds
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context, Invocation
from kina.frontend.elaborate.describe import blame, require_run_time, type_labels
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.syntax import tree as s
from kina.frontend.typed import Var

_HANDLERS = {"reverseMode": k.HandleReverseOp, "forwardMode": k.HandleForwardOp}


def handle(ctx: Context, node: s.Handle, scope: Scope) -> Value:
    handler = _HANDLERS.get(node.handler.text)
    if handler is None:
        message = f"unknown handler `{node.handler.text}`"
        help = suggestion(node.handler.text, _HANDLERS) or "write `reverseMode` or `forwardMode`"
        raise Failure.at(node.handler.span, Code.UNKNOWN_HANDLER, message, help)
    invocation = _plain_call(ctx, node.call, scope)
    varying, wrt = _varying(invocation)
    callee, operands = calls.handled_function(ctx, invocation)
    y = Arg(callee.result, invocation.span)
    require_run_time(y, "the result of a handled call")

    given = None if node.seeds is None else _positional(ctx, node.seeds, scope, Code.SEED)
    if handler is k.HandleReverseOp:
        passed, derived = _cotangents(ctx, node, given, y), varying
    else:
        passed, derived = _tangents(ctx, node, given or [], varying), [y]
    _, types = handler.infer([var.type for var in operands], callee.function.result_type, wrt)
    rhs = typed.Handle(node.span, [*operands, *passed], handler, callee.function, wrt)
    results = iter(ctx.bind(rhs, types))
    primal = v.with_vars(y.value, results)
    return v.Tuple(
        [primal, *(seeds.as_tree(ctx, node.span, arg.value, results) for arg in derived)]
    )


def _plain_call(ctx: Context, node: s.Expr, scope: Scope) -> Invocation:
    callee = None
    if isinstance(node, s.Call | s.MethodCall):
        left = ctx.argument(node.left, scope)
        if isinstance(node, s.Call):
            callee = left
        elif names.has_member(left.value, node.name):
            callee = Arg(names.member(ctx, left, node.name), node.name.span)
        if callee:
            arguments = _positional(ctx, node.arguments, scope, Code.HANDLED_CALL)
            return Invocation(callee, arguments, (), node.span)
    message = "what is handled must be one plain call"
    help = "put the whole computation in a function: `handle (fn(x) { ... })(x) with ...`"
    raise Failure.at(node.span, Code.HANDLED_CALL, message, help)


def _positional(ctx: Context, nodes: Sequence[s.Argument], scope: Scope, code: Code) -> list[Arg]:
    for node in nodes:
        if node.name:
            help = "pass it by position, or inside a function that is handled"
            raise Failure.at(node.span, code, "a handler takes no named arguments", help)
    return [ctx.argument(node.value, scope) for node in nodes]


def _varying(invocation: Invocation) -> tuple[list[Arg], list[int]]:
    """The arguments that hold a floating tensor, and the positions of those among all tensors."""
    wrt: list[int] = []
    position = 0
    for arg in invocation.positional:
        for leaf in v.leaves(arg.value):
            if seeds.is_floating(leaf):
                wrt.append(position)
            elif isinstance(leaf, v.List) and any(map(seeds.is_floating, leaf.vars)):
                message = "tensors in a list have no gradient"
                raise blame(arg, Code.HANDLED_CALL, message, "keep them in a tuple or a record")
            position += len(v.vars_of(leaf))
    if not wrt:
        message = "no argument of this call holds a floating tensor"
        help = "pass what is to be differentiated as an argument: what is captured is constant"
        if any(v.is_number(arg.value) for arg in invocation.positional):
            help = f"{help}, and so is a number, unless it is made a tensor: `full(F32, [], 3)`"
        also = type_labels(*invocation.positional[:4])
        raise Failure.at(invocation.span, Code.NO_FLOATING_ARGUMENT, message, help, also)
    return [arg for arg in invocation.positional if seeds.floating(arg.value)], wrt


def _cotangents(ctx: Context, node: s.Handle, given: list[Arg] | None, y: Arg) -> list[Var]:
    if given is None:
        if (count := len(seeds.floating(y.value))) > 1:
            message = f"the result has {count} floating tensors, so it needs a seed"
            help = "say what each counts for: for `(loss, metrics)` write `reverseMode((1, 0))`"
            raise Failure.at(node.handler.span, Code.SEED, message, help, type_labels(y))
        given = [Arg(1, node.handler.span)]
    if len(given) != 1:
        message = f"`reverseMode` takes one seed, but is given {len(given)}"
        help = "the seed has the result's type: for a tuple write `reverseMode((a, b))`"
        raise Failure.at(node.handler.span, Code.SEED, message, help)
    return seeds.as_leaves(ctx, given[0], y, "the seed and the result")


def _tangents(ctx: Context, node: s.Handle, given: list[Arg], varying: list[Arg]) -> list[Var]:
    if len(given) != len(varying):
        message = f"`forwardMode` needs {counted(len(varying), 'tangent')}, not {len(given)}"
        help = "give one for each argument that holds a floating tensor"
        raise Failure.at(node.handler.span, Code.SEED, message, help, type_labels(*varying[:4]))
    pairs = zip(given, varying, strict=True)
    return [
        var for pair in pairs for var in seeds.as_leaves(ctx, *pair, "the tangent and its argument")
    ]
