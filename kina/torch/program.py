"""An exported program as Kina source, and the tree of its weights."""

from typing import Any

from kina.errors import KinaError
from kina.frontend import Source
from kina.frontend.builtins import PREDEFINED
from kina.frontend.format import format_source
from kina.names import as_name
from kina.runtime.trees import map_leaves
from kina.signature import TensorType, spell
from kina.torch import guards
from kina.torch.arrays import Array
from kina.torch.graph import Translation, name_of, scope_of, symbols_of, tensor_for, type_of
from kina.torch.modules import KINA_DTYPES, Refusal, torch
from kina.torch.preparation import functional
from kina.torch.rules.creation import constant
from kina.torch.sizes import Symbolic, expression_term, numbers, symbol_term
from kina.torch.tensors import Tensor, full
from kina.torch.terms import Name, Term, reachable, text, tupled
from kina.torch.text.calls import grouped
from kina.torch.text.functions import Body, Outliner
from kina.torch.text.printer import Export, Parameter, print_program
from kina.torch.trees import accessors, changed_tree, rebuilt
from kina.torch.weights import Path, Tree

_LARGEST_INLINE_CONSTANT = 16


def translate(exported: Any) -> tuple[str, Any]:
    program = _Program(exported)
    return program.source(), program.weights


def _identity(tensor: Any) -> object:
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    return place, tensor.dtype, tensor.shape, tensor.stride()


