"""Calls. A function is elaborated once for each kind of arguments and captures that it meets."""

from collections.abc import Hashable, Mapping, Sequence

from kina.frontend import typed
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure, Label, counted, listing, suggestion
from kina.frontend.elaborate import annotations, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Block
from kina.frontend.elaborate.context import Context, Invocation, Specialisation
from kina.frontend.elaborate.describe import describe, type_labels, wrong_kind
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.library import is_library
from kina.frontend.source import Span
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.typed import Var, Vars

ANONYMOUS = "fn"
_SPECIALISATION_PARTS = 64  # its fixed cost, in the units of `Context.spend`

Slots = Sequence[Arg | None]
"""An argument for each parameter, with None where the default applies."""


def make_closure(ctx: Context, node: s.Function, scope: Scope, name: str) -> v.Closure:
    held = ctx.captured(node, scope)
    key, tensors = ctx.capture(node, held)
    closure = v.Closure(name, key, held, tensors, tensors, node, scope)
    if is_fully_annotated(node):
        as_declared(ctx, closure)
    return closure


def is_fully_annotated(node: s.Function) -> bool:
    return not node.generics and all(parameter.type for parameter in node.parameters)


def is_export(node: s.Function) -> bool:
    """Whether its types are known but for run-time sizes."""
    is_marked = all(isinstance(generic, s.MarkedName) for generic in node.generics)
    return is_marked and all(parameter.type for parameter in node.parameters)


def parameter_name(parameter: s.Parameter, position: int) -> str:
    return parameter.pattern.text if isinstance(parameter.pattern, s.Name) else f"#{position + 1}"


@recursive
def call(ctx: Context, invocation: Invocation) -> Value:
    callee, span = invocation.callee.value, invocation.span
    given = [*invocation.positional, *(arg for _, arg in invocation.named)]
    ctx.spend(span, sum(v.size_of(arg.value) for arg in given))
    if isinstance(callee, v.Builtin):
        slots = _slots(invocation, callee.name, callee.parameters, callee.is_variadic)
        result = callee.run(Site(ctx, span, callee.name), *slots)
        ctx.spend(span, v.size_of(result))
        return ctx.canonical(span, result)
    if isinstance(callee, v.Transformed):
        held = {name: Arg(f, at) for name, (f, at) in callee.open(callee.held).items() if f}
        return callee.run(Site(ctx, span, callee.name), invocation, **held)
    return invoke(ctx, *specialise(ctx, invocation), span)


def invoke(ctx: Context, callee: Specialisation, operands: Vars, span: Span) -> Value:
    function = callee.function
    ctx.spend(span, v.size_of(callee.result))
    if isinstance(function.body, typed.Result):  # it computes nothing at run time
        passed = dict(zip(function.parameters, operands, strict=True))
        results = [passed[var] for var in function.body.values]
    else:
        results = ctx.bind(typed.Call(span, operands, function), function.result_type)
    return v.with_vars(callee.result, iter(results))


def handled_function(ctx: Context, invocation: Invocation) -> tuple[Specialisation, Vars]:
    """As `specialise`, for any callee. What the user did not write gets the line of the call."""
    callee = invocation.callee.value
    if isinstance(callee, v.Builtin | v.Transformed) or (
        isinstance(callee, v.Closure) and is_library(callee.node.span.source)
    ):
        return _wrap(ctx, invocation, callee.name)
    return specialise(ctx, invocation)


