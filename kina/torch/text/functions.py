"""A function for each kind of module, and a `fold` over equal layers.

Calls share a function if their terms agree in all but constants. A constant that differs between
them becomes a parameter.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kina.torch.graph import Module
from kina.torch.terms import (
    Key,
    Literal,
    Name,
    Option,
    Part,
    Term,
    Variable,
    lambda_of,
    named_operands,
    reachable,
    text,
    tupled,
)
from kina.torch.text.calls import ModuleCall, row_of
from kina.torch.weights import Path, Stored, Tree


@dataclass(eq=False)
class Function:
    module: Module
    parameters: list[Name]
    result: Term
    constants: list[Literal]
    """Its own, and those that it has for the functions that it calls."""
    uses: list[list[str]]
    """The constants of each call."""


class Call(Term):
    """Its operands are the arguments, and then a literal for each constant of the function."""

    def __init__(self, function: Function, operands: Sequence[Term], hint: str) -> None:
        super().__init__(f"({'$' * len(operands)})", *operands, hint=hint)
        self.function = function


class _Outlined(NamedTuple):
    """A call of a module, in the terms of the whole model."""

    function: Function
    path: Path
    trees: list[Tree]
    has_key: bool
    inputs: list[Term]
    outputs: list[Term]
    constants: list[Literal]


class Outliner:
    def __init__(self, root: ModuleCall, result: Term, trees: Sequence[Tree]) -> None:
        self.trees = trees
        self._functions: dict[object, Function] = {}
        terms = root.terms()
        self._positions = {term: position for position, term in enumerate(terms)}
        self._last_uses = {
            operand: position
            for position, term in enumerate([*terms, text("$", result)])
            for operand in named_operands(term)
        }

    @property
    def functions(self) -> list[Function]:
        """Each comes after those that it calls."""
        return list(self._functions.values())

    def outline(self, call: ModuleCall) -> _Outlined:
        body, terms = Body(self, call.module.path), call.terms()
        body.add(call.items)
        outputs = [term for term in terms if self._last_uses[term] > self._positions[terms[-1]]]
        result = tupled([body.local(term) for term in outputs])
        body.finish()
        trees = [tree for tree in self.trees if tree in body.roots]
        roots = [root for tree in trees if isinstance(root := body.roots[tree], Name)]
        parameters = [*roots, *body.inputs.values(), *[body.key] * bool(body.keys)]
        used = reachable([result])
        constants = [term for term in used if isinstance(term, Literal)]
        form = call.module.kind, tuple(trees), *_form(parameters, used)
        function = self._functions.setdefault(
            form, Function(call.module, parameters, result, constants, [])
        )
        function.uses.append([constant.template for constant in constants])
        path, inputs = call.module.path, list(body.inputs)
        return _Outlined(function, path, trees, bool(body.keys), inputs, outputs, constants)

    def carries(self, before: _Outlined, after: _Outlined) -> list[int] | None:
        """If `after` can be the next step of a fold, the input that each output of `before` is."""
        row = row_of(before.path, self.trees)
        if (
            before.function is not after.function
            or row is None
            or after.path != (*before.path[:-1], str(row + 1))
            or not before.trees
            or [c.template for c in before.constants] != [c.template for c in after.constants]
            or not set(before.outputs) <= set(after.inputs)
        ):
            return None
        carried = [after.inputs.index(term) for term in before.outputs]
        end = self._positions[after.outputs[-1]]  # the last term of a call is an output
        for i, (old, new) in enumerate(zip(before.inputs, after.inputs, strict=True)):
            if i not in carried:
                if old is not new:
                    return None
            elif self._last_uses[new] > end or old.type is None or old.type != new.type:
                return None
        return carried


def _form(parameters: Sequence[Name], terms: Sequence[Term]) -> Iterator[object]:
    numbers = {term: i for i, term in enumerate(dict.fromkeys([*parameters, *terms]))}
    for term in numbers:
        match term:
            case Option():
                detail = term.hint, term.default
            case Literal():
                detail = None
            case Call():
                detail = term.function
            case Part():
                detail = term.index, term.count
            case _:
                detail = term.template
        yield type(term) is Variable, detail, *(numbers[operand] for operand in term.operands)


class Body:
    """The terms of one function, which are copies that read only its own parameters."""

    def __init__(
        self,
        outliner: Outliner,
        path: Path,
        given: Mapping[Term, Term] | None = None,
        roots: Mapping[Tree, Term] | None = None,
    ) -> None:
        self._outliner, self._path = outliner, path
        self._locals = dict(given or {})
        self._subtrees: dict[tuple[Tree, Path], Term] = {}
        self.roots = dict(roots or {})
        self.inputs: dict[Term, Name] = {}
        self.key, self.keys = Name("key"), list[Term]()

    def add(self, items: Sequence[Term | ModuleCall]) -> None:
        for _, run in itertools.groupby(items, lambda item: isinstance(item, Term)):
            calls: list[_Outlined] = []
            for item in run:
                if isinstance(item, Term):
                    self._locals[item] = item.with_operands(map(self.local, item.operands))
                else:
                    calls.append(self._outliner.outline(item))
            self._add_calls(calls)

    def finish(self) -> None:
        if len(self.keys) == 1:
            self.keys[0].template = "$"

    def local(self, term: Term) -> Term:
        if term in self._locals or isinstance(term, Variable):
            return self._locals.get(term, term)
        if isinstance(term, Key):
            self.keys.append(text(f"random.fold_in($, {len(self.keys)})", self.key))
            return self.keys[-1]
        if isinstance(term, Stored):
            if term.path[: len(self._path)] == self._path:
                return self._subtree(term.tree, term.path)
        elif term.inline and term.template == "$":  # it only gives a type
            return self.local(term.operands[0])
        elif term.inline:
            return term.with_operands(map(self.local, term.operands))
        hint = term.hint if isinstance(term, Name | Stored) else default_hint(term)
        self._locals[term] = self.inputs[term] = Name(hint)
        return self.inputs[term]

    def _subtree(self, tree: Tree, path: Path) -> Term:
        if path == self._path:
            return self.roots.setdefault(tree, Name("p" if tree.name == "parameters" else "b"))
        whole, kind = self._subtree(tree, path[:-1]), tree.kind(path[:-1])
        if kind == "record":
            return Term(f"$.{tree.field(path)}", whole, hint=path[-1], inline=True)
        if (tree, path) not in self._subtrees:
            index, count = int(path[-1]), len(tree.children[path[:-1]])
            hint = f"{'p' if tree.name == 'parameters' else 'b'}{index}"
            if kind == "stack":
                self._subtrees[tree, path] = Term(f"row($, {index})", whole, hint=hint)
            else:
                shared = self._subtrees.setdefault((tree, (*path[:-1], "")), Term("$", whole))
                self._subtrees[tree, path] = Part(shared, index, count, hint)
        return self._subtrees[tree, path]

    def _add_calls(self, calls: list[_Outlined]) -> None:
        links = [*itertools.starmap(self._outliner.carries, itertools.pairwise(calls)), None]
        while calls:
            carried = links[0]
            count = 1 + next(i for i, link in enumerate(links) if link is None or link != carried)
            last = calls[count - 1]
            whole = self._call(last) if carried is None else self._fold(calls[:count], carried)
            for index, term in enumerate(last.outputs):
                local = whole if len(last.outputs) == 1 else Part(whole, index, len(last.outputs))
                local.type, local.hint = term.type, local.hint or term.hint
                self._locals[term] = local
            calls, links = calls[count:], links[count:]

    def _call(self, call: _Outlined) -> Term:
        weights = [tree.at(call.path) for tree in call.trees]
        operands = [*weights, *call.inputs, *[Key()] * call.has_key, *call.constants]
        name = call.path[-1] if call.path[-1].isidentifier() else ""
        return Call(call.function, [*map(self.local, operands)], name)

    def _fold(self, calls: Sequence[_Outlined], carried: Sequence[int]) -> Term:
        first, start = calls[0], int(calls[0].path[-1])
        stacks: list[Term] = []
        for tree in first.trees:
            stack = self.local(tree.at(first.path[:-1]))
            if len(calls) != len(tree.children[first.path[:-1]]):
                stack = text(f"rows($, {start}, {start + len(calls)})", stack)
            stacks.append(stack)
        rows = [Variable("layer" if t.name == "parameters" else "state") for t in first.trees]
        keys = [Variable("key")] * first.has_key
        if keys:
            count = Literal(str(len(calls)), "count")
            stacks.append(text("random.keys($, $)", self.local(Key()), count))
        carries = {position: Variable("h") for position in carried}
        inputs = [carries.get(i) or self.local(term) for i, term in enumerate(first.inputs)]
        step = Call(first.function, [*rows, *inputs, *keys, *map(self.local, first.constants)], "")
        function = lambda_of([tupled([*carries.values()]), tupled([*rows, *keys])], step)
        initial = tupled([self.local(first.inputs[position]) for position in carried])
        return Term("fold($, $, $)", function, initial, tupled(stacks))


def default_hint(term: Term) -> str:
    dtype = term.type[0] if term.type else "F32"
    return "mask" if dtype == "Bool" else "x" if "F" in dtype else "index"
