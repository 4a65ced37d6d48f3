"""Exports of functions that are generic or lack types: `name=f<2, 3>`, and calls from Python."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kina.dialects.kina import DType, Placement, Tensor
from kina.frontend.diagnostics import Code, Failure, counted, listing
from kina.frontend.elaborate import annotations, calls, marks, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Block
from kina.frontend.elaborate.context import Context, Invocation, Specialisation
from kina.frontend.elaborate.describe import wrong_kind
from kina.frontend.elaborate.requirements import Requirements
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.source import Source, Span
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.lexer import tokenize
from kina.frontend.syntax.parser import Parser
from kina.frontend.typed import Var, Vars
from kina.signature import TensorType, Type, spell
from kina.specialisation import ANY_SIZE, Argument, Call, DTypeName, Parameter, Scalar
from kina.symbolic import RunTimeSizes, Size, variable

_FORM = "write `name=function<value, ...>`, with `?` for a run-time size"
_UNKNOWN = variable("?")
"""Stands for `ANY_SIZE` until the declared type says which size that is."""


def parse_instance(text: str) -> tuple[s.Name, s.NamedType]:
    """The two parts of `name=f<2, 3>`. The second is written like the use of a type alias."""
    parser = Parser(tokenize(Source("--export", text)))
    name = parser.name(_FORM)
    parser.expect("=", _FORM)
    if parser.token.kind != "name":
        raise parser.unexpected("a function", _FORM)

    def argument() -> s.Expr:
        mark = parser.accept("?")
        return s.MarkedName(mark.span, mark.text) if mark else parser.sum()

    instance = parser.named_type(argument)
    if not parser.accept("end"):
        raise parser.unexpected("the end of the export", _FORM)
    return name, instance


class Instance(NamedTuple):
    """A function with no generics left, and what it is at its declared types."""

    closure: v.Closure
    declared: tuple[Specialisation, Sequence[Value]] | None = None
    """If it has run-time sizes. Otherwise the context has this."""
    sizes: RunTimeSizes | None = None


class GivenTypes:
    """Types from outside the source, for the parameters of these names that have none."""

    def __init__(self, types: Mapping[str, Type]) -> None:
        self._types = {
            name: Parser(tokenize(Source(f"--like {name}", spell(tree)))).type()
            for name, tree in types.items()
        }
        self.unused = dict.fromkeys(types)

    def apply(self, ctx: Context, function: v.Closure) -> v.Closure:
        parameters = list(function.node.parameters)
        for position, (name, has_type, _, _) in enumerate(parameters_of(function)):
            if name in self._types and not has_type:
                parameters[position] = replace(parameters[position], type=self._types[name])
                self.unused.pop(name, None)
        if parameters == function.node.parameters:
            return function
        scope = Scope(function.open(function.held), function)
        node = replace(function.node, parameters=parameters)
        return calls.make_closure(ctx, node, scope, function.name)


def instantiate(ctx: Context, instance: s.NamedType, scope: Scope, like: GivenTypes) -> Instance:
    """The function that `instance` names, closed over the values that it gives the generics."""
    function = ctx.argument(instance.alias, scope)
    if not isinstance(closure := function.value, v.Closure):
        raise wrong_kind(function, "a function that is defined with `fn`", _FORM)
    generics, given = closure.node.generics, instance.arguments
    if len(generics) != len(given):
        message = f"`{closure.name}` has {counted(len(generics), 'generic')}, not {len(given)}"
        help = f"its generics are: {listing(generic.text for generic in generics)}"
        raise Failure.at(instance.span, Code.GENERIC, message, help)
    known: dict[str, Value] = {}
    for generic, expression in zip(generics, given, strict=True):
        if not isinstance(expression, s.MarkedName):
            if v.vars_of((value := ctx.argument(expression, scope)).value):
                raise wrong_kind(value, "a compile-time value")
            known[generic.text] = value.value
    with ctx.calling(instance.span, f"in this instance of `{closure.name}`"):
        return with_generics(ctx, like.apply(ctx, closure), known)


def with_generics(ctx: Context, function: v.Closure, known: Mapping[str, Value]) -> Instance:
    """`function` for these values of its generics. The others are run-time sizes."""
    node, plain = function.node, replace(function.node, generics=[])
    marked = [generic for generic in node.generics if generic.text not in known]

    def closed(sizes: Mapping[str, Value]) -> Instance:
        inner, values = Scope(function.open(function.held), function), {**known, **sizes}
        for generic in node.generics:
            names.define(ctx, inner, generic, values[generic.text])
        closure = calls.make_closure(ctx, plain, inner, function.name)
        return Instance(closure, ctx.declared.get(closure.key))

    if not marked or not calls.is_fully_annotated(plain):
        return closed({generic.text: variable(generic.text) for generic in marked})
    (closure, declared, _), facts = marks.for_every_size(ctx, marked, closed)
    assert declared is not None
    arguments = dict(zip(node.parameters, declared[1], strict=True))
    sources = marks.sources(ctx, function, marked, known, arguments)
    return Instance(closure, declared, RunTimeSizes(sources, facts.listed()))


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


class Called(NamedTuple):
    """A call from Python, elaborated."""

    parameters: Vars
    body: Block
    result: Value
    sizes: RunTimeSizes | None = None


def elaborate_call(ctx: Context, function: Arg, call: Call) -> Called:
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
    found = _infer(ctx, closure, given, {}).found
    marked = [x for x in marks.marked_generics(closure.node) if found.get(x.text) == _UNKNOWN]

    def called(sizes: Mapping[str, Size]) -> tuple[Called, dict[s.Parameter, Value]]:
        arguments = _arguments(ctx, _infer(ctx, closure, given, sizes), given)
        positional, named = list[Arg](), list[tuple[s.Name, Arg]]()
        for position, parameter in enumerate(parameters):
            if (arg := arguments.get(parameter)) and position == len(positional):
                positional.append(arg)
            elif arg:
                named.append((s.Name(arg.span, calls.parameter_name(parameter, position)), arg))
        own = [var for arg in arguments.values() for var in v.vars_of(arg.value)]
        for var in own:
            ctx.require_within_limits(var.type, var.origin)
        with ctx.new_block() as body:
            result = calls.call(ctx, Invocation(function, positional, named, function.span))
        return Called(own, body, result), {key: arg.value for key, arg in arguments.items()}

    if not marked:
        return called({})[0]
    (result, arguments), facts = marks.for_every_size(ctx, marked, called)
    others = {name: value for name, value in found.items() if name not in facts.sizes}
    sources = marks.sources(ctx, closure, marked, others, arguments)
    return result._replace(sizes=RunTimeSizes(sources, facts.listed()))


def _infer(
    ctx: Context, closure: v.Closure, given: dict[s.Parameter, Argument], sizes: Mapping[str, Size]
) -> annotations.Inference:
    """What the tensors among the arguments say of the generics that `sizes` does not give."""
    node, scope = closure.node, Scope(closure.open(closure.held), closure)
    inference = annotations.Inference(ctx, scope, node.generics)
    for generic in node.generics:
        if generic.text in sizes:
            inference.from_expression(generic, sizes[generic.text])
    with ctx.new_block(), ctx.assuming(Requirements()):  # only types leave it
        for parameter in node.parameters:
            if parameter not in given:
                annotations.bind_default(ctx, parameter, inference)
                continue
            arg = _argument(parameter, given[parameter], None)
            if parameter.type:
                inference.from_type(parameter.type, arg.value)
            names.bind_pattern(ctx, scope, parameter.pattern, arg)
    return inference


def _arguments(
    ctx: Context, inference: annotations.Inference, given: dict[s.Parameter, Argument]
) -> dict[s.Parameter, Arg]:
    """Each has what its declared type says where Python has left that open."""
    arguments: dict[s.Parameter, Arg] = {}
    with ctx.new_block():  # only types leave it
        for parameter, argument in given.items():
            declared = None
            if parameter.type and _is_open(argument) and inference.is_known(parameter.type):
                declared = annotations.example_of(ctx, parameter.type, inference.scope)
            arguments[parameter] = _argument(parameter, argument, declared)
            names.bind_pattern(ctx, inference.scope, parameter.pattern, arguments[parameter])
    return arguments


def _is_open(argument: Argument) -> bool:
    if isinstance(argument, dict):
        return any(map(_is_open, argument.values()))
    if isinstance(argument, tuple):
        return any(map(_is_open, argument))
    if isinstance(argument, TensorType):
        return ANY_SIZE in argument.shape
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
            wanted = declared.type.shape if isinstance(declared, Var) else ()
            if len(wanted) != len(shape):
                wanted = [_UNKNOWN] * len(shape)
            sizes = (b if a == ANY_SIZE else a for a, b in zip(shape, wanted, strict=True))
            return Var(Tensor(DType[dtype], tuple(sizes), Placement(f"@{placement}")), span)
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
