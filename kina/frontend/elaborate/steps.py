"""The steps of a chain: `let`, `type` and `import`."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from kina import limits
from kina.frontend.diagnostics import Code, Failure, listing, suggestion
from kina.frontend.elaborate import annotations, calls, names
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.context import Context, Specialisation
from kina.frontend.elaborate.values import Arg, Binding, Scope, Value
from kina.frontend.imports import route_of
from kina.frontend.library import LIBRARY, module_names
from kina.frontend.source import Source, Span, read_source
from kina.frontend.stack import recursive
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.parser import parse_file

# These errors end the check, since every later step would repeat them.
_FINAL = (Code.WORK, Code.CALL_DEPTH, Code.PROGRAM_SIZE)


def chain(ctx: Context, node: s.Chain, scope: Scope) -> Value:
    defined = (name.text for step in node.steps for name in s.bound_names(step))
    shadowed = {name: scope.names.get(name) for name in defined}
    try:
        for step in node.steps:
            run_step(ctx, step, scope)
        return ctx.evaluate(node.body, scope)
    finally:
        for name, binding in shadowed.items():
            if binding:
                scope.names[name] = binding
            else:
                scope.names.pop(name, None)


def run_step(ctx: Context, step: s.Step, scope: Scope) -> None:
    if isinstance(step, s.Alias):
        names.define(ctx, scope, step.name, annotations.alias_value(ctx, step, scope))
    elif isinstance(step, s.Import):
        names.define(ctx, scope, step.name, _import(ctx, step))
    elif isinstance(step.value, s.Function) and isinstance(step.pattern, s.Name):
        bind_let(ctx, step, calls.make_closure(ctx, step.value, scope, step.pattern.text), scope)
    else:
        bind_let(ctx, step, ctx.evaluate(step.value, scope), scope)


def bind_let(ctx: Context, step: s.Let, value: Value, scope: Scope) -> None:
    rhs = Arg(value, step.value.span)
    ctx.spend(step.span, v.size_of(value))
    if step.type:
        annotations.check(ctx, rhs, step.type, scope, "the value and its declared type")
    names.bind_pattern(ctx, scope, step.pattern, names.destructure(ctx, step.pattern, rhs))


@contextmanager
def recovering(ctx: Context, step: s.Step, scope: Scope) -> Generator[None]:
    """Note an error in a top-level step and go on. What uses its names fails silently."""
    try:
        try:
            yield
        except v.TooLarge as error:
            raise error.at(step.span) from None
    except Failure as failure:
        is_final = any(error.code in _FINAL for error in failure.diagnostics)
        if is_final or len(ctx.errors) + len(failure.diagnostics) >= limits.ERRORS:
            raise
        ctx.errors += failure.diagnostics
        for name in s.bound_names(step):
            scope.names[name.text] = Binding(None, name.span)


def _import(ctx: Context, step: s.Import) -> Value:
    """A file is a function without parameters, which computes the file's top-level tensors."""
    route, name = _locate(step)
    path = ctx.routes.setdefault(route, identity(route))
    if path in ctx.importing:
        cycle = [*list(ctx.importing.values())[list(ctx.importing).index(path) :], name]
        message = f"these files import each other: {' -> '.join(cycle)}"
        help = "move what they share to a file that imports none of them"
        raise Failure.at(step.span, Code.IMPORT_CYCLE, message, help)
    if path not in ctx.modules:
        ctx.modules[path] = None
        ctx.modules[path] = _load(ctx, step, path, read_source(path, name, step.span))
    if (module := ctx.modules[path]) is None:
        raise Failure()
    if ctx.observer:
        ctx.observer.use(step.name.span, Span(module.function.span.source, 0, 0))
    return calls.invoke(ctx, module, (), step.span)


def _locate(step: s.Import) -> tuple[Path, str]:
    """The file that `step` imports, and what messages call it."""
    if step.path is None:
        modules = module_names()
        if (name := step.name.text) not in modules:
            help = suggestion(name, modules) or (
                f'it has {listing(modules)}; for a file write `import "{name}.kina" as {name} in`'
            )
            message = f"the library has no module `{name}`"
            raise Failure.at(step.name.span, Code.UNKNOWN_MODULE, message, help)
        return LIBRARY / f"{name}.kina", f"<{name}>"
    importer = step.span.source
    name = os.path.normpath(os.path.join(os.path.dirname(importer.name), step.path))
    return route_of(importer, step.path), name


def identity(path: Path) -> Path:
    """One name for a file, however it is reached."""
    try:
        return Path(os.path.realpath(path))
    except ValueError:  # it has a NUL, which reading it will report
        return path


@recursive
def _load(ctx: Context, step: s.Import, path: Path, source: Source) -> Specialisation:
    ctx.files.append(source)
    file, scope = parse_file(source), Scope({})
    ctx.importing[path] = source.name
    try:
        with ctx.deeper(step.span), ctx.new_block() as block:
            for inner in file.steps:
                with recovering(ctx, inner, scope):
                    run_step(ctx, inner, scope)
    finally:
        del ctx.importing[path]
    members = scope.names
    if step.path is None:  # the library's helpers are no part of the language
        members = {name: binding for name, binding in members.items() if not name.startswith("_")}
    key, tensors = ctx.capture(file, members)
    module = v.Module(step.name.text, key, members, tensors, tensors)
    return calls.finish(step.name.text, file.span, (), block, module)
