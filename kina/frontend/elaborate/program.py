"""The entry file: its defines, its inputs and its exports."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

from kina import limits
from kina.dialects.kina import Placement
from kina.dialects.kina.module import Signature, Tree
from kina.frontend import typed
from kina.frontend.diagnostics import Code, Diagnostic, Failure, Label, listing, suggestion
from kina.frontend.elaborate import annotations, calls, instances, marks, steps
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Block
from kina.frontend.elaborate.context import Observer
from kina.frontend.elaborate.describe import require_run_time
from kina.frontend.elaborate.evaluator import Evaluator
from kina.frontend.elaborate.instances import Instance
from kina.frontend.elaborate.values import Scope, Value
from kina.frontend.source import Source, Span
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.typed import Var, Vars
from kina.signature import Type
from kina.specialisation import Call, Declaration, Outline, Parameter

MAIN = "main"
_NOT_TENSORS = "it does not return a tensor or a tree of tensors"
_GENERIC = "it has generics"
_UNTYPED = "a parameter has no type"
_NOT_WANTED = "it was not asked for"
_USES_INPUT = "it uses an input"


class Program(NamedTuple):
    exports: list[typed.Export]
    files: tuple[Source, ...]
    routes: dict[Path, Path]
    outline: Outline


@recursive
def elaborate_program(
    file: s.File,
    defines: Mapping[str, float],
    wanted: Sequence[str] | None,
    placement: Placement,
    observer: Observer | None,
    call: Call | None = None,
    like: Mapping[str, Type] | None = None,
) -> Program:
    ctx, source = Evaluator(placement, observer), file.span.source
    ctx.files.append(source)
    if source.path:
        ctx.importing[steps.identity(source.path)] = source.name
    entry = _EntryFile(ctx, file, instances.GivenTypes(like or {}))
    try:
        entry.run(defines, () if call else wanted)
    except Failure as failure:
        ctx.errors += failure.diagnostics
    if ctx.errors:
        raise Failure(*dict.fromkeys(ctx.errors))
    exports = [entry.export_call(call)] if call else entry.exports(wanted)
    return Program(exports, tuple(ctx.files), ctx.routes, entry.outline())


class _EntryFile:
    def __init__(self, ctx: Evaluator, file: s.File, like: instances.GivenTypes):
        self.like = like
        self.ctx, self.file, self.top_level = ctx, file, ctx.block
        self.scope = Scope({})
        self.inputs: dict[str, Var] = {}
        self.functions: dict[str, tuple[Instance, Span]] = {}
        self.main: typed.Export | None = None
        self.statement_of: dict[Var, int] = {}
        """Which top-level statement defines each tensor."""
        self.exported: set[typed.Function] = set()

    def failure(self, code: Code, message: str, help: str) -> Failure:
        return Failure(Diagnostic(code, message, help=help, file=self.file.span.source.name))

    def run(self, defines: Mapping[str, float], wanted: Sequence[str] | None) -> None:
        ctx, scope, overrides = self.ctx, self.scope, self.overrides(defines)
        for step in self.file.steps:
            with steps.recovering(ctx, step, scope):
                if isinstance(step, s.Let) and step in overrides:
                    steps.bind_let(ctx, step, overrides[step], scope)
                elif isinstance(step, s.Let) and isinstance(step.value, s.TensorType):
                    steps.bind_let(ctx, step, self.declare(step, step.value, scope), scope)
                else:
                    steps.run_step(ctx, step, scope)
                for name in s.bound_names(step):
                    self.note_function(name, wanted is None or name.text in wanted)
        if self.file.body:
            self.main = self.final_expression(self.file.body, scope)
        statements = self.top_level.statements
        self.statement_of = {
            var: index for index, statement in enumerate(statements) for var in statement.names
        }

    def note_function(self, name: s.Name, is_wanted: bool) -> None:
        """One with marked generics is checked only as an export: a call gives them its sizes."""
        if isinstance(closure := self.scope.names[name.text].value, v.Closure):
            node, instance = closure.node, Instance(closure)
            if is_wanted and node.generics and calls.is_export(node) and name.text[0] != "_":
                instance = instances.with_generics(self.ctx, closure, {})
            self.functions[name.text] = instance, name.span

    def overrides(self, defines: Mapping[str, object]) -> dict[s.Let, v.Number]:
        settings = {
            step: step.pattern.text
            for step in self.file.steps
            if isinstance(step, s.Let) and isinstance(step.pattern, s.Name)
            if _is_number(step.value)
        }
        known, numbers = dict.fromkeys(settings.values()), dict[str, v.Number]()
        for name, value in defines.items():
            if name not in known:
                message = f"there is no top-level `let {name} = <number> in` to define"
                help = suggestion(str(name), known) or f"these can be defined: {listing(known)}"
                raise self.failure(Code.DEFINE, message, help)
            if isinstance(value, bool) or not isinstance(value, Real):
                message = f"`{name}` is defined as a {type(value).__name__}, which is no number"
                raise self.failure(Code.DEFINE, message, "give an integer or a float")
            numbers[name] = int(value) if isinstance(value, Integral) else float(value)
            if isinstance(value, Integral) and int(value).bit_length() > limits.INTEGER_BITS:
                message = f"`{name}` is defined with more than {limits.INTEGER_BITS} bits"
                raise self.failure(Code.VALUE_SIZE, message, "give a float")
        return {step: numbers[name] for step, name in settings.items() if name in numbers}

    def declare(self, step: s.Let, annotation: s.TensorType, scope: Scope) -> Var:
        name = step.pattern
        if not isinstance(name, s.Name):
            raise Failure.at(name.span, Code.INPUT, "an input needs a name", "bind it to one name")
        if first := self.inputs.get(name.text):
            message, also = (
                f"two inputs are named `{name.text}`",
                [Label(first.origin, "the first")],
            )
            raise Failure.at(name.span, Code.INPUT, message, "rename one of them", also)
        (self.inputs[name.text],) = v.vars_of(annotations.example_of(self.ctx, annotation, scope))
        return self.inputs[name.text]

    def final_expression(self, body: s.Expr, scope: Scope) -> typed.Export:
        if MAIN in self.functions:
            message = "a function is named `main`, and so is the file's final expression"
            also = [Label(body.span, "the final expression")]
            raise Failure.at(self.functions[MAIN][1], Code.EXPORT, message, "rename it", also)
        result = self.ctx.argument(body, scope)
        require_run_time(result, "the final expression")
        parameters = list(self.inputs.values())
        function = calls.finish(MAIN, body.span, parameters, self.top_level, result.value).function
        signature = Signature(dict.fromkeys(self.inputs), _tree(result.value))
        return typed.Export(MAIN, signature, function)

    def outline(self) -> Outline:
        outline: Outline = {}
        for name, (value, _) in self.scope.names.items():
            if (closure := instances.definition_of(value)) and not name.startswith("_"):
                is_annotated = closure is value and calls.is_export(closure.node)
                axes = marks.marked_axes(self.ctx, closure)
                pairs = zip(instances.parameters_of(closure), axes, strict=True)
                parameters = [parameter._replace(marked=marked) for parameter, marked in pairs]
                is_generic = closure is not value or _has_unmarked_generics(closure.node)
                outline[name] = Declaration(parameters, is_annotated, is_generic)
        if self.main:
            outline[MAIN] = Declaration([Parameter(x, True, False) for x in self.inputs], True)
        return outline

    def exports(self, wanted: Sequence[str] | None) -> list[typed.Export]:
        """Each of `wanted` is a name, or an instance such as `small=scale<2, 3>`."""
        functions = dict(self.functions)
        names = [
            self.add_instance(text, functions) if {*text} & {*"=<"} else text
            for text in wanted or ()
        ]
        for name, entry in self.functions.items():
            if functions[name] is entry and name[0] != "_" and (wanted is None or name in names):
                functions[name] = self.with_given_types(entry[0]), entry[1]
        for name in self.like.unused:
            message = f"no function to export has a parameter `{name}` without a type"
            raise self.failure(Code.EXPORT, message, "`--like` names such a parameter")
        outcomes = {name: self.export(name, instance) for name, (instance, _) in functions.items()}
        if self.main:
            outcomes.setdefault(MAIN, self.main)
        exports = {name: x for name, x in outcomes.items() if isinstance(x, typed.Export)}
        for name in names:
            if isinstance(reason := outcomes.get(name), str):
                instance, span = functions[name]
                raise _not_exported(name, span, reason, instance.closure.node.generics)
            if name not in exports:
                known = [x for x in outcomes if x in exports or outcomes[x] == _NOT_WANTED]
                help = suggestion(name, known) or f"the exports are: {listing(known)}"
                raise self.failure(Code.EXPORT, f"there is no export `{name}`", help)
        return [export for name, export in exports.items() if wanted is None or name in names]

    def with_given_types(self, instance: Instance) -> Instance:
        with self.ctx.new_block():  # only compile-time values leave it
            closure = self.like.apply(self.ctx, instance.closure)
            if closure is instance.closure:
                return instance
            if closure.node.generics and calls.is_export(closure.node):
                return instances.with_generics(self.ctx, closure, {})
        return Instance(closure)

    def add_instance(self, text: str, functions: dict[str, tuple[Instance, Span]]) -> str:
        name, instance = instances.parse_instance(text)
        if functions.get(name.text) is not self.functions.get(name.text):
            message = f"two instances are named `{name.text}`"
            raise Failure.at(name.span, Code.EXPORT, message, "rename one of them")
        with self.ctx.new_block():  # only compile-time values leave it
            made = instances.instantiate(self.ctx, instance, self.scope, self.like)
        functions[name.text] = made, name.span
        return name.text

    def export(self, name: str, instance: Instance) -> typed.Export | str:
        """The export of a top-level function, or the reason why it has none."""
        if name.startswith("_"):
            return "its name starts with `_`"
        closure = instance.closure
        if not calls.is_export(closure.node):
            return _GENERIC if _has_unmarked_generics(closure.node) else _UNTYPED
        if closure.node.generics:
            return _NOT_WANTED
        declared, values = instance.declared or calls.as_declared(self.ctx, closure)
        if not v.is_run_time(declared.result):
            return _NOT_TENSORS
        captures = [closure.vars[index] for index in declared.captures]
        if (block := self.computing(captures)) is None:
            return _USES_INPUT

        function = declared.function
        if captures or function in self.exported:
            own = function.parameters[: len(function.parameters) - len(captures)]
            self.ctx.block = block
            result = calls.invoke(self.ctx, declared, [*own, *captures], function.span)
            function = calls.finish(name, function.span, own, block, result).function
        self.exported.add(function)
        names = [parameter.name for parameter in instances.parameters_of(closure)]
        parameters = dict(zip(names, map(_tree, values), strict=True))
        signature = Signature(parameters, _tree(declared.result))
        return typed.Export(name, signature, function, instance.sizes)

    def export_call(self, call: Call) -> typed.Export:
        name = call.function
        if name == MAIN and self.main:
            return self.main
        if name not in self.outline():
            raise self.failure(Code.EXPORT, f"there is no function `{name}`", "")
        function, span = self.scope.names[name]
        assert function is not None
        own, body, result, sizes = instances.elaborate_call(self.ctx, v.Arg(function, span), call)
        block = self.computing(list(body.free_vars(v.vars_of(result)).difference(own)))
        if block is None or not v.is_run_time(result):
            raise _not_exported(name, span, _USES_INPUT if block is None else _NOT_TENSORS)
        for statement in body.statements:
            block.add(statement)
        signature = Signature(dict.fromkeys(instances.leaf_names(call)), _tree(result))
        whole = calls.finish(name, span, own, block, result).function
        return typed.Export(name, signature, whole, sizes)

    def computing(self, tensors: Vars) -> Block | None:
        """The top-level statements that `tensors` need, or None if they need an input."""
        statements, inputs = self.top_level.statements, set(self.inputs.values())
        needed: set[int] = set()
        pending = list(tensors)
        while pending:
            if (var := pending.pop()) in inputs:
                return None
            index = self.statement_of.get(var)  # a loop's own parameters have none
            if index is not None and index not in needed:
                needed.add(index)
                pending += statements[index].uses
                self.ctx.spend(statements[index].rhs.span, len(statements[index].uses))
        block = Block()
        for index in sorted(needed):
            block.add(statements[index])
        return block


def _has_unmarked_generics(node: s.Function) -> bool:
    return len(marks.marked_generics(node)) < len(node.generics)


def _is_number(node: s.Expr) -> bool:
    if isinstance(node, s.Unary) and node.operator == "-":
        node = node.operand
    return isinstance(node, s.Literal) and v.is_number(node.value)


def _not_exported(name: str, span: Span, reason: str, generics: Sequence[s.Name] = ()) -> Failure:
    instance = f"NAME={name}<{', '.join(generic.text for generic in generics)}>"
    help = {
        _NOT_TENSORS: "return a tuple in place of a list, and `full(T, [], n)` for a number",
        _GENERIC: f"export an instance, with a value or `?` for each generic: `{instance}`",
        _UNTYPED: "give each a tensor or tree type, or that of a weights file: `--like NAME=FILE`",
        _USES_INPUT: "pass that input as an argument",
    }.get(reason, "call it from a function that has a tensor or tree type on every parameter")
    return Failure.at(span, Code.EXPORT, f"`{name}` cannot be exported: {reason}", help)


def _tree(value: Value) -> Tree:
    if isinstance(value, v.Record):
        return {name: _tree(item) for name, item in value.fields.items()}
    return [_tree(item) for item in value.items] if isinstance(value, v.Tuple) else None
