"""`handle f(x) with reverseMode` and `forwardMode`."""

from collections.abc import Iterator, Sequence

from kina.dialects import kina as k
from kina.frontend import typed
from kina.frontend.diagnostics import Code, Failure, counted, suggestion
from kina.frontend.elaborate import calls, expect, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.describe import blame, require_run_time, require_same, type_labels
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.source import Span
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
    callee, operands = calls.specialise(ctx, invocation)
    y = Arg(callee.result, invocation.span)
    require_run_time(y, "the result of a handled call")

    given = None if node.seeds is None else _positional(ctx, node.seeds, scope, Code.SEED)
    if handler is k.HandleReverseOp:
        seeds, derived = _cotangents(ctx, node, given, y), varying
    else:
        seeds, derived = _tangents(ctx, node, given or [], varying), [y]
    asked = [leaf.type for arg in derived for leaf in _floating(arg.value)]
    rhs = typed.Handle(node.span, [*operands, *seeds], handler, callee.function, wrt)
    results = iter(ctx.bind(rhs, [*callee.function.result_type, *asked]))
    primal = v.with_vars(y.value, results)
    return v.Tuple([primal, *(_derivative(ctx, node.span, arg.value, results) for arg in derived)])


def _plain_call(ctx: Context, node: s.Expr, scope: Scope) -> calls.Invocation:
    callee = None
    if isinstance(node, s.Call | s.MethodCall):
        left = ctx.argument(node.left, scope)
        if isinstance(node, s.Call):
            callee = left
        elif names.has_member(left.value, node.name):
            callee = Arg(names.member(ctx, left, node.name), node.name.span)
        if callee:
            arguments = _positional(ctx, node.arguments, scope, Code.HANDLED_CALL)
            return calls.Invocation(callee, arguments, (), node.span)
    message = "what is handled must be one plain call"
    help = "put the whole computation in a function: `handle (fn(x) { ... })(x) with ...`"
    raise Failure.at(node.span, Code.HANDLED_CALL, message, help)


def _positional(ctx: Context, nodes: Sequence[s.Argument], scope: Scope, code: Code) -> list[Arg]:
    for node in nodes:
        if node.name:
            help = "pass it by position, or inside a function that is handled"
            raise Failure.at(node.span, code, "a handler takes no named arguments", help)
    return [ctx.argument(node.value, scope) for node in nodes]


def _is_floating(leaf: Value) -> bool:
    return isinstance(leaf, Var) and leaf.type.dtype.is_float


def _floating(tree: Value) -> list[Var]:
    return [leaf for leaf in v.leaves(tree) if isinstance(leaf, Var) and _is_floating(leaf)]


def _varying(invocation: calls.Invocation) -> tuple[list[Arg], list[int]]:
    """The arguments that hold a floating tensor, and the positions of those among all tensors."""
    wrt: list[int] = []
    position = 0
    for arg in invocation.positional:
        for leaf in v.leaves(arg.value):
            if _is_floating(leaf):
                wrt.append(position)
            elif isinstance(leaf, v.List) and any(map(_is_floating, leaf.vars)):
                message = "tensors in a list have no gradient"
                raise blame(arg, Code.HANDLED_CALL, message, "keep them in a tuple or a record")
            position += len(v.vars_of(leaf))
    if not wrt:
        message = "no argument of this call holds a floating tensor"
        help = "pass what is to be differentiated as an argument: what is captured is constant"
        also = type_labels(*invocation.positional[:4])
        raise Failure.at(invocation.span, Code.NO_FLOATING_ARGUMENT, message, help, also)
    return [arg for arg in invocation.positional if _floating(arg.value)], wrt


def _cotangents(ctx: Context, node: s.Handle, given: list[Arg] | None, y: Arg) -> list[Var]:
    if given is None:
        if (count := len(_floating(y.value))) > 1:
            message = f"the result has {count} floating tensors, so it needs a seed"
            help = "say what each counts for: for `(loss, metrics)` write `reverseMode((1, 0))`"
            raise Failure.at(node.handler.span, Code.SEED, message, help, type_labels(y))
        given = [Arg(1, node.handler.span)]
    if len(given) != 1:
        message = f"`reverseMode` takes one seed, but is given {len(given)}"
        help = "the seed has the result's type: for a tuple write `reverseMode((a, b))`"
        raise Failure.at(node.handler.span, Code.SEED, message, help)
    return _seeds(ctx, given[0], y, "the seed and the result")


def _tangents(ctx: Context, node: s.Handle, given: list[Arg], varying: list[Arg]) -> list[Var]:
    if len(given) != len(varying):
        message = f"`forwardMode` needs {counted(len(varying), 'tangent')}, not {len(given)}"
        help = "give one for each argument that holds a floating tensor"
        raise Failure.at(node.handler.span, Code.SEED, message, help, type_labels(*varying[:4]))
    pairs = zip(given, varying, strict=True)
    return [var for pair in pairs for var in _seeds(ctx, *pair, "the tangent and its argument")]


def _seeds(ctx: Context, seed: Arg, primal: Arg, subject: str) -> list[Var]:
    """A tensor for each floating leaf of `primal`. In `seed`, a number stands for a subtree."""
    given, tree = seed.value, primal.value
    if v.is_number(given):
        return [expect.full(ctx, seed.span, leaf.type, given) for leaf in _floating(tree)]
    if isinstance(given, v.Group) and isinstance(tree, v.Group) and given.layout == tree.layout:
        return [
            var
            for part, item in zip(given.items, tree.items, strict=True)
            for var in _seeds(ctx, Arg(part, seed.span), Arg(item, primal.span), subject)
        ]
    require_same(seed, primal, subject)
    return _floating(given)


def _derivative(ctx: Context, span: Span, tree: Value, results: Iterator[Var]) -> Value:
    def of(leaf: Value) -> Value:
        if _is_floating(leaf):
            return next(results)
        return expect.full(ctx, span, leaf.type, 0) if isinstance(leaf, Var) else leaf

    return v.with_leaves(tree, map(of, v.leaves(tree)))