class _Program:
    def __init__(self, exported: Any) -> None:
        self._exported, self._program = exported, functional(exported)
        specs = self._program.graph_signature.input_specs
        nodes = self._program.graph.find_nodes(op="placeholder")
        self._placeholders = list(zip(specs, nodes, strict=True))
        self._inputs = [n for spec, n in self._placeholders if spec.kind.name == "USER_INPUT"]
        traced = [node.meta.get("val") for node in self._inputs]
        tensors = [x for x in traced if isinstance(x, torch.Tensor)]
        self._translation = Translation(symbols_of(tensors))
        self._faults: dict[str, dict[str, None]] = {}
        """For each thing that cannot be translated, where it is."""
        self._trees = self._bind_weights()
        self.weights = {tree.name: tree.values() for tree in self._trees}

    def _refuse(self, what: str, where: str) -> None:
        self._faults.setdefault(what, {})[where] = None

    def _bind_weights(self) -> list[Tree]:
        stored = {**self._program.state_dict, **self._program.constants}
        tensors: dict[str, dict[str, Any]] = {"parameters": {}, "buffers": {}}
        first_names: dict[object, tuple[str, str]] = {}
        self._places: dict[str, tuple[str, str]] = {}
        """The tree of each weight, and its name there, which for a tied one is the first."""
        nodes: dict[Any, str] = {}
        for spec, node in self._placeholders:
            tensor: Any = stored.get(spec.target)
            kind = spec.kind.name
            if not torch.is_tensor(tensor):
                continue
            try:
                dtype = type_of(tensor).dtype
                if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
                    raise Refusal("that has no values")
            except Refusal as refusal:
                self._refuse(f"a weight {refusal}", _shown(spec.target))
                continue
            if kind == "CONSTANT_TENSOR" and tensor.numel() <= _LARGEST_INLINE_CONSTANT:
                value = constant(dtype, tuple(tensor.shape), tensor.flatten().tolist())
                self._translation.values[node] = value
                continue
            tree = "parameters" if kind == "PARAMETER" else "buffers"
            tree, name = first_names.setdefault(_identity(tensor), (tree, spec.target))
            tensors[tree][name], self._places[spec.target] = tensor, (tree, name)
            nodes[node] = spec.target
        trees = {
            name: Tree(name, each) for name, each in tensors.items() if each or name == "parameters"
        }
        for node, target in nodes.items():
            tree, name = self._places[target]
            term = trees[tree].at(tuple(name.split(".")))
            self._translation.values[node] = tensor_for(term, node.meta["val"])
        return list(trees.values())

    def _bind_inputs(self) -> list[Parameter]:
        """A parameter for each argument that holds a tensor. The export has fixed the others."""
        positional, named = self._program.call_spec.in_spec.children()
        specs = [*positional.children(), *named.children()]
        names = self._program.module_call_graph[0].signature.forward_arg_names or ()
        names = [*[*names, *["x"] * len(specs)][: positional.num_children], *named.context]
        nodes, parameters = iter(self._inputs), list[Parameter]()
        self._arguments: dict[str, Any] = {}
        self._owners: dict[Any, str] = {}
        for name, spec in zip(names, specs, strict=True):
            own = [next(nodes) for _ in range(spec.num_leaves)]
            traced = [node.meta.get("val") for node in own]
            self._arguments[name], parameter = spec.unflatten(traced), Name(name)
            are_tensors = [isinstance(x, torch.Tensor) for x in traced]
            types: list[Term | None] = []
            for node, x, term in zip(
                own, traced, accessors(spec, parameter, are_tensors), strict=True
            ):
                types.append(None)
                try:
                    if term:
                        self._translation.values[node] = value = tensor_for(term, x)
                        self._translation.adopt([value.array], ())
                        types[-1] = text(f"tensor<{value.dtype}, $>", numbers(value.shape))
                        self._owners[node] = as_name(name if spec.is_leaf() else node.name)
                    elif symbols_of(x):
                        raise Refusal("that is a dynamic number, and not a tensor")
                except Refusal as refusal:
                    self._refuse(f"an input {refusal}", _shown(name))
            if annotation := rebuilt(spec, iter(types)):
                parameters.append(Parameter(parameter, annotation))
        return parameters

    def _bind_sizes(self) -> tuple[list[Name], dict[Term, Term], list[Term]]:
        """The generics, each symbol in terms of them, and the checks of their ranges."""
        generics, symbols, descriptions = list[Name](), dict[Term, Term](), dict[Any, str]()
        for node, owner in self._owners.items():
            for axis, size in enumerate(type_of(node.meta["val"]).shape):
                if not isinstance(size, Symbolic):
                    continue
                descriptions.setdefault(size.expression, f"axis {axis} of `{owner}`")
                new = [s for s in size.expression.free_symbols if symbol_term(s) not in symbols]
                if not new:
                    continue
                generics.append(Name(f"{owner}_dim{axis}"))
                # A derived dimension, such as `2 * n + 1`, is linear.
                offset, rest = size.expression.as_coeff_Add()
                factor, symbol = rest.as_coeff_Mul()
                if [symbol] != new:
                    self._refuse("a dynamic dimension that is not linear", f"`{owner}`")
                solved: Term = (
                    text("$ - $", generics[-1], expression_term(offset)) if offset else generics[-1]
                )
                solved = text("$ / $", solved, expression_term(factor)) if factor != 1 else solved
                symbols[symbol_term(new[0])] = solved
        return generics, symbols, list(guards.range_checks(self._exported, descriptions))

    def source(self) -> str:
        parameters = self._bind_inputs()
        generics, symbols, checks = self._bind_sizes()
        traced = [node.meta.get("val") for node in self._inputs]
        checks += guards.guard_checks(self._exported, traced, self._arguments)
        checks += self._translate_nodes()
        result, changes = self._outputs()
        if self._faults or result is None:
            raise KinaError(self._refusal())
        translation = self._translation
        translation.adopt([result, *checks, *changes.values()], ())
        live = set(reachable([result, *checks, *changes.values()]))
        scopes = {term: scope for term, scope in translation.scopes.items() if term in live}
        if changes:
            result = tupled([result, changed_tree(self._trees[1], changes, scopes)])
        root = grouped(scopes, self._trees)
        outliner = Outliner(root, tupled([result, *checks]), self._trees)
        weights = Name("weights")
        given = {**symbols, **{name: name for name, _ in parameters}}
        roots = {tree: text(f"$.{tree.name}", weights) for tree in self._trees}
        body = Body(outliner, (), given, roots)
        body.add(root.items)
        result, checks = body.local(result), [body.local(check) for check in checks]
        body.finish()
        typed = [Parameter(name, body.local(type)) for name, type in parameters]
        typed += [Parameter(body.key, text("tensor<U32, [2]>"))] * bool(body.keys)
        export = Export(
            "forward", generics, [Parameter(weights, text("Weights")), *typed], checks, result
        )
        types = f"type Weights = {spell(map_leaves(_tensor_type, self.weights))} in"
        code = print_program(outliner.functions, export, types, PREDEFINED.keys())
        return format_source(Source("model.kina", code))

    def _translate_nodes(self) -> list[Term]:
        """Gives the assertions."""
        translation, checks = self._translation, list[Term]()
        for node in self._program.graph.nodes:
            if node.op != "call_function":
                continue
            try:
                if name_of(node) == "aten._assert_scalar":
                    condition = translation.value_of(node.args[0])
                    checks += guards.assumed(condition.expression) if condition is not True else []
                elif name_of(node).startswith("aten._assert_async"):
                    condition = translation.value_of(node.args[0]).cast("Bool")
                    checks.append(Term("require($)", condition.array))
                else:
                    translation.add(node)
            except Refusal as refusal:
                translation.refused[node] = f"{name_of(node)} {refusal}".strip()
        for node, what in translation.refused.items():
            _, path, kind = (scope_of(node) or [("", (), "")])[-1]
            self._refuse(
                what, f"{_shown('.'.join(path))} ({kind})" if path else "the model's `forward`"
            )
        return checks

    def _outputs(self) -> tuple[Term | None, dict[Path, Term]]:
        """The result, and the new value of each buffer that changes."""
        results, changes = list[Term | None](), dict[Path, Term]()
        specs, output = (
            self._program.graph_signature.output_specs,
            self._program.graph.output_node(),
        )
        for spec, value in zip(specs, output.args[0], strict=True):
            try:
                array = self._array(value)
            except Refusal as refusal:
                array = None
                if not self._faults:
                    self._refuse(f"a result {refusal}", "the model's `forward`")
            tree, name = self._places.get(spec.target, ("", ""))
            if spec.kind.name == "USER_OUTPUT":
                results.append(array)
            elif spec.kind.name == "BUFFER_MUTATION" and tree == "buffers":
                changes |= {tuple(name.split(".")): array} if array else {}
            elif spec.target:
                self._refuse("a change in place of a parameter or an input", _shown(spec.target))
        found = [result for result in results if result]
        if len(found) == 1:
            return found[0], changes
        return rebuilt(self._program.call_spec.out_spec, iter(results)), changes

    def _array(self, value: Any) -> Array | None:
        if isinstance(value, torch.fx.Node):
            value = self._translation.value_of(value)
        if isinstance(value, Tensor):
            return value.in_order()
        if value is None or isinstance(value, str):
            return None
        is_whole = (
            value.expression.is_integer if isinstance(value, Symbolic) else isinstance(value, int)
        )
        return full(
            "Bool" if isinstance(value, bool) else "I64" if is_whole else "F64", [], value
        ).array

    def _refusal(self) -> str:
        if not self._faults:
            return "this program gives no tensor, so there is nothing to convert"
        lines = [f"  {what}, in {', '.join(places)}" for what, places in self._faults.items()]
        advice = 'use other ops, or `torch.compile(backend="kina")`, which leaves these to PyTorch'
        return "\n".join(
            ["this program has parts that Kina cannot translate:", *lines, f"help: {advice}"]
        )


def _shown(name: str) -> str:
    return f"`{name if name.isprintable() else ascii(name)[1:-1]}`"


def _tensor_type(array: Any, _: str) -> TensorType:
    return TensorType(KINA_DTYPES[getattr(torch, array.dtype.name)], array.shape)
