"""Evaluates expressions. What needs a run-time tensor is appended to the current block."""

from collections.abc import Sequence
from typing import TypeVar

from kina import limits
from kina.dialects.kina import DType, IfOp, Placement, Tensor
from kina.frontend.builtins import subscripts
from kina.frontend.builtins.elementwise import BINARY_OPERATORS, UNARY_OPERATORS, elementwise
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import calls, expect, formulas, handlers, names, scalars, steps
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Region
from kina.frontend.elaborate.context import Context, Invocation, Observer
from kina.frontend.elaborate.describe import require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, Scope, Value
from kina.frontend.source import Span
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s

G = TypeVar("G", bound=v.Group)

# A compile-time left operand with this value decides the result, and the right one is skipped.
_DECIDES = {"&&": False, "||": True}


class Evaluator(Context):
    def __init__(self, placement: Placement, observer: Observer | None):
        super().__init__(placement, observer)
        self.depth = 0

    def invoke(self, invocation: Invocation) -> Value:
        return calls.call(self, invocation)

    def evaluate(self, node: s.Expr, scope: Scope) -> Value:
        self.spend(node.span)
        if isinstance(node, s.Name):
            value = names.look_up(self, scope, node)
        elif isinstance(node, s.Literal):
            value = node.value
        else:
            value = self.nested(node, scope)
        self.observe(node.span, value)
        return value

    @recursive
    def nested(self, node: s.Expr, scope: Scope) -> Value:
        if self.depth >= limits.EVALUATION_DEPTH:
            message = f"more than {limits.EVALUATION_DEPTH:,} expressions are in progress here"
            raise Failure.at(node.span, Code.CALL_DEPTH, message, "nest fewer calls")
        self.depth += 1
        try:
            return self.compound(node, scope)
        except v.TooLarge as error:
            raise error.at(node.span) from None
        finally:
            self.depth -= 1

    def compound(self, node: s.Expr, scope: Scope) -> Value:
        match node:
            case s.Suffixed():
                return self.suffixed(node, scope)
            case s.Unary():
                site, operand = Site(self, node.span, node.operator), node.operand
                op = UNARY_OPERATORS[node.operator]
                return elementwise(site, op, self.argument(operand, scope))
            case s.Tuple() | s.List() | s.Record():
                group = self.group(node, scope)
                self.spend(node.span, group.size)
                return group
            case s.Function():
                return calls.make_closure(self, node, scope, calls.ANONYMOUS)
            case s.Chain():
                return steps.chain(self, node, scope)
            case s.If():
                return self.branch(node, scope)
            case s.Handle():
                return handlers.handle(self, node, scope)
            case _:
                message = "a tensor type is an expression only where it declares an input"
                help = "write `let x = tensor<...> in` at the top of the entry file, or use `zeros`"
                help += "; a type is named by `type Name = ... in`"
                raise Failure.at(node.span, Code.INPUT, message, help)

    def group(self, node: s.Tuple | s.List | s.Record, scope: Scope) -> v.Group:
        if isinstance(node, s.Tuple):
            return v.Tuple([self.evaluate(item, scope) for item in node.items])
        if isinstance(node, s.List):
            items: list[Value] = []
            for item in node.items:
                if isinstance(item, s.Splice):
                    items += self.spliced(item, scope, v.List, v.Tuple).items
                else:
                    items.append(self.evaluate(item, scope))
            return v.List(items)
        fields: dict[str, Value] = {}
        for field in node.fields:
            if isinstance(field, s.Splice):
                fields |= self.spliced(field, scope, v.Record).fields
            else:
                fields[field.name.text] = self.evaluate(field.value, scope)
        return v.Record(fields.items())

    def spliced(self, node: s.Splice, scope: Scope, *kinds: type[G]) -> G:
        arg = self.argument(node.value, scope)
        if not isinstance(arg.value, kinds):
            wanted = " or ".join(f"a {kind.__name__.lower()}" for kind in kinds)
            raise wrong_kind(arg, f"{wanted} after `..`")
        self.spend(node.span, arg.value.size)
        return arg.value

    def suffixed(self, node: s.Expr, scope: Scope) -> Value:
        spine: list[s.Binary | s.Call | s.MethodCall | s.Member | s.Index] = []
        while isinstance(node, s.Suffixed):
            spine.append(node)
            node = node.left
        value = self.evaluate(node, scope)
        while spine:
            step = spine.pop()
            value = self.suffix(step, Arg(value, step.left.span), scope)
            if spine:
                self.observe(step.span, value)
        return value

    def suffix(
        self, node: s.Binary | s.Call | s.MethodCall | s.Member | s.Index, left: Arg, scope: Scope
    ) -> Value:
        match node:
            case s.Binary():
                if left.value is _DECIDES.get(node.operator):
                    return left.value
                site, right = Site(self, node.span, node.operator), self.right(node, left, scope)
                return elementwise(site, BINARY_OPERATORS[node.operator], left, right)
            case s.Member():
                return names.member(self, left, node.name)
            case s.Index():
                parts = [self.subscript(part, scope) for part in node.subscripts]
                part = subscripts.index(Site(self, node.span, "[]"), left, parts)
                return self.canonical(node.span, part)
            case s.Call():
                return self.call(left, [], node.arguments, node.span, scope)
            case s.MethodCall() if names.has_member(left.value, node.name):
                callee = Arg(names.member(self, left, node.name), node.name.span)
                self.observe(callee.span, callee.value)
                return self.call(callee, [], node.arguments, node.span, scope)
            case s.MethodCall():
                callee = self.argument(node.name, scope)
                return self.call(callee, [left], node.arguments, node.span, scope)

    def right(self, node: s.Binary, left: Arg, scope: Scope) -> Arg:
        """At sizes for which a fixed build skips the right operand, it does not run."""
        condition = left.value
        if (
            node.operator not in _DECIDES
            or isinstance(condition, bool)
            or not v.is_truth(condition)
        ):
            return self.argument(node.right, scope)
        margin, skips_if_true = formulas.margin_of(self.facts, condition), _DECIDES[node.operator]
        with self.skipping(margin if margin is None or skips_if_true else -margin - 1) as block:
            right = self.argument(node.right, scope)
        if not block.statements:
            return right
        results = v.vars_of(right.value)
        with self.new_block() as otherwise:
            zeros = [scalars.full(self, node.span, var.type, 0) for var in results]
        regions = [Region([], block, results), Region([], otherwise, zeros)]
        chooser = scalars.full(self, left.span, Tensor(DType.Bool, ()), condition)
        branches = regions[::-1] if skips_if_true else regions
        results = self.emit_regions(node.span, IfOp, [chooser], *branches)
        return Arg(v.with_vars(right.value, results), right.span)

    def subscript(self, node: s.Subscript, scope: Scope) -> subscripts.Subscript:
        if isinstance(node, s.OtherAxes):
            return subscripts.OtherAxes(node.span)
        if not isinstance(node, s.Slice):
            return self.argument(node, scope)
        parts = node.start, node.stop, node.step
        start, stop, step = (part and self.argument(part, scope) for part in parts)
        return subscripts.Slice(start, stop, step, node.span)

    def call(
        self,
        callee: Arg,
        positional: list[Arg],
        arguments: Sequence[s.Argument],
        span: Span,
        scope: Scope,
    ) -> Value:
        named: list[tuple[s.Name, Arg]] = []
        for argument in arguments:
            arg = self.argument(argument.value, scope)
            if argument.name:
                named.append((argument.name, arg))
            elif named:
                message = "an argument without a name follows a named one"
                raise Failure.at(arg.span, Code.ARGUMENTS, message, "name it, or move it forward")
            else:
                positional.append(arg)
        return self.invoke(Invocation(callee, positional, named, span))

    def branch(self, node: s.If, scope: Scope) -> Value:
        condition = self.argument(node.condition, scope)
        chooser = condition.value
        if isinstance(chooser, bool):
            return self.evaluate(node.on_true if chooser else node.on_false, scope)
        chooser = expect.condition(condition)
        with self.new_block() as true_block:
            on_true = self.argument(node.on_true, scope)
        with self.new_block() as false_block:
            on_false = self.argument(node.on_false, scope)
        self.spend(node.span, v.size_of(on_true.value))
        require_same(on_false, on_true, "the branches of this `if`", fix_either=True)
        taken = Region([], true_block, v.vars_of(on_true.value))
        skipped = Region([], false_block, v.vars_of(on_false.value))
        results = self.emit_regions(node.span, IfOp, [chooser], taken, skipped)
        return v.with_vars(on_true.value, results)
