"""Types as they are written: their values, and what they say about generics."""

from collections.abc import Sequence

from kina.dialects.kina import DType
from kina.frontend.diagnostics import Code, Failure, counted
from kina.frontend.elaborate import expect, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context
from kina.frontend.elaborate.describe import require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.typed import Var


@recursive
def example_of(ctx: Context, node: s.Type, scope: Scope) -> Value:
    """A tree of the type that `node` spells, whose tensors are never computed."""
    ctx.spend(node.span)
    if isinstance(node, s.TensorType):
        dtype, shape = ctx.argument(node.dtype, scope), ctx.argument(node.shape, scope)
        placement = node.placement and ctx.argument(node.placement, scope)
        return Var(expect.tensor_type(ctx, dtype, shape, placement), node.span)
    if isinstance(node, s.NamedType):
        return _expand(ctx, node, scope)
    if isinstance(node, s.TupleType):
        group = v.Tuple([example_of(ctx, part, scope) for part in node.parts])
    else:
        group = v.Record([(f.name.text, example_of(ctx, f.type, scope)) for f in node.fields])
    ctx.spend(node.span, group.size)
    return group


def check(ctx: Context, arg: Arg, node: s.Type, scope: Scope, subject: str) -> None:
    require_same(arg, Arg(example_of(ctx, node, scope), node.span), subject)


def alias_value(ctx: Context, node: s.Alias, scope: Scope) -> Value:
    if not node.generics:
        return v.Type(example_of(ctx, node.type, scope))
    held = ctx.captured(node, scope)
    key, tensors = ctx.capture(node, held)
    return v.GenericAlias(node.name.text, key, held, tensors, tensors, node, scope)


def alias_of(ctx: Context, node: s.NamedType, scope: Scope) -> v.Type | v.GenericAlias:
    alias = ctx.argument(node.alias, scope)
    if isinstance(alias.value, DType):
        raise wrong_kind(alias, "a type", f"a scalar is a `tensor<{alias.value.name}, []>`")
    if not isinstance(alias.value, v.Type | v.GenericAlias):
        raise wrong_kind(alias, "a type", "name a type with `type Name = ... in`")
    count = len(alias.value.node.generics) if isinstance(alias.value, v.GenericAlias) else 0
    if count != len(node.arguments):
        message = f"this type takes {counted(count, 'argument')}, not {len(node.arguments)}"
        help = "give one value for each generic of the alias, between `<` and `>`"
        raise Failure.at(node.span, Code.ARGUMENTS, message, help)
    return alias.value


def _expand(ctx: Context, node: s.NamedType, scope: Scope) -> Value:
    alias = alias_of(ctx, node, scope)
    if isinstance(alias, v.Type):
        return alias.example
    inner = Scope(alias.open(alias.held), alias)
    for generic, argument in zip(alias.node.generics, node.arguments, strict=True):
        names.define(ctx, inner, generic, ctx.evaluate(argument, scope))
    with ctx.calling(node.span, f"in this use of `{alias.name}`"):
        return example_of(ctx, alias.node.type, inner)


class Inference:
    """Defines each of some generics in `scope`, where it first stands alone in a type.

    It rejects nothing: the types are compared whole once the generics are known.
    """

    def __init__(self, ctx: Context, scope: Scope, generics: Sequence[s.Name]):
        self.ctx, self.scope = ctx, scope
        self.unknown = {generic.text: generic for generic in generics}
        self.found: dict[str, Value] = {}
        self.withheld: set[str] = set()
        """Parameters whose defaults wait for a generic."""
        self.fits = True
        """False once a value has had another structure or rank than its type."""

    @recursive
    def from_type(self, node: s.Type, value: Value) -> None:
        self.ctx.spend(node.span)
        if self.is_known(node):
            return
        if isinstance(node, s.NamedType):
            self.from_alias(node, value)
        elif isinstance(node, s.TensorType) and isinstance(value, Var):
            self.from_expression(node.dtype, value.type.dtype)
            self.from_expression(node.shape, v.List(value.type.shape))
            if node.placement:
                self.from_expression(node.placement, value.type.placement)
        elif isinstance(node, s.TupleType) and isinstance(value, v.Tuple):
            self.fits &= len(node.parts) == len(value.items)
            for part, item in zip(node.parts, value.items, strict=False):
                self.from_type(part, item)
        elif isinstance(node, s.RecordType) and isinstance(value, v.Record):
            for field in node.fields:
                if field.name.text in value.fields:
                    self.from_type(field.type, value.fields[field.name.text])
                else:
                    self.fits = False
        else:
            self.fits = False

    def is_known(self, node: s.Node) -> bool:
        used = self.ctx.free_names(node)
        return not any(name in self.unknown or name in self.withheld for name in used)

    def from_alias(self, node: s.NamedType, value: Value) -> None:
        if not self.is_known(node.alias):
            help = "a generic stands for a dtype, a size, a shape or a placement"
            raise Failure.at(node.alias.span, Code.GENERIC, "a generic is not a type", help)
        alias = alias_of(self.ctx, node, self.scope)
        if isinstance(alias, v.Type):
            return
        pairs = list(zip(alias.node.generics, node.arguments, strict=True))
        inner = Inference(self.ctx, Scope(alias.open(alias.held), alias), alias.node.generics)
        for generic, argument in pairs:
            if self.is_known(argument):
                inner.from_expression(generic, self.ctx.evaluate(argument, self.scope))
        with self.ctx.deeper(node.span):
            inner.from_type(alias.node.type, value)
        self.fits &= inner.fits
        for generic, argument in pairs:
            if generic.text in inner.found:
                self.from_expression(argument, inner.found[generic.text])

    def from_expression(self, node: s.Expr, value: Value) -> None:
        if isinstance(node, s.Name) and node.text in self.unknown:
            self.found[node.text] = value
            names.define(self.ctx, self.scope, self.unknown.pop(node.text), value)
        elif isinstance(node, s.List) and isinstance(value, v.List) and not self.is_known(node):
            self.from_list(node.items, value.items)

    def from_list(self, items: Sequence[s.Expr | s.Splice], sizes: Sequence[Value]) -> None:
        lengths = [self.length(item) for item in items]
        spare = len(sizes) - sum(filter(None, lengths))
        if lengths.count(None) > 1:
            return
        if spare < 0 or (spare > 0 and None not in lengths):
            self.fits = False
            return
        start = 0
        for item, length in zip(items, lengths, strict=True):
            end = start + (spare if length is None else length)
            if isinstance(item, s.Splice):
                self.from_expression(item.value, v.List(sizes[start:end]))
            else:
                self.from_expression(item, sizes[start])
            start = end

    def length(self, item: s.Expr | s.Splice) -> int | None:
        if not isinstance(item, s.Splice):
            return 1
        if self.is_known(item):
            return len(expect.items(self.ctx.argument(item.value, self.scope)))
        return None


def bind_default(ctx: Context, parameter: s.Parameter, inference: Inference) -> None:
    """Define the parameter for later types to use, if its default needs no unknown generic."""
    if not parameter.default or not inference.is_known(parameter.default):
        inference.withheld.update(name.text for name in s.bound_names(parameter.pattern))
        return
    default = ctx.argument(parameter.default, inference.scope)
    if parameter.type:
        inference.from_type(parameter.type, default.value)
    names.bind_pattern(ctx, inference.scope, parameter.pattern, default)
