"""Translates a graph of ATen's ops, node by node."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from kina.torch.arrays import typed
from kina.torch.modules import KINA_DTYPES, Refusal, torch
from kina.torch.rules import RULES, Result
from kina.torch.sizes import Symbolic, product, scalar_of, size_of
from kina.torch.tensors import Tensor
from kina.torch.terms import Name, Term

_WITHOUT_EFFECT = (
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range_for_size.default",
)


class Module(NamedTuple):
    """One call of a module."""

    call: str
    path: tuple[str, ...]
    kind: str


Scope: TypeAlias = tuple[Module, ...]


def scope_of(node: Any) -> Scope:
    stack: dict[str, tuple[str, object]] = node.meta.get("nn_module_stack") or {}
    return tuple(
        Module(call, tuple(path.split(".")), str(kind).rpartition(".")[2])
        for call, (path, kind) in stack.items()
        if path
    )


def is_number(node: Any) -> bool:
    kinds = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(node.meta.get("val"), kinds)


def symbols_of(value: Any) -> set[Any]:
    """Those in a traced value's sizes."""
    if isinstance(value, torch.Tensor):
        value = value.shape
    if isinstance(value, list | tuple):
        return set[Any]().union(*map(symbols_of, cast(Sequence[Any], value)))
    return value.node.expr.free_symbols if hasattr(value, "node") else set()


def type_of(traced: Any) -> Result:
    if traced.dtype not in KINA_DTYPES:
        raise Refusal(f"of {traced.dtype}")
    if traced.layout != torch.strided:
        raise Refusal(f"of {traced.layout}")
    return Result(KINA_DTYPES[traced.dtype], tuple(map(size_of, traced.shape)), True, None)


def tensor_for(term: Term, traced: Any, order: Sequence[int] | None = None) -> Tensor:
    dtype, shape, *_ = type_of(traced)
    order = tuple(range(len(shape)) if order is None else order)
    return Tensor(typed(term, dtype, [shape[axis] for axis in order]), order)


class Translation:
    def __init__(self, symbols: Collection[Any]) -> None:
        self._symbols = set(symbols)
        """The dynamic sizes that the inputs give."""
        self.values: dict[Any, Any] = {}
        self.scopes: dict[Term, Scope] = {}
        """Each term that may get a name, in order, with the modules that it was made in."""
        self.refused: dict[Any, str] = {}

    def add(self, node: Any) -> None:
        """A node that is refused is noted, and the others go on as if its result were given."""
        if node.target is operator.getitem:
            whole, index = node.args
            if whole in self.values:
                self.values[node] = self.values[whole][index]
        elif str(node.target) in _WITHOUT_EFFECT or self._is_size(node):
            pass
        else:
            try:
                self.values[node] = self._translate(node)
            except Refusal as refusal:
                self.refused[node] = f"{name_of(node)} {refusal}".strip()

    def adopt(self, terms: Iterable[Term], scope: Scope) -> None:
        pending, found = list(terms), set[Term]()
        while pending:
            term = pending.pop()
            if term not in found and term not in self.scopes and not isinstance(term, Name):
                found.add(term)
                pending += term.operands
        named = sorted((term for term in found if not term.inline), key=lambda term: term.serial)
        self.scopes |= dict.fromkeys(named, scope)

    def value_of(self, node: Any) -> Any:
        traced = node.meta.get("val")
        if not symbols_of(traced) <= self._symbols:
            raise Refusal("with a size or a number that depends on the data")
        if is_number(node):
            return scalar_of(traced)
        if node not in self.values:
            if not isinstance(traced, torch.Tensor):
                raise Refusal
            self.values[node] = tensor_for(Name("x"), traced)
        return self.values[node]

    def _is_size(self, node: Any) -> bool:
        """Arithmetic on sizes needs no rule, since each node has its result as an expression."""
        reads_data = "_local_scalar_dense" in str(node.target) or "item" in str(node.target)
        return is_number(node) and not reads_data

    def _translate(self, node: Any) -> Any:
        traced = node.meta.get("val")
        if str(node.target) not in RULES:
            raise Refusal
        if not symbols_of(traced) <= self._symbols:
            raise Refusal("with a size that depends on the data")
        schema = node.target._schema.arguments
        given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
        arguments = [given.get(each.name, each.default_value) for each in schema]
        flat = torch.utils._pytree.tree_leaves(arguments)
        if any(isinstance(argument, complex) for argument in flat):
            raise Refusal("of a complex number")
        apply = RULES[str(node.target)]
        arguments = torch.fx.node.map_arg(arguments, self.value_of)
        if isinstance(traced, torch.Tensor):
            wanted = type_of(traced)._replace(node=node)
            return self._fitted(apply(wanted, *arguments), wanted, node)
        used = {user.args[1] for user in node.users if user.users}
        absent = Result("", (), False, node)
        types = [
            absent if each is None else type_of(each)._replace(is_used=i in used, node=node)
            for i, each in enumerate(traced)
        ]
        results = cast(Sequence[Tensor | None], apply(types, *arguments))
        return [
            self._fitted(result, wanted, node) if wanted.is_used else None
            for result, wanted in zip(results, types, strict=True)
        ]

    def _fitted(self, x: object, wanted: Result, node: Any) -> Tensor:
        if not isinstance(x, Tensor):
            raise Refusal("whose further results are used")
        pairs = zip(x.shape, wanted.shape, strict=False)
        differs_in_spelling = x.rank == len(wanted.shape) and all(
            a == b or isinstance(a, Symbolic) or isinstance(b, Symbolic) for a, b in pairs
        )
        if differs_in_spelling and x.shape != wanted.shape:
            x = Tensor(typed(x.array, x.dtype, [wanted.shape[axis] for axis in x.order]), x.order)
        counts = product(x.shape), product(wanted.shape)
        assert counts[0] == counts[1] or not isinstance(counts[0], int), (node.target, x.shape)
        x = x.reshape(wanted.shape).cast(wanted.dtype)
        self.adopt([x.array], scope_of(node))
        return x


def name_of(node: Any) -> str:
    target = node.target
    name = str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
    return name.removesuffix(".default")