def specialise(ctx: Context, invocation: Invocation) -> tuple[Specialisation, Vars]:
    """The function that a call runs, and its operands: those of the arguments come first."""
    closure, span = invocation.callee.value, invocation.span
    if not isinstance(closure, v.Closure):
        raise wrong_kind(invocation.callee, "a function", "only a function can be called")
    parameters = enumerate(closure.node.parameters)
    required = {parameter_name(p, position): p.default is None for position, p in parameters}
    slots = _slots(invocation, closure.name, required, is_variadic=False)
    given = [arg for arg in slots if arg]
    key = _key(closure, slots)
    if key not in ctx.specialisations:
        ctx.spend(span, _SPECIALISATION_PARTS + len(closure.held) + len(closure.vars))
        what = f"`{closure.name}`" if closure.name != ANONYMOUS else "a function"
        with ctx.calling(span, f"in this call of {what}", [arg.span for arg in given]):
            ctx.specialisations[key], _ = _elaborate(ctx, closure, slots, span)
    specialisation = ctx.specialisations[key]
    operands = [var for arg in given for var in v.vars_of(arg.value)]
    return specialisation, operands + [closure.vars[index] for index in specialisation.captures]


def as_declared(ctx: Context, closure: v.Closure) -> tuple[Specialisation, Sequence[Value]]:
    """A fully annotated function at the types that it declares, and its parameters' values."""
    if closure.key not in ctx.declared:
        specialisation, values = _elaborate(ctx, closure, None, closure.node.span)
        key = _key(closure, [Arg(value, closure.node.span) for value in values])
        ctx.specialisations[key] = specialisation
        ctx.declared[closure.key] = specialisation, values
    return ctx.declared[closure.key]


def _key(closure: v.Closure, slots: Slots) -> Hashable:
    return closure.key, *(arg and v.key_of(arg.value) for arg in slots)


def _slots(
    invocation: Invocation, function: str, parameters: Mapping[str, bool], is_variadic: bool
) -> Slots:
    def failure(span: Span, message: str, help: str = "") -> Failure:
        help = help or invocation.convention or f"its parameters are: {listing(parameters)}"
        return Failure.at(span, Code.ARGUMENTS, f"{title} {message}", help)

    title = "this function" if function == ANONYMOUS else f"`{function}`"
    positional = invocation.positional
    if len(positional) > len(parameters) and not is_variadic:
        takes = counted(len(parameters), "argument")
        help = ""
        if (last := list(parameters)[-1:]) in (["shape"], ["perm"]):
            help = f"`{last[0]}` is one list, in square brackets"
        raise failure(invocation.span, f"takes {takes}, but is given {len(positional)}", help)
    given = dict(zip(parameters, positional, strict=False))
    for name, arg in invocation.named:
        if name.text not in parameters:
            help = suggestion(name.text, parameters)
            raise failure(name.span, f"has no parameter `{name.text}`", help)
        if name.text in given:
            raise failure(name.span, f"is given `{name.text}` twice", "remove one of the two")
        given[name.text] = arg
    if missing := [name for name, needed in parameters.items() if needed and name not in given]:
        raise failure(invocation.span, f"needs an argument for {listing(missing)}")
    return [*map(given.get, parameters), *positional[len(parameters) :]]


def _elaborate(
    ctx: Context, closure: v.Closure, slots: Slots | None, span: Span
) -> tuple[Specialisation, list[Value]]:
    """Elaborate the body for `slots`, or without them for the declared types."""
    node, inner = closure.node, v.fresh(closure)
    assert isinstance(inner, v.Closure)
    for var, outer in zip(inner.vars, closure.vars, strict=True):
        var.name = outer.name
    scope = Scope(inner.open(inner.held), closure)
    passed: list[Value] = []
    bound: list[Value] = []  # with the defaults
    with ctx.new_block() as block:
        if slots is not None and node.generics:
            _infer_generics(ctx, node, slots, scope, span)
        for position, parameter in enumerate(node.parameters):
            given = slots[position] if slots is not None else None
            if given:
                value = v.fresh(given.value, parameter.type and parameter.span)
                passed.append(value)
                _check_argument(ctx, parameter, given, scope)
                arg = Arg(value, given.span)
            elif slots is None and parameter.type:
                passed.append(_declare(ctx, parameter, parameter.type, scope))
                arg = Arg(passed[-1], parameter.type.span)
            else:
                assert parameter.default
                arg = ctx.argument(parameter.default, scope)
                _check_argument(ctx, parameter, arg, scope)
            names.bind_pattern(ctx, scope, parameter.pattern, arg)
            bound.append(arg.value)
        result = ctx.evaluate(node.body, scope)
        if node.result:
            last = node.body.body if isinstance(node.body, s.Chain) else node.body
            subject = "the result and its declared type"
            annotations.check(ctx, Arg(result, last.span), node.result, scope, subject)
    if ctx.observer:
        ctx.observer.call(node, bound, result)
    parameters = [var for value in passed for var in v.vars_of(value)]
    return finish(closure.name, node.span, parameters, block, result, inner.vars), passed


