"""Marked generics: where their sizes lie in the arguments, and elaborating for all their values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kina import symbolic
from kina.frontend.diagnostics import Code, Diagnostic, Failure
from kina.frontend.elaborate import annotations, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.requirements import Requirements, Solved
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.typed import Var
from kina.specialisation import MarkedAxes
from kina.symbolic import Size

T = TypeVar("T")


def marked_generics(node: s.Function) -> list[s.Name]:
    return [generic for generic in node.generics if isinstance(generic, s.MarkedName)]


def for_every_size(
    ctx: Context, generics: Sequence[s.Name], elaborate: Callable[[Mapping[str, Size]], T]
) -> tuple[T, Requirements]:
    """What `elaborate` gives for run-time values of `generics`, and what it required of them.

    It starts again whenever a requirement makes sizes simpler. Later passes then need no facts:
    sizes that are equal look the same.
    """
    facts = Requirements(generic.text for generic in generics)
    while True:
        facts.tensors.clear()
        try:
            with ctx.assuming(facts):
                result = elaborate(facts.sizes)
        except Solved:
            facts.has_learnt()
        except Failure as failure:
            if not facts.has_learnt():
                raise Failure(*(_reworded(x, facts) for x in failure.diagnostics)) from None
        else:
            if not facts.has_learnt():
                return result, facts


def _reworded(error: Diagnostic, facts: Requirements) -> Diagnostic:
    reword = facts.in_users_terms
    labels = tuple(label._replace(text=reword(label.text)) for label in error.labels)
    texts = {"message": reword(error.message), "help": reword(error.help)}
    return replace(error, labels=labels, notes=tuple(map(reword, error.notes)), **texts)


def sources(
    ctx: Context,
    function: v.Closure,
    marked: Sequence[s.Name],
    known: Mapping[str, Value],
    arguments: Mapping[s.Parameter, Value],
) -> dict[str, tuple[int, int]]:
    """The leaf and the axis from which a call would infer each of `marked`."""
    places: dict[symbolic.Polynomial, tuple[int, int]] = {}
    count = 0

    def labelled(var: Var) -> Var:
        nonlocal count
        axes = {symbolic.variable(f"{count}.{i}"): (count, i) for i in range(var.type.rank)}
        places.update(axes)
        count += 1
        return Var(var.type.with_shape(list(axes)), var.origin)

    scope = Scope(function.open(function.held), function)
    for generic in function.node.generics:
        if generic.text in known:
            scope.names[generic.text] = v.Binding(known[generic.text], generic.span)
    inference = annotations.Inference(ctx, scope, marked)
    with ctx.assuming(Requirements()), ctx.new_block(), ctx.unobserved():
        for parameter in function.node.parameters:
            if parameter in arguments:
                value = arguments[parameter]
                value = v.with_vars(value, map(labelled, v.vars_of(value)))
                if parameter.type:
                    inference.from_type(parameter.type, value)
                names.bind_pattern(ctx, scope, parameter.pattern, Arg(value, parameter.span))
            else:
                annotations.bind_default(ctx, parameter, inference)
    found: dict[str, tuple[int, int]] = {}
    for generic in marked:
        size = inference.found.get(generic.text)
        if not isinstance(size, symbolic.Polynomial) or size not in places:
            raise not_a_size(generic)
        found[generic.text] = places[size]
    return found


def not_a_size(generic: s.Name) -> Failure:
    message = f"the run-time size `{generic.text}` is no axis of a parameter"
    help = f"let it stand alone in a shape, as in `tensor<F32, [{generic.text}, 4]>`"
    return Failure.at(generic.span, Code.GENERIC, message, help)


class _Names(NamedTuple):
    """What the names in a type stand for."""

    scope: Scope
    varying: set[str]
    """Those that depend on a marked generic."""
    arguments: dict[str, tuple[s.Expr, "_Names"]]
    """Of the alias whose type it is."""


class _Unplaced(Exception):
    """A size lies between two splices, so no slice of every shape names it."""


def marked_axes(ctx: Context, function: v.Closure) -> list[tuple[MarkedAxes, ...]]:
    """For each parameter, the axes whose sizes depend on a marked generic.

    If the types alone do not tell, there are none: `kina.jit` then builds for each size.
    """
    node = function.node
    varying = {generic.text for generic in marked_generics(node)}
    around = _Names(Scope(function.open(function.held), function), varying, {})
    found: list[tuple[MarkedAxes, ...]] = []
    try:
        for parameter in node.parameters:
            found.append(tuple(_axes(ctx, parameter.type, around, ())) if parameter.type else ())
            if found[-1]:
                varying.update(name.text for name in s.bound_names(parameter.pattern))
    except (_Unplaced, Failure):  # a call reports what is wrong with a type
        return [()] * len(node.parameters)
    return found


def _varies(ctx: Context, node: s.Node, around: _Names) -> bool:
    return bool(around.varying) and not around.varying.isdisjoint(ctx.free_names(node))


@recursive
def _axes(ctx: Context, node: s.Type, around: _Names, path: tuple[str, ...]) -> list[MarkedAxes]:
    if not _varies(ctx, node, around):
        return []
    ctx.spend(node.span)
    if isinstance(node, s.TensorType):
        return list(_slices(list(_items(ctx, node.shape, around)), path))
    if isinstance(node, s.NamedType):
        alias = annotations.alias_of(ctx, node, around.scope)
        if isinstance(alias, v.Type):
            return []
        given = dict(zip((x.text for x in alias.node.generics), node.arguments, strict=True))
        varying = {name for name, argument in given.items() if _varies(ctx, argument, around)}
        arguments = {name: (argument, around) for name, argument in given.items()}
        inner = _Names(Scope(alias.open(alias.held), alias), varying, arguments)
        return _axes(ctx, alias.node.type, inner, path)
    if isinstance(node, s.TupleType):
        parts = [(str(position), part) for position, part in enumerate(node.parts)]
    else:
        parts = [(field.name.text, field.type) for field in node.fields]
    return [axes for key, part in parts for axes in _axes(ctx, part, around, (*path, key))]


class _Item(NamedTuple):
    is_splice: bool
    varies: bool


def _items(ctx: Context, shape: s.Expr, around: _Names) -> Iterator[_Item]:
    while isinstance(shape, s.Name) and shape.text in around.arguments:
        shape, around = around.arguments[shape.text]
    if not isinstance(shape, s.List):
        yield _Item(True, _varies(ctx, shape, around))
        return
    for item in shape.items:
        ctx.spend(item.span)
        if isinstance(item, s.Splice):
            yield from _items(ctx, item.value, around)
        else:
            yield _Item(False, _varies(ctx, item, around))


def _slices(items: Sequence[_Item], path: tuple[str, ...]) -> Iterator[MarkedAxes]:
    def boundary(position: int) -> int | None:
        """Where the item at `position` starts, counted from an end with no splice between."""
        if not any(item.is_splice for item in items[:position]):
            return position
        if any(item.is_splice for item in items[position:]):
            raise _Unplaced
        return position - len(items) or None

    for position, item in enumerate(items):
        if item.varies:
            yield MarkedAxes(path, boundary(position) or 0, boundary(position + 1))
