"""Defining names by patterns, and finding them again."""

from collections.abc import Iterable, Iterator

from kina.frontend import typed
from kina.frontend.builtins import BUILTINS, PREDEFINED
from kina.frontend.diagnostics import Code, Failure, listing, suggestion
from kina.frontend.diagnostics.hints import FIELD_FIXES, NAME_FIXES, is_another_function
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.describe import describe, type_labels
from kina.frontend.elaborate.values import Arg, Binding, Scope, Value
from kina.frontend.library import import_fix, module_names
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.lexer import CONSTANTS


def define(ctx: Context, scope: Scope, name: s.Name, value: Value) -> None:
    v.name_tensors(value, name.text)
    scope.names[name.text] = Binding(value, name.span)
    ctx.observe(name.span, value)


def look_up(ctx: Context, scope: Scope, name: s.Name) -> Value:
    if binding := scope.names.get(name.text):
        return _read(ctx, binding, name)
    if name.text in PREDEFINED:
        return PREDEFINED[name.text]
    if scope.owner and scope.owner.name == name.text:
        help = "a definition cannot name itself: loop with `fold` or `scan`"
    else:
        elsewhere = NAME_FIXES.get(name.text) or import_fix(name.text)
        help = elsewhere or suggestion(name.text, _in_reach(scope, name.text))
    message = f"unknown name `{name.text}`"
    raise Failure.at(name.span, Code.UNKNOWN_NAME, message, help or "define it above, with `let`")


def _read(ctx: Context, binding: Binding, name: s.Name) -> Value:
    if ctx.observer:
        ctx.observer.use(name.span, binding.definition)
    if binding.value is None:
        raise Failure()
    return binding.value


def _in_reach(scope: Scope, unknown: str) -> Iterator[str]:
    """The names that `unknown` could be a misspelling of."""
    yield from (x for x in PREDEFINED if x not in BUILTINS or not is_another_function(unknown, x))
    yield from (*CONSTANTS, *scope.names)
    while scope.owner:
        scope = scope.owner.surroundings
        yield from scope.names


def has_member(owner: Value, name: s.Name) -> bool:
    """Whether `owner.name(...)` calls a member, and not a function that takes `owner` first."""
    return isinstance(owner, v.Module) or (
        isinstance(owner, v.Record) and name.text in owner.fields
    )


def member(ctx: Context, owner: Arg, name: s.Name) -> Value:
    value = owner.value
    if isinstance(value, v.Module):
        if name.text in value.held:
            return _read(ctx, value.open([name.text])[name.text], name)
        message = f"the module `{value.name}` has no `{name.text}`"
        if name.text in BUILTINS:
            help = f"it is a built-in: write `{name.text}(...)`"
            raise Failure.at(name.span, Code.UNKNOWN_FIELD, message, help)
        alike = (x for x in value.held if not is_another_function(name.text, x))
        raise _no_member(name, message, value.held, alike if value.name in module_names() else None)
    if isinstance(value, v.Record):
        if name.text in value.fields:
            return value.fields[name.text]
        raise _no_member(name, f"the record has no field `{name.text}`", value.fields)
    help = FIELD_FIXES.get(name.text, "only records and modules have fields")
    if name.text in BUILTINS:
        help = f"`{name.text}` is a function: write `.{name.text}()`"
    elif name.text in module_names():
        help = f"a module's function takes it as an argument: write `{name.text}.f(x)`"
    message = f"{describe(value)} has no field `{name.text}`"
    raise Failure.at(name.span, Code.UNKNOWN_FIELD, message, help)


def _no_member(
    name: s.Name, message: str, known: Iterable[str], offered: Iterable[str] | None = None
) -> Failure:
    help = suggestion(name.text, offered or known) or f"it has {listing(known)}"
    return Failure.at(name.span, Code.UNKNOWN_FIELD, message, help)


def destructure(ctx: Context, pattern: s.Pattern, rhs: Arg) -> Arg:
    """Give new names to the tensors of a value that a `let` takes apart."""
    tensors = v.vars_of(rhs.value)
    if not tensors or not isinstance(pattern, s.TuplePattern | s.RecordPattern):
        return rhs
    names = ctx.bind(typed.Components(pattern.span, tensors), [var.type for var in tensors])
    for name, tensor in zip(names, tensors, strict=True):
        name.origin = tensor.origin
    return Arg(v.with_vars(rhs.value, iter(names)), rhs.span)


def bind_pattern(ctx: Context, scope: Scope, pattern: s.Pattern, rhs: Arg) -> None:
    value = rhs.value
    if isinstance(pattern, s.Name):
        define(ctx, scope, pattern, value)
    elif isinstance(pattern, s.RecordPattern):
        if not isinstance(value, v.Record):
            message = f"this pattern needs a record, but the value is {describe(value)}"
            raise _mismatch(pattern, rhs, message, "bind it to one name")
        for field in pattern.parts:
            bind_pattern(ctx, scope, field.pattern, Arg(member(ctx, rhs, field.name), rhs.span))
    elif isinstance(pattern, s.TuplePattern):
        needs = f"this pattern needs a tuple of {len(pattern.parts)} components"
        if not isinstance(value, v.Tuple):
            message, help = f"{needs}, but the value is {describe(value)}", "bind it to one name"
            if isinstance(value, v.List):
                help += ", and take its items by position: `sizes[0]`"
            raise _mismatch(pattern, rhs, message, help)
        if len(value.items) != len(pattern.parts):
            help = "write one name for each component, with `_` for those not needed"
            raise _mismatch(pattern, rhs, f"{needs}, but the value has {len(value.items)}", help)
        for part, item in zip(pattern.parts, value.items, strict=True):
            bind_pattern(ctx, scope, part, Arg(item, rhs.span))


def _mismatch(pattern: s.Pattern, rhs: Arg, message: str, help: str) -> Failure:
    return Failure.at(pattern.span, Code.PATTERN, message, help, type_labels(rhs))