def _declare(ctx: Context, parameter: s.Parameter, annotation: s.Type, scope: Scope) -> Value:
    if parameter.default:
        with ctx.new_block():  # a default is checked here, and computed only by calls that use it
            _check_argument(ctx, parameter, ctx.argument(parameter.default, scope), scope)
    return v.fresh(annotations.example_of(ctx, annotation, scope), parameter.span)


def _check_argument(ctx: Context, parameter: s.Parameter, arg: Arg, scope: Scope) -> None:
    if parameter.type:
        subject = f"the argument and the parameter `{parameter.pattern.span.text[:40]}`"
        annotations.check(ctx, arg, parameter.type, scope, subject)


def _infer_generics(ctx: Context, node: s.Function, slots: Slots, scope: Scope, span: Span) -> None:
    inference = annotations.Inference(ctx, Scope(dict(scope.names), scope.owner), node.generics)
    with ctx.new_block():  # only compile-time values leave it
        for parameter, arg in zip(node.parameters, slots, strict=True):
            if not inference.unknown:
                break
            if arg and parameter.type:
                inference.from_type(parameter.type, arg.value)
                if not inference.fits:
                    written = " ".join(parameter.type.span.text.split())
                    message = f"expected a `{written}`, but found {describe(arg.value)}"
                    first, *rest = *type_labels(arg), Label(parameter.span, "declared here")
                    help = "give the argument the structure and the rank of that type"
                    raise Failure.at(first, Code.GENERIC, message, help, rest)
            if arg:
                names.bind_pattern(ctx, inference.scope, parameter.pattern, arg)
            else:
                annotations.bind_default(ctx, parameter, inference)
    for generic in node.generics:
        if generic.text in inference.unknown:
            message = f"this call gives the generic `{generic.text}` no value"
            help = "let it stand alone in a parameter's type, or make it a parameter itself"
            raise Failure.at(span, Code.GENERIC, message, help, [Label(generic.span)])
        names.define(ctx, scope, generic, inference.found[generic.text])


def _wrap(ctx: Context, invocation: Invocation, name: str) -> tuple[Specialisation, Vars]:
    """A function whose body is just the call. It also takes the tensors that the callee holds."""
    given = [*invocation.positional, invocation.callee]
    *arguments, callee = inner = [Arg(v.fresh(value), span) for value, span in given]
    with ctx.new_block() as block:
        result = call(ctx, invocation._replace(callee=callee, positional=arguments))
    parameters = [var for arg in inner for var in v.vars_of(arg.value)]
    operands = [var for arg in given for var in v.vars_of(arg.value)]
    return finish(name, invocation.span, parameters, block, result), operands


def finish(
    name: str, span: Span, parameters: Vars, block: Block, result: Value, captured: Vars = ()
) -> Specialisation:
    """Make a function of `block`. Of `captured`, it takes only the tensors that it uses."""
    results = v.vars_of(result)
    used = block.free_vars(results) if captured else set[Var]()
    captures = [index for index, var in enumerate(captured) if var in used]
    inputs = [*parameters, *(captured[index] for index in captures)]
    types = [var.type for var in results]
    function = typed.Function(name, span, inputs, block.term(results), types, block.size)
    return Specialisation(function, result, captures)
