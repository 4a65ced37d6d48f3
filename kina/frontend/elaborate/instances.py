"""Exports of functions that are generic or lack types: `name=f<2, 3>`, and calls from Python."""

from dataclasses import replace

from kina.dialects.kina import DType, Placement, Tensor
from kina.frontend.diagnostics import Code, Failure, counted, listing
from kina.frontend.elaborate import annotations, calls, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context, Invocation, require_within_limits
from kina.frontend.elaborate.describe import wrong_kind
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.lexer import tokenize
from kina.frontend.syntax.parser import Parser
from kina.frontend.typed import Var
from kina.signature import TensorType
from kina.specialisation import Argument, Call, DTypeName, Parameter, Scalar

_FORM = "write `name=function<value, ...>`"


def parse_instance(text: str) -> tuple[s.Name, s.NamedType]:
    """The two parts of `name=f<2, 3>`. The second is written like the use of a type alias."""
    parser = Parser(tokenize(Source("--export", text)))
    name = parser.name(_FORM)
    parser.expect("=", _FORM)
    if parser.token.kind != "name":
        raise parser.unexpected("a function", _FORM)
    instance = parser.type()
    if not parser.accept("end"):
        raise parser.unexpected("the end of the export", _FORM)
    assert isinstance(instance, s.NamedType)
    return name, instance


def instantiate(ctx: Context, instance: s.NamedType, scope: Scope) -> v.Closure:
    """The function that `instance` names, closed over the values that it gives the generics."""
    function = ctx.argument(instance.alias, scope)
    if not isinstance(closure := function.value, v.Closure):
        raise wrong_kind(function, "a function that is defined with `fn`", _FORM)
    generics, given = closure.node.generics, instance.arguments
    if len(generics) != len(given):
        message = f"`{closure.name}` has {counted(len(generics), 'generic')}, not {len(given)}"
        help = f"its generics are: {listing(generic.text for generic in generics)}"
        raise Failure.at(instance.span, Code.GENERIC, message, help)
    inner = Scope(closure.open(closure.held), closure)
    for generic, expression in zip(generics, given, strict=True):
        if v.vars_of((value := ctx.argument(expression, scope)).value):
            raise wrong_kind(value, "a compile-time value")
        names.define(ctx, inner, generic, value.value)
    with ctx.calling(instance.span, f"in this instance of `{closure.name}`"):
        return calls.make_closure(ctx, replace(closure.node, generics=[]), inner, closure.name)


def parameters_of(closure: v.Closure) -> list[Parameter]:
    """A parameter that is a pattern is called `arg0`, `arg1` and so on, by its position."""
    parameters = closure.node.parameters
    taken = {each.pattern.text for each in parameters if isinstance(each.pattern, s.Name)}

    def name_of(pattern: s.Pattern, position: int) -> str:
        if isinstance(pattern, s.Name):
            return pattern.text
        name = f"arg{position}"
        while name in taken:
            name += "_"
        return name

    return [
        Parameter(name_of(each.pattern, position), each.type is not None, each.default is not None)
        for position, each in enumerate(parameters)
    ]


def definition_of(function: Value | None) -> v.Closure | None:
    """The `fn` whose parameters `function` has, through any `checkpoint` or custom derivative."""
    while isinstance(function, v.Transformed):
        function = function.open(["f"])["f"].value
    return function if isinstance(function, v.Closure) else None


def invocation_of(ctx: Context, function: Arg, call: Call) -> Invocation:
    """`call`, on new tensors. Each argument is blamed on its parameter, since it has no text."""
    closure = definition_of(function.value)
    assert closure is not None
    parameters = closure.node.parameters
    known = [parameter.name for parameter in parameters_of(closure)]
    given = {
        parameter: call.arguments[name]
        for name, parameter in zip(known, parameters, strict=True)
        if name in call.arguments
    }
    declared = _declared_types(ctx, closure, given)
    positional, named = list[Arg](), list[tuple[s.Name, Arg]]()
    for position, parameter in enumerate(parameters):
        if parameter in given:
            arg = _argument(parameter, given[parameter], declared.get(parameter))
            if position == len(positional):
                positional.append(arg)
            else:
                named.append((s.Name(arg.span, calls.parameter_name(parameter, position)), arg))
    return Invocation(function, positional, named, function.span)


def _declared_types(
    ctx: Context, closure: v.Closure, given: dict[s.Parameter, Argument]
) -> dict[s.Parameter, Value]:
    """An example of each type that the tensors among the arguments determine."""
    node = closure.node
    scope = Scope(closure.open(closure.held), closure)
    inference = annotations.Inference(ctx, scope, node.generics)
    declared: dict[s.Parameter, Value] = {}
    with ctx.new_block():  # only types leave it
        for parameter in node.parameters:
            if parameter not in given:
                inference.withheld.update(name.text for name in s.bound_names(parameter.pattern))
                continue
            arg = _argument(parameter, given[parameter], None)
            if parameter.type:
                inference.from_type(parameter.type, arg.value)
            names.bind_pattern(ctx, scope, parameter.pattern, arg)
        for parameter, argument in given.items():
            if parameter.type and _has_scalar(argument) and inference.is_known(parameter.type):
                declared[parameter] = annotations.example_of(ctx, parameter.type, scope)
    return declared


def _has_scalar(argument: Argument) -> bool:
    if isinstance(argument, dict):
        return any(map(_has_scalar, argument.values()))
    if isinstance(argument, tuple):
        return any(map(_has_scalar, argument))
    return isinstance(argument, Scalar)


def _argument(parameter: s.Parameter, argument: Argument, declared: Value | None) -> Arg:
    span = parameter.pattern.span
    try:
        return Arg(_value(argument, declared, span), span)
    except v.TooLarge as error:
        raise error.at(span) from None


def _value(argument: Argument, declared: Value | None, span: Span) -> Value:
    match argument:
        case TensorType(dtype, shape, placement):
            tensor = Tensor(DType[dtype], shape, Placement(f"@{placement}"))
            require_within_limits(tensor, span)
            return Var(tensor, span)
        case Scalar():
            # Where no tensor of rank 0 is declared, the call refuses the number.
            is_scalar = isinstance(declared, Var) and not declared.type.shape
            return Var(declared.type, span) if is_scalar and isinstance(declared, Var) else 0
        case None:
            return v.NONE
        case DTypeName(name):
            return DType[name]
        case dict():
            fields = declared.fields if isinstance(declared, v.Record) else {}
            return v.Record((key, _value(x, fields.get(key), span)) for key, x in argument.items())
        case tuple():
            parts = dict(enumerate(declared.items)) if isinstance(declared, v.Tuple) else {}
            return v.Tuple(_value(x, parts.get(index), span) for index, x in enumerate(argument))
        case list():
            return v.List(_value(item, None, span) for item in argument)
        case _:
            return argument


def leaf_names(call: Call) -> list[str]:
    """A distinct name for each tensor that the export of `call` takes, such as `p.layers.w`."""
    found: dict[str, None] = {}

    def visit(argument: Argument, path: str) -> None:
        if isinstance(argument, TensorType | Scalar):
            while path in found:  # a key may have a point in it
                path += "_"
            found[path] = None
        elif isinstance(argument, dict | tuple):
            parts = argument.items() if isinstance(argument, dict) else enumerate(argument)
            for key, part in parts:
                visit(part, f"{path}.{key}")

    for name, argument in call.arguments.items():
        visit(argument, name)
    return list(found)
